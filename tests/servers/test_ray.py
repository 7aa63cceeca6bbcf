"""Real Ray actors pass tensors through Towline."""

import os
import signal
import time

import numpy as np
import pytest
import ray
import torch

import towline.ray  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def cluster():
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=1 << 30)
    yield
    ray.shutdown()


def state(seed):
    torch.manual_seed(seed)
    large = torch.randn(2048, 1024).to(torch.bfloat16)
    return {"large": large, "columns": large[:, 5:99].T, "none": torch.zeros(0), "step": seed}


@pytest.fixture
def actors():
    @ray.remote(enable_tensor_transport=True)
    class Worker:
        @ray.method(tensor_transport="towline")
        def make(self, value):
            return value

        @ray.method(tensor_transport="towline_numpy")
        def make_array(self, length):
            return np.arange(length)[::-1]

        def take(self, value):
            return value

        def take_into(self, references, target):
            ray.experimental.set_target_for_ref(references[0], [target])
            ray.get(references[0])
            return target

        def published(self):
            from ray.experimental.rdt.util import get_tensor_transport_manager

            return len(get_tensor_transport_manager("TOWLINE")._published)

        def pid(self):
            return os.getpid()

    made = [Worker.remote() for _ in range(3)]
    yield made
    for actor in made:
        ray.kill(actor)


def test_tensors_reach_other_actors_and_the_driver_and_are_withdrawn(actors):
    source, *readers = actors
    reference = source.make.remote(state(1))
    for found in [*ray.get([it.take.remote(reference) for it in readers]), ray.get(reference)]:
        torch.testing.assert_close(found, state(1), rtol=0, atol=0)
    assert ray.get(source.published.remote()) == 1
    del reference
    # Nothing announces that Ray has collected an object.
    while ray.get(source.published.remote()):
        time.sleep(0.05)


def test_arrays_plain_values_and_target_buffers(actors):
    source, reader, _ = actors
    assert ray.get(reader.take.remote(source.make_array.remote(4))).tolist() == [3, 2, 1, 0]
    assert ray.get(reader.take.remote(source.make.remote("no tensor"))) == "no tensor"
    reference = source.make.remote(torch.ones(3))
    ray.wait([reference])
    assert ray.get(reader.take_into.remote([reference], torch.zeros(3))).tolist() == [1, 1, 1]


def test_a_dead_source_fails_its_reader_and_no_more(actors):
    source, reader, other = actors
    reference = source.make.remote(state(1))
    ray.wait([reference])
    os.kill(ray.get(source.pid.remote()), signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayError):
        ray.get(reader.take.remote(reference), timeout=120)
    assert ray.get(reader.take.remote(other.make.remote(torch.ones(1)))).item() == 1
