"""A progress bar for long transfers.

The kernel counts the bytes that a process reads and writes, so the bar looks at that count,
and the copying code needs no hook.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tensorlib._core.limits import MIB

from .output import safe

_QUIET = 0.3  # seconds; a quick transfer shows nothing


def _counters() -> tuple[int, int]:
    with suppress(OSError), open("/proc/self/io") as file:
        found = dict(line.split(":") for line in file)
        return int(found["rchar"]), int(found["wchar"])
    return 0, 0


@contextmanager
def progress(label: str, measure: Callable[[], int] | None = None) -> Iterator[None]:
    """Show a bar on a terminal. ``measure`` gives the bytes to move, if this process moves them."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import progress as bars
    from rich.console import Console

    total = measure() if measure else None
    columns = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn()]
    if total:
        columns += [bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn()]
    columns.append(bars.TimeRemainingColumn() if total else bars.TimeElapsedColumn())
    bar = bars.Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
    task = bar.add_task(safe(label), total=total)
    start, done = _counters(), threading.Event()

    def draw() -> None:
        if done.wait(_QUIET):
            return
        with bar:
            while not done.is_set():
                moved = max(now - then for now, then in zip(_counters(), start, strict=True))
                moved -= moved % MIB  # drawing writes a little too, which is not the transfer
                bar.update(task, completed=min(moved, total or 0), refresh=True)
                done.wait(0.1)

    drawer = threading.Thread(target=draw, name="tensorlib-progress", daemon=True)
    drawer.start()
    try:
        yield
    finally:
        done.set()
        drawer.join()
