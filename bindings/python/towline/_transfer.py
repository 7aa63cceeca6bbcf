import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NamedTuple

from . import _native
from ._errors import Error, TimedOutError
from ._waiting import seconds, wait, wait_async


class Progress(NamedTuple):
    done: int
    total: int


class Transfer(Coroutine[Any, None, int]):
    """A started transfer. Awaiting it, or `wait`, gives the number of bytes once they are in place.

    After any exception from either, nothing touches the local blocks any more: a timeout, Ctrl-C
    and a cancelled task all cancel the transfer.

    One that nobody waits for goes on, and if it fails, the next `Connection.flush` raises that.
    A dropped receive is cancelled.
    """

    def __init__(self, native: _native.Transfer, connection: object) -> None:
        self._native = native
        self._connection = connection
        self._steps: dict[object, Generator[Any, None, int]] = {}

    def wait(self, timeout: float | None = None) -> int:
        """Blocks until it ends. After `timeout` seconds it is cancelled, with `TimedOutError`."""
        try:
            return self._native.wait(None if timeout is None else seconds(timeout))
        except BaseException:
            # After a bad timeout, the transfer is still running.
            with contextlib.suppress(Error):
                self._native.wait(0)
            raise
        finally:
            _native.take_released()

    async def wait_async(self, timeout: float | None = None) -> int:
        """Like awaiting the transfer itself, but with a timeout."""
        return await wait_async(self._native.outcome(), timeout)

    def __await__(self) -> Generator[Any, None, int]:
        return (yield from wait_async(self._native.outcome()).__await__())

    # As a coroutine it can be a task, and so hears of a cancellation before its first step.
    def _step(self, advance: Callable[[Generator[Any, None, int]], Any]) -> Any:
        task = asyncio.current_task()
        steps = self._steps.pop(task, None) or self.__await__()
        awaited = advance(steps)
        self._steps[task] = steps
        return awaited

    def send(self, value: None, /) -> Any:
        """For asyncio, as are `throw` and `close`."""
        return self._step(next)

    def throw(self, error: Any, *rest: Any) -> Any:
        if asyncio.current_task() not in self._steps and not self.done():
            with contextlib.suppress(StopIteration, Error):
                self.send(None)
        return self._step(lambda steps: steps.throw(error, *rest))

    def close(self) -> None:
        self.cancel()

    def done(self, timeout: float = 0) -> bool:
        """Whether it has ended, well or badly, within `timeout` seconds. If not, it goes on."""
        if timeout:
            with contextlib.suppress(TimedOutError):
                wait(self._native.ended(), timeout)
        return self._native.done()

    def cancel(self) -> None:
        """Ends it without waiting for the peer. Wait for it before reusing its blocks."""
        self._native.cancel()

    @property
    def progress(self) -> Progress:
        """In bytes."""
        return Progress(*self._native.progress())

    def __repr__(self) -> str:
        state = "ended" if self.done() else "running"
        return "<towline.Transfer {}, {} of {} bytes>".format(state, *self.progress)
