"""Exceptions. Most are also the built-in exception that one would expect."""

from . import _native


class Error(Exception):
    """What went wrong, with which peer, and whether a retry can help."""

    kind: str = "invalid_input"
    """The cause, such as "revoked" or "connection_lost". Later releases may add more."""
    peer: str | None = None
    """The address of the peer, if it concerns one."""
    retryable: bool = False
    """Whether the same call, unchanged, may succeed later."""
    spoilt: bool = False
    """Whether a fetch of weights had begun to write. If not, its tensors are as they were."""


class InvalidInputError(Error, ValueError):
    """An argument or setting is malformed, out of bounds or above a limit."""


class NotFoundError(Error, LookupError):
    """The peer publishes no such grant."""


class AccessError(Error):
    """The memory may not be used so, or no longer: it is read-only, revoked or deregistered."""


class PeerError(Error, ConnectionError):
    """The peer cannot be reached, turned us away, was lost, or is another than was meant."""


class TimedOutError(Error, TimeoutError):
    """The time ran out."""


class CancelledError(Error):
    """The transfer was cancelled, or its connection closed under it."""


class ClosedError(Error):
    """This side has closed the connection, the listener or the engine."""


_KINDS: dict[type[Error], str] = {
    InvalidInputError: "invalid_input limit_exceeded out_of_bounds message_too_large",
    NotFoundError: "not_found",
    AccessError: "access_denied revoked deregistered",
    PeerError: "refused unreachable connection_lost peer_restarted wrong_version protocol rejected"
    " unauthorized",
    TimedOutError: "timed_out",
    CancelledError: "cancelled",
    ClosedError: "closed",
}
_CLASSES = {kind: class_ for class_, kinds in _KINDS.items() for kind in kinds.split()}

for _class in (Error, *_KINDS):
    _class.__module__ = "towline"


_native.set_error_classes(Error, _CLASSES)


def error_of(kind: str, message: str) -> Error:
    error = _CLASSES.get(kind, Error)(message)
    error.kind, error.retryable = kind, kind == "timed_out"
    return error
