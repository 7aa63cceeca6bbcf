"""`towline.weights` with NumPy. The Rust suite has the engine's side of it."""

import asyncio
import gc
import weakref

import numpy as np
import pytest
from support import SIZE, noise

import towline
from towline import weights

TRAINER = """
    import sys, numpy as np, towline
    engine = towline.Engine()
    towline.weights.publish(engine, "policy", {"w": np.full(64 << 20, 7, np.uint8)})
    print(engine.listen("127.0.0.1").ticket, flush=True)
    sys.stdin.read()
"""


def state():
    base = noise(1, 4096).view(np.float32).reshape(32, 32)
    return {
        "plain": base,
        "tied": base,
        "permuted": noise(2, 480).view(np.int16).reshape(4, 6, 10).transpose(2, 0, 1),
        "strided": base[::-2, 1::3],
        "broadcast": np.broadcast_to(np.arange(3), (4, 3)),
        "empty": np.zeros((0, 5), np.float16),
        "scalar": np.array(True),
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def test_arrays_of_any_layout_are_fetched_in_place_or_allocated(pair):
    into = {name: np.zeros(array.shape[::-1], array.dtype).T for name, array in state().items()}
    with weights.publish(pair.far, "policy", state(), version=7) as published:
        version = weights.fetch(pair.near, pair.listener.address, "policy", into=into)
        made = weights.fetch(pair.near, [("127.0.0.1", pair.listener.port)], "policy")
    assert version == made.version == published.version == 7
    assert_same(into, state())
    assert_same(made, state())
    assert made["tied"] is made["plain"]
    assert made.version.from_publishers == version.nbytes - 4096
    with pytest.raises(towline.NotFoundError, match="policy"):
        weights.fetch(pair.near, pair.listener.ticket, "policy")


@pytest.mark.parametrize(
    ("value", "error", "saying"),
    [
        (np.zeros(4, np.float16), towline.InvalidInputError, "float32 at the source, but float16"),
        (np.zeros((2, 2), np.float32), towline.InvalidInputError, "shape"),
        (np.zeros(4, ">f4"), towline.InvalidInputError, "order"),
        (np.zeros(4, object), towline.Error, "not supported"),
        (np.frombuffer(bytes(16), np.float32), towline.AccessError, "read-only"),
        ([0.0] * 4, towline.InvalidInputError, "not list"),
        (weights.Shard(np.zeros(2, np.float32), [4], [3]), towline.InvalidInputError, "not fit"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_written(pair, value, error, saying):
    into = {"first": np.zeros(4), "second": value}
    published = {"first": np.ones(4), "second": np.ones(4, np.float32)}
    with weights.publish(pair.far, "policy", published), pytest.raises(error, match=saying) as got:
        weights.fetch(pair.near, pair.listener.address, "policy", into)
    assert "second" in str(got.value) and not got.value.spoilt and not into["first"].any()


def test_columns_are_fetched_from_trainers_that_hold_rows(pair):
    whole, columns = noise(1).reshape(1024, 1024), np.zeros((1024, 256), np.uint8)
    with towline.Engine() as other:
        sources = [pair.listener.address, other.listen("127.0.0.1").ticket]
        for rank, (engine, rows) in enumerate(
            zip([pair.far, other], np.split(whole, 2), strict=True)
        ):
            weights.publish(engine, "policy", {"w": weights.Shard.along(rows, 0, rank, 2)})
        into = {"w": weights.Shard.along(columns, -1, 3, 4)}
        assert weights.fetch(pair.near, sources, "policy", into).from_publishers == SIZE // 4
        assert_same(weights.fetch(pair.near, sources, "policy"), {"w": whole})
    assert (columns == whole[:, 768:]).all()


def test_a_change_spoils_a_fetch_but_not_a_prefetch(pair):
    theirs, ours, source = {"w": noise(1)}, {"w": noise(2)}, pair.listener.address
    with weights.publish(pair.far, "policy", theirs, deltas=True):
        beside = weights.prefetch(pair.near, source, "policy", ours, share=True)
        theirs["w"][::100] += 1
        for call, is_spoilt in (weights.prefetch, False), (weights.fetch, True):
            assert_same(ours, {"w": noise(2)})
            with pytest.raises(towline.Error, match="checksum") as got:
                call(pair.near, source, "policy", ours)
            assert got.value.kind == "checksum_mismatch"
            assert got.value.spoilt == ("spoilt" in str(got.value)) == is_spoilt
    assert beside.switch() == 1
    assert_same(ours, {"w": noise(1)})
    with weights.publish(pair.far, "policy", theirs, deltas=True):
        assert (
            weights.prefetch(pair.near, source, "policy", ours).switch().from_publishers < SIZE / 40
        )
    assert_same(ours, theirs)


def test_the_async_twins_wait_for_the_next_version(pair):
    async def main():
        source, into = pair.listener.address, {"w": np.zeros(3)}
        waits = [
            asyncio.create_task(weights.wait_for_version_async(pair.near, source, "policy", 4)),
            asyncio.create_task(
                weights.fetch_async(pair.near, source, "policy", into, newer_than=4)
            ),
        ]
        cancelled = asyncio.create_task(weights.fetch_async(pair.near, source, "never", wait=True))
        async with await weights.publish_async(pair.far, "policy", {"w": np.ones(3)}, version=4):
            with pytest.raises(towline.TimedOutError):
                await weights.prefetch_async(
                    pair.near, source, "policy", into, newer_than=4, timeout=0.1
                )
        async with await weights.publish_async(pair.far, "policy", {"w": np.full(3, 5.0)}):
            assert await asyncio.gather(*waits) == [5, 5]
        cancelled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        assert (into["w"] == 5).all()

    asyncio.run(main())


def test_a_stream_gives_one_version_in_order(pair, monkeypatch):
    monkeypatch.setattr(weights._stream, "_BUCKET_BYTES", 1000)
    with weights.publish(pair.far, "policy", state()):
        assert_same(dict(weights.stream(pair.near, pair.listener.address, "policy")), state())
        cut_short = weights.stream(pair.near, pair.listener.address, "policy")
        next(cut_short)
    with weights.publish(pair.far, "policy", state(), version=1), pytest.raises(towline.Error):
        list(cut_short)


@pytest.mark.parametrize("ending", ["withdraw", "close"])
def test_the_arrays_are_let_go(pair, ending):
    theirs, ours = noise(1), noise(2)
    published = weights.publish(pair.far, "policy", {"w": theirs})
    weights.fetch(pair.near, pair.listener.address, "policy", {"w": ours})
    references = [weakref.ref(theirs), weakref.ref(ours)]
    del theirs, ours
    gc.collect()
    assert [reference() is None for reference in references] == [False, True]
    (published.withdraw if ending == "withdraw" else pair.far.close)()
    assert references[0]() is None
    published.withdraw()


def test_a_frozen_sharer_and_a_frozen_trainer_hold_nobody_for_good(pair, spawn):
    trainer = spawn(TRAINER)
    ticket = trainer.hear()
    sharer = spawn(
        """
        import sys, towline
        engine = towline.Engine()
        print(towline.weights.fetch(engine, sys.argv[1], "policy", share=True).version, flush=True)
        sys.stdin.read()
        """,
        ticket,
    )
    assert sharer.hear() == "1"
    sharer.freeze()
    assert (weights.fetch(pair.near, ticket, "policy", share=True)["w"] == 7).all()
    trainer.freeze()
    with pytest.raises(towline.TimedOutError):
        weights.fetch(pair.near, ticket, "policy", timeout=0.2)
    for process in trainer, sharer:
        process.thaw()
        process.succeeds()


def test_a_batch_takes_strided_blocks(pair):
    batch = towline.Batch().add_strided(pair.local, pair.remote, 0, 10, 6, [(4, 6, 100)])
    assert pair.peer.read_batch(batch).wait() == 24
    assert (pair.here[:24].reshape(4, 6) == pair.there[:400].reshape(4, 100)[:, 10:16]).all()


def test_registered_tensors_serve_many_versions(pair):
    theirs, ours, source = {"w": noise(1)}, {"w": noise(2)}, pair.listener.address
    with weights.register(pair.far, theirs) as held, weights.register(pair.near, ours) as into:
        for version in 1, 2:
            held["w"][:] = noise(2 + version)
            with weights.publish(pair.far, "policy", held):
                assert weights.fetch(pair.near, source, "policy", into) == version
            assert_same(ours, {"w": noise(2 + version)})
        weights.publish(pair.far, "policy", held, checksum=False)
    with pytest.raises(towline.Error):
        weights.fetch(pair.near, source, "policy")
