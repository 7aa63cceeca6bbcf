"""vLLM's MooncakeConnector asks torch for the current accelerator, and fails without one."""

from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnector,
)


class CpuMooncakeConnector(MooncakeConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        with mock.patch.object(torch.accelerator, "current_device_index", lambda: 0):
            super().__init__(vllm_config, role, kv_cache_config)
