"""Real vLLM must answer the same whether its weights come from a disk or through Towline."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from servers import MODEL, PORTS, WORK, RequestError, Vllm
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import towline
from towline.vllm.trainer import TrainerOptions

PROMPTS = ["The capital of France is", "Once upon a time, there was", "def fibonacci(n):"]


class Single(Vllm):
    def __init__(self, model, *flags):
        self.model, self.flags = str(model), flags
        super().__init__("none", "single", "/nonexistent")

    def command(self):
        command, variables = super().command()
        command[command.index(MODEL)] = self.model
        flags = ["--served-model-name", MODEL, *self.flags]
        return [*command, *flags], variables | {"VLLM_SERVER_DEV_MODE": "1"}

    def answers(self):
        return [self.answer(prompt, 120) for prompt in PROMPTS]

    def assert_answers(self, expected):
        for (tokens, chances), wanted in zip(self.answers(), expected, strict=True):
            assert tokens == wanted[0] and chances == pytest.approx(wanted[1], abs=1e-4)


@contextlib.contextmanager
def running(model, *flags):
    server = Single(model, *flags)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.kill()


class Checkpoint(WeightSource):
    """A model's folder, its tensors, and what a server that has loaded them from disk answers."""

    def __init__(self, folder):
        self.folder, self.tensors = folder, load_file(f"{folder}/model.safetensors")
        with running(folder) as server:
            self.answers = server.answers()

    def metadata(self):
        return [ParamMeta(name, it.dtype, tuple(it.shape)) for name, it in self]

    def __iter__(self):
        return iter(self.tensors.items())


@pytest.fixture(scope="module")
def old():
    return Checkpoint(snapshot_download(MODEL, allow_patterns="*.safetensors"))


@pytest.fixture(scope="module")
def bare(old, tmp_path_factory):
    """The model's folder without its weights."""
    folder = tmp_path_factory.mktemp("bare") / "model"
    return shutil.copytree(old.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
def new(old, bare, tmp_path_factory):
    torch.manual_seed(0)
    changed = {name: torch.where(torch.rand(it.shape) < 0.02, -it, it) for name, it in old}
    folder = shutil.copytree(bare, tmp_path_factory.mktemp("new") / "model")
    save_file(changed, folder / "model.safetensors")
    made = Checkpoint(folder)
    assert [tokens for tokens, _ in made.answers] != [tokens for tokens, _ in old.answers]
    return made


def loading(source, name):
    extra = json.dumps({"source": source, "name": name})
    return "--load-format", "towline", "--model-loader-extra-config", extra


def test_vllm_starts_from_a_peer(new, bare):
    with towline.Engine() as engine:
        towline.weights.publish(engine, "policy", new.tensors)
        with running(bare, *loading(engine.listen("127.0.0.1").address, "policy")) as server:
            server.assert_answers(new.answers)


@pytest.mark.parametrize("options", [{}, {"deltas": True, "share": True}], ids=["plain", "deltas"])
def test_vllm_starts_from_a_served_snapshot_and_is_updated(old, new, bare, served, options):
    flags = "--weight-transfer-config", '{"backend": "towline"}'
    with running(bare, *loading(*served(old.folder)), *flags) as server:
        server.assert_answers(old.answers)
        trainer = WeightTransferTrainerFactory.trainer_init(
            TrainerOptions(rank=0, listen="127.0.0.1:0", **options),
            client=HTTPVLLMWeightSyncClient(f"http://127.0.0.1:{PORTS['single']}"),
            source=new,
        )
        for checkpoint in new, old, new:
            trainer.source = checkpoint
            trainer.send_weights()
            server.assert_answers(checkpoint.answers)
        trainer.shutdown()
        server.post("/start_weight_update", {}, 60)
        with pytest.raises(RequestError):
            server.post("/update_weights", {"update_info": {"name": "gone", "version": 1}}, 60)


@pytest.fixture
def served():
    """Runs `towline serve` on a folder, and gives its address and the folder's name."""
    started = []

    def serve(folder):
        command = [WORK / "bin/towline", "serve", folder, "--listen", "127.0.0.1:0"]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1].stdout.readline().split()[-1], Path(folder).name

    yield serve
    for process in started:
        process.kill()
        process.communicate()
