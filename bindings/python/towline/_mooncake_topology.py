"""Which RDMA devices are near each NUMA node and GPU, in Mooncake's form."""

import json
from pathlib import Path

from . import _mooncake_settings, _native


def _node_of(pci_address: str | None) -> int:
    """-1 where the kernel does not say."""
    path = Path("/sys/bus/pci/devices", (pci_address or "unknown").lower(), "numa_node")
    return int(path.read_text()) if path.exists() else -1


def describe(device_names: str) -> str:
    nics, gpus = _native.devices(_mooncake_settings.of_devices(device_names))
    nodes = [int(path.name[4:]) for path in Path("/sys/devices/system/node").glob("node[0-9]*")]
    places = {f"cpu:{node}": node for node in sorted(nodes) or [0]}
    places |= {name: _node_of(address) for name, address in gpus}
    homes = {name: _node_of(address) for name, address in nics}

    def near_and_far(node: int) -> list[list[str]]:
        near = [name for name, home in homes.items() if home in (node, -1)]
        return [near, [name for name in homes if name not in near]]

    return json.dumps({place: near_and_far(node) for place, node in places.items()})
