"""A progress bar for long transfers."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .output import safe

_QUIET = 0.3  # seconds; a quick transfer shows nothing


@contextmanager
def progress(label: str, counted: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on a terminal. It gives a callback that takes the bytes moved and their total,
    which is 0 while it is not known.

    A transfer that is not ``counted``, as the service makes it, shows only the time.
    """
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn()]
    if counted:
        columns += [bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn()]
    columns.append(bars.TimeRemainingColumn() if counted else bars.TimeElapsedColumn())
    bar = bars.Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task(safe(label), total=None)
    start = threading.Timer(_QUIET, bar.start)
    start.start()
    try:
        yield lambda done, total: bar.update(
            task, completed=min(done, total or done), total=total or None
        )
    finally:
        start.cancel()
        start.join()
        bar.live.stop()
