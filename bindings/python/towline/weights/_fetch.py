"""The reader's side."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias, TypedDict, Unpack, overload

from .. import _native
from .._buffers import Address, count, host_and_port
from .._engine import Engine
from .._errors import Error, InvalidInputError
from .._waiting import seconds
from ._allocation import Framework, allocate, allocator, copies, copy_values
from ._steps import Steps, run, run_async
from ._tensors import Registered, TensorDict, items_of, lend

Source: TypeAlias = Address | Iterable[Address]


class Choice(TypedDict, total=False):
    """Which version to take. By default it is the newest that is published now."""

    version: int | None
    """Exactly this one."""
    newer_than: int | None
    """The newest above this one. It waits for that."""
    wait: bool
    """Waits until the sources listen and have published it, where the call would fail."""
    timeout: float | None
    """The seconds that the whole call may take."""


class FetchOptions(Choice, total=False):
    share: bool
    """Fetches from other readers that share, and passes on to them what it has."""
    strict: bool
    """If false, the version may have tensors that `into` lacks."""


class AllocationOptions(FetchOptions, total=False):
    framework: Framework | None
    """By default it is the publisher's."""
    device: Any
    """A torch device. By default it is the CPU."""


class Version(int):
    """The number of a version that has been fetched, with what moved for it."""

    nbytes: int
    """The size of what was asked for."""
    from_publishers: int
    """The bytes of values and deltas that came from publishers."""
    from_sharers: int
    """The bytes that came from other readers."""


class Tensors(dict[str, Any]):
    """The tensors of one version, by name."""

    version: Version


class Wanted(NamedTuple):
    sources: list[str]
    name: str
    version: int | None
    newer_than: int | None
    wait: bool
    timeout: float | None
    described: _native.Description | None = None


def wanted_of(
    source: Source,
    name: str,
    *,
    version: int | None = None,
    newer_than: int | None = None,
    wait: bool = False,
    timeout: float | None = None,
    **unknown: object,
) -> Wanted:
    if unknown:
        hint = "; that is an option of publish" if unknown.keys() & {"checksum", "deltas"} else ""
        raise TypeError(f"this call has no option {min(unknown)!r}{hint}")
    if version is not None and newer_than is not None:
        raise InvalidInputError("give version or newer_than, not both")
    match source:
        case str() | (str(), int()):
            sources: Any = [source]
        case _:
            sources = source if isinstance(source, Iterable) else None
    if sources is None or isinstance(sources, bytes):
        raise TypeError(f"a source is an address or a ticket, not {type(source).__name__}")
    exact = None if version is None else count("version", version)
    older = None if newer_than is None else count("newer_than", newer_than)
    addresses = [host_and_port(address) for address in sources]
    return Wanted(addresses, name, exact, older, bool(wait), seconds(timeout))


def fetch_into(
    engine: Engine, wanted: Wanted, into: TensorDict, share: bool, strict: bool
) -> Steps[Version]:
    weights = engine._weights.native()
    lent = yield from lend(engine, into, writes=True)
    try:
        fetched = yield weights.fetch(wanted, lent.native, bool(share), bool(strict))
    except GeneratorExit:
        raise
    except BaseException:
        yield from lent.release()
        raise
    if share:
        # The sharing holds the tensors from here on, and lets go of them when it ends.
        engine._weights.keep_sharing(fetched)
    else:
        yield from lent.release()
    number, *moved = fetched.report()
    version = Version(number)
    version.nbytes, version.from_publishers, version.from_sharers = moved
    return version


def describe(engine: Engine, wanted: Wanted) -> Steps[tuple[Wanted, list[_native._Row], Any]]:
    """Gives the request for exactly the version that was found, its tensors and its metadata."""
    began = time.monotonic()
    number, rows, metadata, described = yield engine._weights.native().describe(wanted)
    left = None if wanted.timeout is None else seconds(wanted.timeout + began - time.monotonic())
    return (
        wanted._replace(
            version=number, newer_than=None, wait=False, timeout=left, described=described
        ),
        rows,
        metadata,
    )


def _fetch(
    engine: Engine,
    source: Source,
    name: str,
    into: TensorDict | None,
    *,
    share: bool = False,
    strict: bool = True,
    framework: Framework | None = None,
    device: Any = None,
    **choice: Unpack[Choice],
) -> Steps[Version | Tensors]:
    wanted = wanted_of(source, name, **choice)
    if into is not None:
        if framework is not None or device is not None:
            raise InvalidInputError("framework and device are for a fetch without `into`")
        return (yield from fetch_into(engine, wanted, into, share, strict))
    wanted, rows, metadata = yield from describe(engine, wanted)
    tensors = Tensors(allocate(rows, allocator(framework, device, metadata)))
    tensors.version = yield from fetch_into(engine, wanted, tensors, share, strict)
    return tensors


@overload
def fetch(
    engine: Engine, source: Source, name: str, into: TensorDict, **options: Unpack[FetchOptions]
) -> Version: ...
@overload
def fetch(
    engine: Engine,
    source: Source,
    name: str,
    into: None = None,
    **options: Unpack[AllocationOptions],
) -> Tensors: ...
def fetch(
    engine: Engine, source: Source, name: str, into: TensorDict | None = None, **options: Any
) -> Version | Tensors:
    """Fills `into` with one version of `name`, and gives its number. Without `into` it allocates.

    A name, a type or a shape that does not match raises before any byte moves. After any other
    error, its `spoilt` says whether `into` has been written.
    """
    return run(_fetch(engine, source, name, into, **options))


@overload
async def fetch_async(
    engine: Engine, source: Source, name: str, into: TensorDict, **options: Unpack[FetchOptions]
) -> Version: ...
@overload
async def fetch_async(
    engine: Engine,
    source: Source,
    name: str,
    into: None = None,
    **options: Unpack[AllocationOptions],
) -> Tensors: ...
async def fetch_async(
    engine: Engine, source: Source, name: str, into: TensorDict | None = None, **options: Any
) -> Version | Tensors:
    return await run_async(_fetch(engine, source, name, into, **options))


def _wait_for_version(engine: Engine, wanted: Wanted) -> Steps[int]:
    found, *_ = yield from describe(engine, wanted)
    return found.version or 0


def wait_for_version(
    engine: Engine,
    source: Source,
    name: str,
    newer_than: int | None = None,
    timeout: float | None = None,
) -> int:
    """Waits until every source has a version of `name` above `newer_than`, and gives the newest."""
    wanted = wanted_of(source, name, newer_than=newer_than, wait=True, timeout=timeout)
    return run(_wait_for_version(engine, wanted))


async def wait_for_version_async(
    engine: Engine,
    source: Source,
    name: str,
    newer_than: int | None = None,
    timeout: float | None = None,
) -> int:
    wanted = wanted_of(source, name, newer_than=newer_than, wait=True, timeout=timeout)
    return await run_async(_wait_for_version(engine, wanted))


class Prefetched:
    """A version that has been fetched and verified beside the tensors that are in use."""

    def __init__(self, engine: Engine, old: TensorDict, new: Tensors) -> None:
        self._engine, self._old = engine, old
        self.tensors = new
        """The new ones. A program may also use these in place of the old, and spare the copy."""
        self.version = new.version

    def _switch(self) -> Steps[Version]:
        lent = yield from lend(self._engine, self._old, writes=True)
        yield self._engine._weights.native().stop_sharing(lent.native)
        yield from lent.release()
        for name, tensor in items_of(self._old):
            copy_values(self.tensors[name], tensor)
        return self.version

    def switch(self, timeout: float | None = None) -> Version:
        """Copies the new values over the old. It needs no peer."""
        return run(self._switch(), timeout)

    async def switch_async(self, timeout: float | None = None) -> Version:
        return await run_async(self._switch(), timeout)


def _prefetch(
    engine: Engine,
    source: Source,
    name: str,
    into: TensorDict,
    *,
    share: bool = False,
    strict: bool = True,
    **choice: Unpack[Choice],
) -> Steps[Prefetched]:
    wanted = wanted_of(source, name, **choice)
    old = into if isinstance(into, Registered) else items_of(into)
    # A tensor that cannot be written must fail now, and not half-way through the switch.
    yield from (yield from lend(engine, old, writes=True)).release()
    new = Tensors(copies(items_of(old)))
    try:
        new.version = yield from fetch_into(engine, wanted, new, share, strict)
    except Error as error:
        # Only the copies have been written.
        error.spoilt, error.args = False, (str(error).partition("; the tensors are spoilt")[0],)
        raise
    return Prefetched(engine, old, new)


def prefetch(
    engine: Engine, source: Source, name: str, into: TensorDict, **options: Unpack[FetchOptions]
) -> Prefetched:
    """Like `fetch`, but into copies. `into` stays as it is until `Prefetched.switch`."""
    return run(_prefetch(engine, source, name, into, **options))


async def prefetch_async(
    engine: Engine, source: Source, name: str, into: TensorDict, **options: Unpack[FetchOptions]
) -> Prefetched:
    return await run_async(_prefetch(engine, source, name, into, **options))
