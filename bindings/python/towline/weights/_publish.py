"""The publisher's side."""

from __future__ import annotations

import os
from typing import Self, TypedDict, Unpack

from .. import _native
from .._buffers import count
from .._engine import Engine
from ._steps import Steps, run, run_async
from ._tensors import Lent, TensorDict, lend


class PublishOptions(TypedDict, total=False):
    version: int | None
    """By default it is the one after the newest that this name has had. The first is 1."""
    checksum: bool
    """If false, nothing is read beforehand, and the caller must not write until it withdraws."""
    deltas: bool
    """Keeps a copy in host memory, and offers what has changed since the copy before."""


class Publication:
    """A version that readers can fetch. It lasts until it is withdrawn, whether or not it is kept.

    Leaving a `with` block withdraws it.
    """

    def __init__(self, engine: Engine, native: _native.Publication, lent: Lent) -> None:
        self._engine, self._native, self._lent = engine, native, lent
        self.version: int = native.version
        self._process = os.getpid()
        engine._weights.publications[native] = lent.native

    def _withdraw(self) -> Steps[None]:
        # A forked child may leave its parent's `with` block, and has nothing to withdraw.
        if os.getpid() != self._process:
            return
        yield self._native.withdraw()
        self._engine._weights.publications.pop(self._native, None)
        yield from self._lent.release()

    def withdraw(self, timeout: float | None = None) -> None:
        """A fence: fetches that are under way fail, and no later contents can leave.

        After a timeout the fence has not ended. Call this again to wait again.
        """
        run(self._withdraw(), timeout)

    async def withdraw_async(self, timeout: float | None = None) -> None:
        await run_async(self._withdraw(), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.withdraw_async()

    def __repr__(self) -> str:
        return f"<towline.weights.Publication of version {self.version}>"


def _publish(
    engine: Engine,
    name: str,
    tensors: TensorDict,
    *,
    version: int | None = None,
    checksum: bool = True,
    deltas: bool = False,
) -> Steps[Publication]:
    number = None if version is None else count("version", version)
    weights = engine._weights.native()
    lent = yield from lend(engine, tensors, writes=False)
    try:
        options = number, bool(checksum), bool(deltas), {"format": lent.format}
        native = yield weights.publish(name, lent.native, *options)
    except GeneratorExit:
        raise
    except BaseException:
        yield from lent.release()
        raise
    return Publication(engine, native, lent)


def publish(
    engine: Engine,
    name: str,
    tensors: TensorDict,
    *,
    timeout: float | None = None,
    **options: Unpack[PublishOptions],
) -> Publication:
    """Offers the tensors as a version of `name`, at every listener of the engine, without a copy.

    It reads them for their checksums before it returns. If they change afterwards, fetches fail.
    """
    return run(_publish(engine, name, tensors, **options), timeout)


async def publish_async(
    engine: Engine,
    name: str,
    tensors: TensorDict,
    *,
    timeout: float | None = None,
    **options: Unpack[PublishOptions],
) -> Publication:
    return await run_async(_publish(engine, name, tensors, **options), timeout)
