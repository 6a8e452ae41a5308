"""Starting a coroutine at once. Most requests never wait, and so need no task."""

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any


class _Rest:
    """What remains of a coroutine that has yielded once."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], yielded: Any) -> None:
        self._coroutine = coroutine
        self._yielded = yielded

    def __await__(self) -> Generator[Any, None, None]:
        yielded = self._yielded
        try:
            while True:
                try:
                    yield yielded
                except asyncio.CancelledError as error:
                    yielded = self._coroutine.throw(error)
                except Exception:  # the future's own, which the coroutine fetches itself
                    yielded = self._coroutine.send(None)
                else:
                    yielded = self._coroutine.send(None)
        except StopIteration:
            return


async def _finish(rest: _Rest) -> None:
    await rest


def start(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
    """Run a coroutine up to its first wait; the task that goes on from there, if it has one."""
    try:
        yielded = coroutine.send(None)
    except StopIteration:
        return None
    return asyncio.get_running_loop().create_task(_finish(_Rest(coroutine, yielded)))
