"""Running copies on a few threads."""

import os
import threading
from collections.abc import Callable, Sequence

_MOST_THREADS = 8  # more would only queue for the memory bus


def thread_count(nbytes: int, bytes_per_thread: int) -> int:
    wanted = min(nbytes // bytes_per_thread, _MOST_THREADS)
    return min(wanted, len(os.sched_getaffinity(0))) if wanted > 1 else 1


def run_all(tasks: Sequence[Callable[[], object]], threads: int) -> None:
    """Run tasks that release the GIL. None is still running when this returns or raises.

    The threads last for one call: a pool would not survive fork.
    """
    pending = list(reversed(tasks))
    errors: list[BaseException] = []

    def work(gives_way: bool) -> None:
        try:
            while not errors:
                try:
                    task = pending.pop()
                except IndexError:
                    return
                task()
                if gives_way:  # so that a large copy on every core delays nobody for long
                    os.sched_yield()
        except BaseException as error:
            errors.append(error)

    helpers = []
    for _ in range(threads - 1):
        helper = threading.Thread(target=work, args=(True,), name="tensorlib-copy")
        try:
            helper.start()
        except RuntimeError:  # at a limit on threads, or at exit
            break
        helpers.append(helper)
    work(False)
    for helper in helpers:
        helper.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # a cycle through the traceback would keep the destination mapped
