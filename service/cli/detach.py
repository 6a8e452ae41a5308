"""Going into the background."""

import os
import sys
from collections.abc import Callable


def detached() -> Callable[[str], None]:
    """Fork. The parent exits once the child calls the result with its store, or fails."""
    waiting, ready = os.pipe()
    if child := os.fork():
        os.close(ready)
        started = os.read(waiting, 1)
        os._exit(0 if started else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) or 1)
    os.close(waiting)
    os.setsid()

    def on_ready(store: str) -> None:
        sys.stdout.flush()
        os.chdir("/")
        log = os.open(
            os.path.join(store, "service.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
        )
        null = os.open(os.devnull, os.O_RDONLY)
        for source, target in ((null, 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        os.write(ready, b"1")
        for fd in (null, log, ready):
            os.close(fd)

    return on_ready
