"""Finding a store, and starting a service for it."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.arguments import deadline_after, seconds
from .._core.control import DEFAULT_TIMEOUT, is_served
from .._core.directory import check_default_owner, read_description, resolve_path
from .._core.errors import AccessDenied, InvalidInput, ServiceUnavailable
from .._core.text import parse_size, quoted
from .connection import Link, forget
from .store import Store

_SERVE = (sys.executable, "-P", "-m", "tensorlib_service", "serve")


def connect(
    path: str | os.PathLike[str] | None = None,
    *,
    start: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    wait: float | None = 0,
    copy_on_write: bool = True,
) -> Store:
    """Connect to a store on this machine.

    Args:
        path: The store's directory. The default is `$TENSORLIB_STORE`, or else
            `/dev/shm/tensorlib-<uid>`.
        start: First start a service if none runs. If several processes do this at once, only one
            service starts. It has no HTTP, takes its settings from the environment, logs to
            `service.log` in the store, and runs until `tensorlib stop`.
        timeout: How many seconds a later call waits for a service that is away, as during a
            restart, or stopped, as by SIGSTOP or a frozen container. The call then raises
            `ServiceUnavailable`. A running service may take as long as its work needs.

            Some calls have a `timeout` argument of their own: those of queues and watches, and
            `get_or_put`. If it is a number, it replaces this one, and the call gives up about a
            second after it. If it is `None`, the call waits for ever for a service that is away,
            but still gives up on a stopped one after this timeout.
        wait: How many seconds to wait for the store to appear, or `None` for ever. It is for a
            worker that may start before its service.
        copy_on_write: With `False`, map sealed tensors read-only. They are normally mapped
            copy-on-write, so that a stray write stays private. But the kernel counts such a
            mapping in full against `RLIMIT_DATA` (`ulimit -d`) and under strict overcommit
            (`vm.overcommit_memory=2`), and `mlockall` makes a private copy of all of it. Pass
            `False` in such a process.

            The price is that a write which ignores the read-only flag ends the process with
            SIGSEGV. torch's in-place operations do that, and so does a write to an array that was
            taken from a draft before its seal. The setting travels with this client's pickles,
            and from then on applies to every handle and pickle of that store in the process.

    Raises:
        ServiceUnavailable: There is no store at the path, or its service did not start.
        AccessDenied: This user may not use the store.
        InvalidInput: The path is a URL. To copy from another machine, use `Store.pull`.

    Example:
        >>> with tl.connect(store.path, wait=60) as client:
        ...     client.put("ready", True).name
        'ready'
    """
    timeout, end = seconds(timeout), deadline_after(wait)
    if isinstance(path, str) and path.startswith(("http://", "https://")):
        raise InvalidInput(
            f"connect takes a store's directory on this machine, not the URL {quoted(path)}; "
            "leave it out for the default store, or copy from another machine with Store.pull"
        )
    path = resolve_path(path)
    check_default_owner(path)
    if start:
        start_service(path, "--no-http")
    while not _exists(path, last_try=(late := time.monotonic() >= end)):
        if late:
            waited = f" after {float(wait):g} s" if wait else ""
            raise ServiceUnavailable(
                f"there is no store at {quoted(path)}{waited}; "
                "run `tensorlib serve`, or pass start=True or wait=seconds. "
                "In a container, mount the service's volume and set TENSORLIB_STORE to it"
            )
        time.sleep(0.02)
    check_default_owner(path)  # it may have been made meanwhile
    return Store(Link(path, timeout, bool(copy_on_write)))


def _exists(path: str, last_try: bool) -> bool:
    try:
        return read_description(path) is not None
    except AccessDenied:
        if last_try:
            raise
        return False  # a new store is closed to other users until its service admits them


def start_service(path: str, *options: str, env: dict[str, str] | None = None) -> None:
    """Start a detached service unless one runs, and return once it answers."""
    import subprocess

    if is_served(path):
        return
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise AccessDenied(f"cannot make a store at {quoted(path)}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # so that only one of several callers starts a service
        if is_served(path):
            return
        command = (*_SERVE, "--detach", "--store", path, *options)
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env
        )
        if result.returncode and not is_served(path):
            raise ServiceUnavailable(f"the service did not start: {result.stderr.strip()[-2000:]}")
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        os.close(lock)


@contextmanager
def temporary_store(
    *, capacity: int | str | None = None, spill_dir: str | os.PathLike[str] | None = None
) -> Iterator[Store]:
    """Run a private store for the length of a `with` block, which gives its `Store`.

    The service and the store are removed when the block ends, or when this process is killed.
    Tensors that a process still refers to stay valid.

    Args:
        capacity: The most memory to use, in bytes or as text such as `"8GiB"`. The default is
            what the tmpfs and the cgroup allow.
        spill_dir: A directory on disk, to which the least used tensors move when it is full.

    Raises:
        ServiceUnavailable: The service did not start.

    Example:
        >>> with tl.temporary_store(capacity="64MiB") as private:
        ...     kept = private.share(np.arange(3))
        >>> kept.tolist()
        [0, 1, 2]
    """
    import shutil
    import subprocess
    import tempfile

    options = [] if capacity is None else ["--capacity", str(parse_size(capacity))]
    options += [] if spill_dir is None else ["--spill-dir", os.fspath(spill_dir)]
    path, owner = tempfile.mkdtemp(prefix="tensorlib-tmp-", dir="/dev/shm"), os.getpid()
    service = subprocess.Popen(
        (*_SERVE, "--no-http", "--store", path, "--temporary-for", str(owner), *options),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        # Settings meant for the machine's own service must not open this one to others.
        env={key: value for key, value in os.environ.items() if not key.startswith("TENSORLIB_")},
        start_new_session=True,  # Ctrl-C is for the owner, which then cleans up
    )
    try:
        assert service.stdout is not None
        with service.stdout:
            if not service.stdout.readline():
                raise ServiceUnavailable("the temporary service did not start; see its error above")
        with Store(Link(path)) as store:
            yield store
    finally:
        if os.getpid() == owner:  # not in a forked child that leaves the block
            service.terminate()
            service.send_signal(signal.SIGCONT)  # a stopped process would never act on that
            service.wait()
            shutil.rmtree(path, ignore_errors=True)
            forget(path)
