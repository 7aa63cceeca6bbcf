"""`towline.weights` with torch."""

import pytest

import towline
from towline import weights

torch = pytest.importorskip("torch", reason="needs torch")
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


def model(seed, device):
    torch.manual_seed(seed)
    layers = [torch.nn.Embedding(300, 600), torch.nn.Linear(600, 300), torch.nn.BatchNorm1d(4)]
    made = torch.nn.Sequential(*layers, torch.nn.Conv2d(3, 4, 2)).to(device, torch.bfloat16)
    made[1].weight = made[0].weight
    made[3].to(memory_format=torch.channels_last if seed % 2 else torch.contiguous_format)
    made.register_buffer("eight", torch.randn(9, 7, device=device).to(torch.float8_e4m3fn).T)
    made.register_buffer("gaps", torch.randn(9, 8, device=device)[1::2, ::3])
    made.register_buffer("none", torch.zeros(0, 3, device=device))
    return made


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name].cpu().float(), tensor.cpu().float()), name


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_dict_is_fetched_whole(pair, device):
    theirs, source = model(1, device).state_dict(), pair.listener.address
    ours, beside = model(2, device), model(4, device)
    with weights.publish(pair.far, "policy", theirs):
        with pytest.raises(RuntimeError, match="not resizable"):
            theirs["1.bias"].untyped_storage().resize_(0)
        weights.fetch(pair.near, source, "policy", into=ours.state_dict())
        weights.prefetch(pair.near, source, "policy", beside.state_dict(keep_vars=True)).switch()
        made = weights.fetch(pair.near, source, "policy", device=device)
        with pytest.raises(towline.InvalidInputError, match="at the source, but float32"):
            weights.fetch(pair.near, source, "policy", model(2, device).float().state_dict())
    for found in ours.state_dict(), beside.state_dict(), made:
        assert_same(found, theirs)
    assert made["0.weight"] is made["1.weight"] and made["gaps"].device.type == device
    theirs["1.bias"].untyped_storage().resize_(0)


def test_dtensors_are_published_as_shards(pair, spawn, tmp_path):
    rank = """
        import sys, torch, towline
        import torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        store = f"file://{sys.argv[2]}"
        dist.init_process_group("gloo", store, rank=int(sys.argv[1]), world_size=2)
        mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(7, 5)
        state = {str(axis): distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1)}
        engine = towline.Engine()
        towline.weights.publish(engine, "policy", state)
        print(engine.listen("127.0.0.1").address, flush=True)
        sys.stdin.read()
    """
    ranks = [spawn(rank, index, tmp_path / "store", GLOO_SOCKET_IFNAME="lo") for index in (0, 1)]
    made = weights.fetch(pair.near, [rank.hear() for rank in ranks], "policy")
    assert_same(made, dict.fromkeys("01", torch.arange(35.0).reshape(7, 5)))
