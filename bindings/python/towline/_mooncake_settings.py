"""Mooncake's arguments and variables, as Towline's settings. A `TOWLINE_*` variable wins."""

import ipaddress
import os
import re

from . import _native
from ._errors import InvalidInputError

_USUAL_TIMEOUT = 30
_SHORTEST_TIMEOUT = 5
_LONGEST_TIMEOUT = 12 * 3600


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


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
    if "MC_FORCE_TCP" in os.environ:
        settings["transports"] = "tcp"
    elif protocol.strip().lower() == "tcp":
        settings["transports"] = "local,tcp"
    if device_names.strip().lower() != "auto-discovery":
        settings["rdma_devices"] = device_names
    own = [item for item in settings.items() if not _variable(f"TOWLINE_{item[0].upper()}")]

    host, port = _host_and_port(local_hostname)
    host = "127.0.0.1" if host.lower() == "localhost" else host
    # Callers may advertise an address that is not this host's, such as one behind NAT.
    bound = host if _is_loopback(host) else None
    fixed_port = port if "MC_LEGACY_RPC_PORT_BINDING" in os.environ else 0
    return _native.Mooncake(own, bound, fixed_port, time_limit)
