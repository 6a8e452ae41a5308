"""What `tensorlib doctor` checks. It changes nothing, and needs neither a store nor a service."""

import os
import shlex
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.control import Lost, call_once
from tensorlib._core.directory import check_default_owner, read_description
from tensorlib._core.limits import MIB
from tensorlib._core.mapping import HUGE_PAGE
from tensorlib._core.native import FORCED, FREE_THREADED, absence
from tensorlib._core.text import format_size, quoted

from ..control import credentials
from ..store.linux import cgroups, pages
from ..store.linux.leases import leases_work
from ..tokens import file_of

_DOCKER_SHM = 64 * MIB


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "error"]
    detail: str
    remedy: str | None = None


def examine(store: str) -> list[Finding]:
    # Before the first start, the store's future parent stands in for it.
    folder = next(str(p) for p in (Path(store), *Path(store).parents) if os.path.exists(p))
    service, stats = _service(store)
    checks: dict[str, Callable[[], Finding]] = {
        "permissions": lambda: _permissions(store, folder),
        "tmpfs": lambda: _tmpfs(folder),
        "cgroup": lambda: _cgroup(folder, stats),
        "huge pages": lambda: _huge_pages(folder, stats),
        "leases": lambda: _leases(folder, stats),
        "credentials": _credentials,
        "extension": _extension,
    }
    findings = [service]
    for name, check in checks.items():
        try:
            findings.append(check())
        except tl.TensorlibError as error:
            findings.append(_from_error(name, error))
        except OSError as error:
            detail = f"cannot be checked in {quoted(folder)}: {error.strerror}"
            findings.append(Finding(name, "warning", detail, "run this where the service runs"))
    return findings


def _from_error(check: str, error: tl.TensorlibError) -> Finding:
    cause, _, remedy = str(error).rpartition("; ")
    return Finding(check, "error", cause or remedy, remedy if cause else None)


def _service(store: str) -> tuple[Finding, tl.Stats | None]:
    try:
        if read_description(store) is None:
            remedy = "run `tensorlib serve`; in a container, mount the service's volume here"
            return Finding("service", "warning", f"no store at {quoted(store)}", remedy), None
        stats = call_once(store, protocol.GetStats())
    except (Lost, tl.ServiceUnavailable):
        detail = f"none answers on {quoted(store)}, so tensors can be read but not written"
        return Finding("service", "warning", detail, "run `tensorlib serve`"), None
    except tl.TensorlibError as error:
        return _from_error("service", error), None
    use = f"{format_size(stats.used)} of {format_size(stats.capacity)}"
    detail = f"pid {stats.pid} serves {quoted(store)} and uses {use}"
    if stats.damaged:
        remedy = f"put those tensors again, and empty {quoted(os.path.join(store, 'damaged'))}"
        detail += f"; damaged files set aside: {stats.damaged}"
        return Finding("service", "warning", detail, remedy), stats
    if stats.free < stats.capacity // 20:
        remedy = "remove tensors, or restart with a larger --capacity or a --spill-dir"
        return Finding("service", "warning", f"{detail}: nearly full", remedy), stats
    return Finding("service", "ok", detail), stats


def _permissions(store: str, folder: str) -> Finding:
    check_default_owner(store)
    found, user = os.stat(folder), os.geteuid()
    if not stat.S_ISDIR(found.st_mode):
        remedy = "give --store a directory on a writable tmpfs"
        return Finding("permissions", "error", f"{quoted(folder)} is not a directory", remedy)
    if folder != store or read_description(store) is None:
        if folder == store and found.st_uid != user:
            detail = f"{quoted(store)} belongs to user {found.st_uid}"
            remedy = "run the service as that user, or give --store a new directory inside it"
            return Finding("permissions", "error", detail, remedy)
        if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
            detail = f"user {user} cannot write to {quoted(folder)}"
            remedy = "give --store a directory on a writable tmpfs"
            return Finding("permissions", "error", detail, remedy)
        return Finding("permissions", "ok", f"user {user} can make the store")
    if found.st_mode & 0o027:
        detail = f"the store's mode is {stat.S_IMODE(found.st_mode):o}, which lets others in"
        return Finding("permissions", "error", detail, f"chmod g-w,o= {shlex.quote(store)}")
    for token in (os.path.join(store, file_of(read_only)) for read_only in (False, True)):
        if os.path.exists(token) and os.stat(token).st_mode & 0o077:
            remedy = f"rm {shlex.quote(token)}, and restart the service to get a new one"
            return Finding("permissions", "error", "a token is open to other users", remedy)
    others = "and the service's groups" if found.st_mode & 0o050 else "alone"
    return Finding("permissions", "ok", f"the store is open to user {found.st_uid} {others}")


def _tmpfs(folder: str) -> Finding:
    if (kind := cgroups.filesystem_of(folder)) != "tmpfs":
        detail = f"{quoted(folder)} is on {kind}, so tensors are written to disk and are slower"
        remedy = (
            "use a directory under /dev/shm, a tmpfs volume, or an emptyDir with medium: Memory"
        )
        return Finding("tmpfs", "warning", detail, remedy)
    volume = os.statvfs(folder)
    size, free = volume.f_blocks * volume.f_frsize, volume.f_bavail * volume.f_frsize
    if volume.f_favail < volume.f_files // 20:
        detail = f"only {volume.f_favail} of its {volume.f_files} inodes are free"
        remedy = "put small tensors in bundles, or `mount -o remount,nr_inodes=` with more"
        return Finding("tmpfs", "warning", detail, remedy)
    if not size:
        return Finding("tmpfs", "ok", "no limit on its size")
    detail = f"{format_size(size)}, of which {format_size(free)} is free"
    if size <= _DOCKER_SHM:
        remedy = "raise it with --shm-size or shm_size, or mount a larger tmpfs volume"
        return Finding("tmpfs", "warning", f"{detail}: no more than Docker's default", remedy)
    if free < size // 20:
        remedy = "remove other files from it, or enlarge it with `mount -o remount,size=`"
        return Finding("tmpfs", "warning", detail, remedy)
    return Finding("tmpfs", "ok", detail)


def _cgroup(folder: str, stats: tl.Stats | None) -> Finding:
    if not cgroups.cgroups():
        detail = "the cgroup file system is not mounted here, so a memory limit cannot be seen"
        remedy = "mount /sys/fs/cgroup, or set --capacity well below the limit"
        return Finding("cgroup", "warning", detail, remedy)
    limit = cgroups.cgroup_limit()
    if limit is None:
        return Finding("cgroup", "ok", "no memory limit on this process")
    budget = cgroups.budget(folder, stats.capacity if stats else None)
    detail = f"this process is limited to {format_size(limit)}"
    used, objects = (stats.used, stats.objects + stats.queue_items) if stats else (0, 0)
    room = max(0, -budget.shortfall(0, used, objects))
    if budget.is_crowded and used + room < budget.capacity - budget.capacity // 20:
        detail += f", which leaves a service here room for {format_size(room)} more"
        return Finding("cgroup", "warning", detail, budget.remedy)
    # The usual headroom under a limit that equals the tmpfs is no fault.
    volume = os.statvfs(folder)
    if not volume.f_blocks or limit < volume.f_blocks * volume.f_frsize:
        most = cgroups.budget(folder, None).capacity
        detail += f", so a service started here can store {format_size(most)}"
        remedy = "to store more, raise --memory, limits.memory or MemoryMax; clients need not"
        return Finding("cgroup", "warning", detail, remedy)
    return Finding("cgroup", "ok", detail)


@contextmanager
def _opened(folder: str, flags: int = os.O_RDONLY | os.O_DIRECTORY) -> Iterator[int]:
    fd = os.open(folder, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def _can_collapse(folder: str) -> bool:
    # The scratch file raises if there is no way to try.
    with _opened(folder) as fd, _opened(folder, os.O_RDWR | os.O_TMPFILE):
        return pages.can_collapse(fd)


def _huge_pages(folder: str, stats: tl.Stats | None) -> Finding:
    size = format_size(HUGE_PAGE)
    if HUGE_PAGE > pages.LARGEST_HUGE_PAGE:
        return Finding("huge pages", "ok", f"not used, as this kernel's are too large: {size}")
    if stats.huge_pages if stats else _can_collapse(folder):
        return Finding("huge pages", "ok", f"tensors of {size} or more get them")
    remedy = (
        "use a tmpfs on Linux 6.1 or later, without --no-huge-pages, and see that "
        "/sys/kernel/mm/transparent_hugepage/shmem_enabled is not 'deny'"
    )
    return Finding("huge pages", "warning", "not in use, so large tensors are slower", remedy)


def _can_lease(folder: str) -> bool:
    with _opened(folder) as fd:  # under a name of its own, as a service may be starting here
        return leases_work(fd, f".tensorlib-doctor-{os.urandom(8).hex()}")


def _leases(folder: str, stats: tl.Stats | None) -> Finding:
    if stats.leases if stats else _can_lease(folder):
        return Finding("leases", "ok", "the service can tell which tensors are held")
    detail = "they do not work here, so files are not reused and holders are unknown"
    remedy = "set the sysctl fs.leases-enable=1, and use a tmpfs outside sandboxes such as gVisor"
    return Finding("leases", "warning", detail, remedy)


def _credentials() -> Finding:
    if fault := credentials.find_fault():
        cause, remedy = fault
        return Finding("credentials", "warning", f"groups cannot be given access: {cause}", remedy)
    return Finding("credentials", "ok", "a service here can tell its clients' users apart")


def _extension() -> Finding:
    if not absence:
        return Finding("extension", "ok", "the C extension is in use")
    detail = f"the slower Python path is in use, as {absence}"
    if absence == FORCED:
        return Finding("extension", "ok", detail)
    remedy = "install a C compiler and Python's headers, and then install tensorlib again"
    if absence == FREE_THREADED:
        remedy = "use a Python that has the GIL, as tensorlib is not tested without it"
    return Finding("extension", "warning", detail, remedy)
