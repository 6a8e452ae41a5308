"""How much memory the machine lets a store have."""

import errno
import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from time import monotonic
from typing import NamedTuple

from tensorlib._core.limits import MIB
from tensorlib._core.mapping import PAGE
from tensorlib._core.text import format_size, quoted

_SERVICE_MEMORY = 160 * MIB
_OVERHEAD = 2048  # the inode, links and record of one object, which the cgroup also pays for
_KERNEL_OVERHEAD = 1280  # the inode and links alone, which a reading of the cgroup leaves out
_DOCKER_SHM = 64 * MIB
_SELF = Path("/proc/self")
# The kernel keeps shared memory on its lists of anonymous pages, and page cache on others.
_UNRECLAIMABLE = (b"active_anon", b"inactive_anon", b"unevictable")
# A reading costs more than a small put, so one serves for a while unless much is at stake.
_MUCH = 8 * MIB
_STALE_SECONDS = 0.1
_FRESH_SECONDS = 0.002


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: list[str]


def mounts(proc: Path = _SELF) -> list[Mount]:
    found = []
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        root, point = (path.replace("\\040", " ") for path in before[3:5])
        found.append(Mount(root, point, after[0], after[-1].split(",")))
    return found


def filesystem_of(path: str) -> str:
    real = Path(os.path.realpath(path))
    above = [mount for mount in reversed(mounts()) if real.is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point)).kind if above else "unknown"


class Cgroup(NamedTuple):
    """One level of the memory controller's hierarchy."""

    path: str
    v2: bool

    def limit(self) -> int | None:
        """Past memory.high nobody is killed, but with nothing to reclaim everybody crawls."""
        limits = []
        for name in ("memory.max", "memory.high") if self.v2 else ("memory.limit_in_bytes",):
            with suppress(ValueError):  # absent, or "max"
                limits.append(int(self._read(name)))
        return min((limit for limit in limits if limit < 1 << 60), default=None)

    def unreclaimable(self) -> int:
        """The anonymous, shared and locked memory of this level and all below it."""
        words = self._read("memory.stat").split()
        found = dict(zip(words[::2], words[1::2], strict=False))
        prefix = b"" if self.v2 else b"total_"
        return sum(int(found.get(prefix + name, 0)) for name in _UNRECLAIMABLE)

    def _read(self, name: str) -> bytes:
        """Nothing for a file that this kernel or sandbox does not offer."""
        try:
            with open(f"{self.path}/{name}", "rb", buffering=0) as file:
                return file.readall()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise
            return b""


def cgroups(proc: Path = _SELF) -> list[Cgroup]:
    """This process's memory cgroup and those above it, as far as they are mounted here."""
    try:
        lines, mounted = (proc / "cgroup").read_text().splitlines(), mounts(proc)
    except OSError:
        return []
    groups = [line.split(":", 2)[1:] for line in lines]
    in_v1 = [group for controllers, group in groups if "memory" in controllers.split(",")]
    if in_v1:
        mounted = [m for m in mounted if m.kind == "cgroup" and "memory" in m.options]
    else:
        mounted = [mount for mount in mounted if mount.kind == "cgroup2"]
    found = []
    for group in in_v1 or [group for controllers, group in groups if not controllers]:
        for mount in mounted:
            # In a container, the mount may show the container's own group as its root.
            inside = PurePosixPath(group).is_relative_to(mount.root)
            relative = PurePosixPath(group).relative_to(mount.root) if inside else PurePosixPath()
            for level in (relative, *relative.parents):
                found.append(Cgroup(str(Path(mount.point, level)), not in_v1))
    return list(dict.fromkeys(found))


def cgroup_limit(proc: Path = _SELF) -> int | None:
    """The lowest memory limit of this process's cgroup and those above it, in v1 or v2."""
    return min(filter(None, (group.limit() for group in cgroups(proc))), default=None)


class Budget:
    """Two bounds: what the limit allows a store alone, and what others leave of it just now."""

    def __init__(
        self, capacity: int, memory: int, limit: int, limited: list[Cgroup], warnings: list[str]
    ) -> None:
        self.capacity = capacity  # for the pages of object files
        self.memory = memory  # for those and their bookkeeping
        self.warnings = warnings
        self._limited = limited
        # The rest of the headroom is for the service's own memory, which a reading includes.
        self._margin = (limit - memory) // 3
        self.is_crowded = False  # whether others set the bound, at the last shortfall
        # The last reading: when, of which limit, how far the store could grow, and from what.
        self._time = -math.inf
        self._limit = limit
        self._ceiling = limit
        self._used = 0

    def shortfall(self, size: int, used: int, objects: int, reserving: int = 0) -> int:
        """By how much a new file would pass the memory limit; negative if it fits.

        ``reserving`` is the part of ``used`` whose pages the kernel has yet to give.
        """
        alone = used + size + objects * _OVERHEAD - self.memory
        if not self._limited:
            return alone
        wanted = used + size + objects * _KERNEL_OVERHEAD
        is_close = size > _MUCH or wanted + _MUCH > self._ceiling
        is_old = monotonic() - self._time > (_FRESH_SECONDS if is_close else _STALE_SECONDS)
        if is_old or abs(used - self._used) > _MUCH:
            self._read(used, reserving)
        beside_others = wanted - self._ceiling
        self.is_crowded = beside_others > alone
        return beside_others if self.is_crowded else alone

    def _read(self, used: int, reserving: int) -> None:
        # The store may grow by whatever is free. So its files count once if they are charged
        # here, and not at all if they are charged to the cgroup of an earlier service.
        try:
            free, self._limit = min(
                (limit - group.unreclaimable(), limit)
                for group in self._limited
                if (limit := group.limit())
            )
        except ValueError:  # every limit has been lifted
            self._ceiling = 1 << 62
        except OSError:  # out of descriptors, say: the last reading is the best there is
            return
        else:
            self._ceiling = used - reserving + free - self._margin
        self._time, self._used = monotonic(), used

    @property
    def remedy(self) -> str:
        """For the last shortfall."""
        if not self.is_crowded:
            return "raise the service's memory limit, or delete tensors"
        return (
            f"other memory in the service's cgroup fills its limit of {format_size(self._limit)}, "
            "so raise that limit, give the service a cgroup of its own, or delete tensors"
        )


def budget(store: str, wanted: int | None, proc: Path = _SELF) -> Budget:
    volume = os.statvfs(store)
    ram = os.sysconf("SC_PHYS_PAGES") * PAGE
    limit = min(cgroup_limit(proc) or ram, ram)
    size = volume.f_blocks * volume.f_frsize or ram  # a tmpfs with no size reports none
    memory = max(limit - max(_SERVICE_MEMORY, limit // 10), limit // 8)
    warnings = []
    if (kind := filesystem_of(store)) != "tmpfs":
        warnings.append(
            f"{quoted(store)} is on {kind}, not tmpfs, so tensors are written to disk and are "
            "slower; use a directory under /dev/shm, a tmpfs volume, or an emptyDir with "
            "medium: Memory"
        )
    elif size <= _DOCKER_SHM:
        warnings.append(
            f"the store's tmpfs has only {format_size(size)}, as Docker's default /dev/shm does; "
            "raise it with --shm-size or shm_size, or mount a larger tmpfs volume"
        )
    capacity = min(size - size // 16, memory) if wanted is None else min(wanted, size, memory)
    if wanted is not None and capacity < wanted:
        bound = "its file system's size" if capacity == size else "the memory limit, less headroom"
        warnings.append(
            f"the capacity is {format_size(capacity)}, not {format_size(wanted)}: that is "
            f"{bound}; raise it to store more"
        )
    limited = [group for group in cgroups(proc) if group.limit()]
    return Budget(capacity - capacity % PAGE, memory, limit, limited, warnings)
