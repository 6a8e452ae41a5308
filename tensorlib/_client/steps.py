"""Exchanges with the service that are written once, for blocking callers and for event loops.

Such an exchange is a generator. It yields a request or a function that blocks, and is sent the
result or thrown the error.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from .._core.control import Connection
from .._core.protocol import Request

T = TypeVar("T")
Steps: TypeAlias = Generator[Request[Any] | Callable[[], Any], Any, T]
Exchange: TypeAlias = Callable[[Connection], Steps[T]]


def carry_out(exchange: Exchange[T], deadline: float | None, connection: Connection) -> T:
    steps = exchange(connection)
    try:
        step = next(steps)
        while True:
            try:
                result = step() if callable(step) else connection.call(step, deadline=deadline)
            except Exception as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


async def carry_out_async(exchange: Exchange[T], deadline: float, connection: Connection) -> T:
    """Nothing is awaited after the last step, so cancelling cannot lose the result."""
    steps = exchange(connection)
    try:
        step = next(steps)
        while True:
            work = on_thread(step) if callable(step) else connection.call_async(step, deadline)
            try:
                result = await work
            except Exception as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


async def on_thread(work: Callable[[], T]) -> T:
    """Cancelling waits for the work to end, as the caller then closes descriptors that it uses."""
    import asyncio

    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # or asyncio would log it
        raise
    return future.result()
