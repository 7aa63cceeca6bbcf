import os

import pytest
from support import Pair, Process

import towline


@pytest.fixture(autouse=True)
def on_tcp_unless_told(monkeypatch):
    monkeypatch.setenv("TOWLINE_TRANSPORTS", os.environ.get("TOWLINE_TRANSPORTS", "tcp"))


@pytest.fixture
def pair():
    with towline.Engine(timeout=60) as near, towline.Engine(timeout=60) as far:
        yield Pair(near, far)


@pytest.fixture
def spawn():
    """Starts Python programs, and kills them afterwards."""
    started = []

    def start(source, *arguments, **environment):
        started.append(Process(source, *arguments, **environment))
        return started[-1]

    yield start
    for process in started:
        process.end()
