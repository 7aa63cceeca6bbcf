"""Waiting for a native operation, in a thread or in asyncio.

An interrupted wait stops its operation and sees it end, so that after any exception nothing touches
the caller's memory.
"""

import abc
import asyncio
import contextlib
import itertools
import math
import weakref
from typing import Generic, Self, SupportsFloat, TypeVar

from ._errors import ClosedError, InvalidInputError
from ._native import Doorbell, Operation, take_released

T = TypeVar("T")


def seconds(timeout: float | None) -> float | None:
    """A time that has passed already counts as 0."""
    if timeout is None:
        return None
    if not isinstance(timeout, SupportsFloat) or math.isnan(timeout):
        raise InvalidInputError(f"a timeout is None or a number of seconds, not {timeout!r}")
    return max(float(timeout), 0)


def wait(operation: Operation[T], timeout: float | None = None) -> T:
    try:
        return operation.wait(seconds(timeout))
    finally:
        take_released()


class _Porter:
    """Answers one event loop's doorbell. The loop keeps it, until the loop is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        # While this lives, the id of its loop is not reused.
        self._loop = loop
        self._doorbell = Doorbell()
        self._tokens = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._doorbell.fileno(), self._answer)

    def _answer(self) -> None:
        for token in self._doorbell.answer():
            rung = self._waiting.get(token)
            if rung is not None and not rung.done():
                rung.set_result(None)

    async def until_ended(self, operation: Operation[T]) -> None:
        token = next(self._tokens)
        try:
            while not operation.poll(self._doorbell, token):
                self._waiting[token] = self._loop.create_future()
                await self._waiting[token]
        finally:
            self._waiting.pop(token, None)


_porters: weakref.WeakValueDictionary[int, _Porter] = weakref.WeakValueDictionary()


def _porter() -> _Porter:
    loop = asyncio.get_running_loop()
    porter = _porters.get(id(loop))
    if porter is None:
        porter = _porters[id(loop)] = _Porter(loop)
    return porter


async def wait_async(operation: Operation[T], timeout: float | None = None) -> T:
    porter, expired = _porter(), None
    try:
        if (limit := seconds(timeout)) is not None:
            try:
                async with asyncio.timeout(limit):
                    await porter.until_ended(operation)
            except TimeoutError:
                expired = limit
                operation.expire()
        await porter.until_ended(operation)
    except asyncio.CancelledError:
        operation.stop()
        # It ends without the peer's help, so a second cancellation need not cut this short.
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await porter.until_ended(operation)
                break
        raise
    finally:
        # After Ctrl-C, or when the coroutine is closed, there is no loop left to wait in.
        operation.abandon()
    take_released()
    return operation.result(expired)


class Stream(abc.ABC, Generic[T]):
    """Gives its items to `for` and `async for`, which end when the engine is closed."""

    @abc.abstractmethod
    def get(self, timeout: float | None = None) -> T: ...

    @abc.abstractmethod
    async def get_async(self, timeout: float | None = None) -> T: ...

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.get()
        except ClosedError:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.get_async()
        except ClosedError:
            raise StopAsyncIteration from None
