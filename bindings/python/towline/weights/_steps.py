"""Lets a call and its `_async` twin share one body.

The body is a generator. It yields a native operation to wait for, or a function that takes long,
and is sent the result.
"""

import asyncio
import time
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from .._native import Operation
from .._waiting import seconds, wait, wait_async

T = TypeVar("T")
Steps: TypeAlias = Generator["Operation[Any] | Callable[[], Any]", Any, T]


class _Deadline:
    """The time that is left. Once a step has failed there is no limit, so that clean-ups end."""

    def __init__(self, timeout: float | None) -> None:
        limit = seconds(timeout)
        self.at = None if limit is None else time.monotonic() + limit

    def left(self) -> float | None:
        return None if self.at is None else round(self.at - time.monotonic(), 3)


def run(steps: Steps[T], timeout: float | None = None) -> T:
    deadline = _Deadline(timeout)
    try:
        step = next(steps)
        while True:
            try:
                result = step() if callable(step) else wait(step, deadline.left())
            except BaseException as error:
                deadline.at = None
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as ended:
        returned: T = ended.value
        return returned


async def run_async(steps: Steps[T], timeout: float | None = None) -> T:
    deadline = _Deadline(timeout)
    try:
        step = next(steps)
        while True:
            try:
                result = await (
                    asyncio.to_thread(step) if callable(step) else wait_async(step, deadline.left())
                )
            except GeneratorExit:
                raise
            except BaseException as error:
                deadline.at = None
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as ended:
        returned: T = ended.value
        return returned
