"""Lets a call and its `_async` twin share one body.

The body is a generator. It yields a native operation to wait for, or a function that takes long,
and is sent the result.
"""

import asyncio
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from .._native import Operation
from .._waiting import wait, wait_async

T = TypeVar("T")
Steps: TypeAlias = Generator["Operation[Any] | Callable[[], Any]", Any, T]


def run(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = step() if callable(step) else wait(step)
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as ended:
        returned: T = ended.value
        return returned


async def run_async(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = await (asyncio.to_thread(step) if callable(step) else wait_async(step))
            except GeneratorExit:
                raise
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as ended:
        returned: T = ended.value
        return returned
