"""Mooncake's arguments and variables, as Towline's settings. A `TOWLINE_*` variable wins."""

import functools
import ipaddress
import logging
import os
import re

from . import _native
from ._errors import Error, InvalidInputError

_USUAL_TIMEOUT = 30
_SHORTEST_TIMEOUT = 5
_LONGEST_TIMEOUT = 12 * 3600


_USUAL_PORTS = 15000, 17000

# Each setting, with the variables that give it. The first one that is set counts.
_FABRIC = {
    "rdma_traffic_class": ("MC_IB_TC",),
    "rdma_service_level": ("MC_IB_SL",),
    "rdma_gid_index": ("MC_GID_INDEX", "NCCL_IB_GID_INDEX"),
    "rdma_pkey_index": ("MC_PKEY_INDEX",),
    "rdma_mtu": ("MC_MTU",),
    "rdma_port": ("MC_IB_PORT",),
}
# Mooncake reads the misspelt names too.
_PORTS = ("MC_MIN_RPC_PORT", "MC_MIN_PRC_PORT"), ("MC_MAX_RPC_PORT", "MC_MAX_PRC_PORT")
_HONOURED = {
    *(name for names in (*_FABRIC.values(), *_PORTS) for name in names),
    "MC_ENABLE_DEST_DEVICE_AFFINITY",
    "MC_FORCE_TCP",
    "MC_LEGACY_RPC_PORT_BINDING",
    "MC_TE_FILTERS",
    "MC_TRANSFER_TIMEOUT",
}
# Midnight Commander and MinIO's client have the same prefix. So does Mooncake's store.
_NOT_THE_ENGINES = re.compile(r"MC_(SID|TMPDIR|HOST_.*|STORE_.*|MS_.*)")


@functools.cache
def _warn_once(name: str) -> None:
    logging.getLogger("towline.mooncake").warning("%r has no effect on Towline", name)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _first_set(names: tuple[str, ...]) -> tuple[str, str]:
    """The variable and its value. Mooncake takes -1 for its default."""
    return next(
        ((name, value) for name in names if (value := _variable(name)) not in ("", "-1")),
        (names[0], ""),
    )


def _port_range(low: str, high: str) -> tuple[str, str]:
    """An end that is not set is the usual one, unless the other end lies beyond that."""
    usual_low, usual_high = map(int, _USUAL_PORTS)
    if not high and low.isdecimal() and int(low) >= usual_high:
        return low, "65535"
    if not low and high.isdecimal() and int(high) <= usual_low:
        return "1024", high
    return low or str(usual_low), high or str(usual_high)


def _fabric() -> dict[str, tuple[str, str]]:
    """Each setting, with the variables that it comes from and its value."""
    settings = {setting: _first_set(names) for setting, names in _FABRIC.items()}
    low, high = _port_range(*(_first_set(names)[1] for names in _PORTS))
    settings["port_range"] = "MC_MIN_RPC_PORT and MC_MAX_RPC_PORT", f"{low}-{high}"
    if (name := "MC_ENABLE_DEST_DEVICE_AFFINITY") in os.environ:
        settings["rdma_device_affinity"] = name, "on"
    return settings


def _unless_overridden(settings: dict[str, str]) -> list[tuple[str, str]]:
    return [item for item in settings.items() if not _variable(f"TOWLINE_{item[0].upper()}")]


def _devices(device_names: str) -> str:
    is_named = device_names.strip().lower() not in ("", "auto-discovery")
    return device_names if is_named else _variable("MC_TE_FILTERS")


def of_devices(device_names: str) -> list[tuple[str, str]]:
    """The settings that decide which RDMA devices are used."""
    settings = {setting: value for setting, (_, value) in _fabric().items()}
    return _unless_overridden({**settings, "rdma_devices": _devices(device_names)})


def _time_limit() -> int | None:
    if not (typed := _variable("MC_TRANSFER_TIMEOUT")):
        return None
    number = re.fullmatch(r"(-?[0-9]{1,18})(\.[0-9]*)?\s*s?", typed, re.IGNORECASE)
    if number is None:
        raise InvalidInputError(f"MC_TRANSFER_TIMEOUT is {typed!r}, but it takes seconds")
    return min(max(int(number[1]), _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)


def _host_and_port(name: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", name.strip())
    host, port = (parts[1], int(parts[2])) if parts else (name.strip(), 0)
    if port >= 1 << 16:
        raise InvalidInputError(f"{name!r} has no port from 0 to 65535")
    return host.strip("[]"), port


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def start(local_hostname: str, protocol: str, device_names: str) -> _native.Mooncake:
    time_limit = _time_limit()
    timeout = time_limit or _USUAL_TIMEOUT
    # A peer that is frozen for less than the timeout must not be given up. Its silence counts from
    # its last heartbeat, which may be more than a quarter of the peer timeout earlier.
    settings = {"timeout": str(timeout), "peer_timeout": str(timeout * 3 // 2 + 1)}
    settings["connect_timeout"] = str(min(timeout, 10))
    wants_rdma = protocol.strip().lower() not in ("tcp", "")
    if "MC_FORCE_TCP" in os.environ:
        settings["transports"] = "tcp"
    elif protocol.strip().lower() == "tcp":
        settings["transports"] = "local,tcp"
    own = _unless_overridden(settings) + of_devices(device_names)
    for name in sorted(os.environ.keys() - _HONOURED):
        if name.startswith("MC_") and not _NOT_THE_ENGINES.fullmatch(name):
            _warn_once(name)

    host, port = _host_and_port(local_hostname)
    host = "127.0.0.1" if host.lower() == "localhost" else host
    # Callers may advertise an address that is not this host's, such as one behind NAT.
    bound = host if _is_loopback(host) else None
    fixed_port = port if "MC_LEGACY_RPC_PORT_BINDING" in os.environ else 0
    try:
        return _native.Mooncake(own, bound, fixed_port, time_limit, wants_rdma)
    except Error as error:
        # The error knows only Towline's name for the setting.
        for setting, (source, _) in _fabric().items():
            if f"TOWLINE_{setting.upper()} " in str(error) and setting in dict(own):
                raise InvalidInputError(f"{error} (from {source})") from None
        raise
