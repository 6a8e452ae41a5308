"""Asking Dask's workers, with a bound. `Client.run` alone waits for ever for a silent one."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from .._core.arguments import time_left
from .._core.errors import Busy
from . import relays


class Roll:
    def __init__(self, client: Any, patience: float, deadline: float) -> None:
        self._client, self._patience, self._deadline = client, patience, deadline
        self._calls: dict[str, Future[Any]] = {}
        self._unanswered_since: dict[str, float] = {}

    def close(self) -> None:
        for call in self._calls.values():
            call.cancel()

    def too_late(self) -> Busy | None:
        if time.monotonic() < self._deadline:
            return None
        return Busy("the timeout ended before its node had a copy; wait longer")

    def _silent(self) -> relays.Silent:
        return relays.Silent(
            f"a worker or the service of its node did not answer for {self._patience:g} s; "
            "check the node and its network"
        )

    def _ask(self, worker: str, function: Callable[[str], Any], argument: str) -> None:
        async def call() -> Any:  # on its own loop, a client's methods give awaitables
            try:
                return (await self._client.run(function, argument, workers=[worker]))[worker]
            except Exception as error:
                return error

        loop = self._client.loop.asyncio_loop
        self._calls[worker] = asyncio.run_coroutine_threadsafe(call(), loop)

    def ask_all(
        self, workers: list[str], function: Callable[[str], Any], argument: str
    ) -> dict[str, Any]:
        """The reply or the error of each. It waits for as long as replies keep coming."""
        for worker in workers:
            self._ask(worker, function, argument)
        waiting = {*self._calls.values()}
        while waiting:
            seconds = min(self._patience, time_left(self._deadline))
            done, waiting = wait(waiting, seconds, FIRST_COMPLETED)
            if not done:
                break
        error = self.too_late() or self._silent()
        found = {w: call.result() if call.done() else error for w, call in self._calls.items()}
        self.close()
        self._calls.clear()
        return found

    def silence(self, stores: dict[str, str]) -> relays.Silent | None:
        """Ping these workers' services through them. An error once one has long been silent."""
        now, longest = time.monotonic(), 0.0
        for worker, path in stores.items():
            call = self._calls.get(worker)
            if call is None or call.done():
                if call is None or call.result() is None:
                    self._unanswered_since[worker] = now
                self._ask(worker, relays.ping, path)
            longest = max(longest, now - self._unanswered_since[worker])
        return self._silent() if longest > self._patience else None
