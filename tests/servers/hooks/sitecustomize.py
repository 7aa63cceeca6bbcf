"""Runs at the start of every server process. It lets a test hold or fake a transfer of KV cache.

While the file `hold` is in the folder `FAULTS`, a transfer makes `held` and waits. It makes
`begun` as it goes on. While `fake` is there, nearly all of its blocks are left out.
"""

import os
import sys
import time
from pathlib import Path

FLAGS = Path(os.environ["FAULTS"])
# A request's other data, such as its first token, is shorter than this.
KV_BYTES = 100_000


def hold():
    while (FLAGS / "hold").exists():
        (FLAGS / "held").touch()
        time.sleep(0.02)
    (FLAGS / "begun").touch()


def hook_mooncake():
    from towline.mooncake import TransferEngine

    real = TransferEngine.batch_transfer_sync

    def transfer(self, target, local, remote, lengths, *rest):
        if sum(lengths) > KV_BYTES:
            hold()
            if (FLAGS / "fake").exists():
                return 0
        return real(self, target, local, remote, lengths, *rest)

    TransferEngine.batch_transfer_sync = transfer


def hook_nixl():
    # NIXL crashes in protobuf if it is loaded after conda-forge's torch.
    import nixl_cu12._bindings  # noqa: F401
    from nixl_cu12._api import nixl_agent

    real = nixl_agent.make_prepped_xfer

    def prepare(self, operation, local, local_indices, remote, remote_indices, *rest, **named):
        assert list(self.backends) == [os.environ["BACKEND"]]
        hold()
        kept = slice(1 if (FLAGS / "fake").exists() else None)
        sides = local, local_indices[kept], remote, remote_indices[kept]
        return real(self, operation, *sides, *rest, **named)

    nixl_agent.make_prepped_xfer = prepare


{"mooncake": hook_mooncake, "nixl": hook_nixl, "none": lambda: None}[os.environ["INTERFACE"]]()
if "SGLANG_USE_CPU_ENGINE" in os.environ:
    from absent_kernels import AbsentKernels

    sys.meta_path.append(AbsentKernels())
