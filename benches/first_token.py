"""Times a request to its first token, on two real vLLM servers that split prefill and decode.

    scripts/with-servers benches/first_token.py

The servers move the KV cache through NIXL, with UCX or Towline as its backend. Only one pair runs
at a time, because UCX polls while it is idle.
"""

import contextlib
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

REQUESTS = 15
PROMPT = " ".join(f"Town {number} has a bridge." for number in range(100))
TIMEOUT_S = 120
PATHS = {
    "tcp": {
        "TOWLINE_TRANSPORTS": "tcp",
        "UCX_TLS": "tcp",
        "UCX_TCP_TX_SEG_SIZE": "256k",
        "UCX_TCP_RX_SEG_SIZE": "256k",
    },
    "local": {},
}


@contextlib.contextmanager
def servers(backend: str) -> Iterator[list[Any]]:
    vllm = importlib.import_module("servers").Vllm
    with contextlib.ExitStack() as stack:
        flags, pair = stack.enter_context(tempfile.TemporaryDirectory()), []
        for role in ("prefill", "decode"):
            pair.append(vllm("nixl", role, flags, backend))
            stack.callback(pair[-1].kill)
        for server in pair:
            server.wait_until_ready()
        yield pair


def request(prefill: Any, decode: Any) -> tuple[float, float]:
    """The seconds to the first token, and how many of those the decode server took."""
    began, first = time.perf_counter(), {"do_remote_decode": True, "do_remote_prefill": False}
    prefilled = prefill.complete(PROMPT, 1, TIMEOUT_S, first)
    handed_over = time.perf_counter()
    decoded = decode.complete(PROMPT, 1, TIMEOUT_S, prefilled["kv_transfer_params"])
    ended = time.perf_counter()
    if decoded["choices"][0]["token_ids"] != prefilled["choices"][0]["token_ids"]:
        sys.exit("the two servers give different tokens")
    return ended - began, ended - handed_over


def main() -> None:
    if "SERVERS" not in os.environ:
        sys.exit("run it with scripts/with-servers, which gives it a network of its own")
    sys.path.append(str(Path(__file__).parents[1] / "tests/servers"))
    # A pacing default such as BBR slows a loopback stream severalfold.
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    print(f"Medians of {REQUESTS} requests: the first token, and the decode server's part of that")
    for path, variables in PATHS.items():
        for backend in ("UCX", "TOWLINE"):
            with (
                mock.patch.dict(os.environ, variables, UCX_NET_DEVICES="lo"),
                servers(backend) as pair,
            ):
                # The first one connects.
                times = [request(*pair) for _ in range(1 + REQUESTS)][1:]
            whole, decoding = (1e3 * median(column) for column in zip(*times, strict=True))
            print(f"{path:6} {backend:8} {whole:7.0f} ms {decoding:7.1f} ms", flush=True)


if __name__ == "__main__":
    main()
