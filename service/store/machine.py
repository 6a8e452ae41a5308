"""How much memory the machine lets a store have."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensorlib._limits import MIB
from tensorlib._shm.mapping import PAGE
from tensorlib._text import format_size, quoted

_SERVICE_MEMORY = 160 * MIB
_OVERHEAD = 2048  # the inode, links and record of one object, which the cgroup also pays for
_DOCKER_SHM = 64 * MIB


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: list[str]


def mounts(proc: Path = Path("/proc/self")) -> list[Mount]:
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


def cgroup_limit(proc: Path = Path("/proc/self")) -> int | None:
    """The lowest memory limit of this process's cgroup and those above it, in v1 or v2."""
    limits = []
    try:
        lines, mounted = (proc / "cgroup").read_text().splitlines(), mounts(proc)
    except OSError:
        return None
    for _, controllers, group in (line.split(":", 2) for line in lines):
        for mount in mounted:
            if mount.kind == "cgroup2" and not controllers:
                file = "memory.max"
            elif mount.kind == "cgroup" and "memory" in {*mount.options} & {
                *controllers.split(",")
            }:
                file = "memory.limit_in_bytes"
            else:
                continue
            # In a container, the mount may show the container's own group as its root.
            inside = PurePosixPath(group).is_relative_to(mount.root)
            relative = PurePosixPath(group).relative_to(mount.root) if inside else PurePosixPath()
            for level in (relative, *relative.parents):
                try:
                    limits.append(int(Path(mount.point, level, file).read_text()))
                except (OSError, ValueError):  # absent, or "max"
                    continue
    return min((limit for limit in limits if limit < 1 << 60), default=None)


class Budget(NamedTuple):
    capacity: int  # for the pages of object files
    memory: int  # for those and their bookkeeping; beyond it the kernel would kill the service
    warnings: list[str]
    remedy: str = "raise the service's memory limit, or delete tensors"

    def shortfall(self, size: int, used: int, objects: int) -> int:
        """By how much a new file would pass the memory limit; negative if it fits."""
        return used + size + objects * _OVERHEAD - self.memory


def budget(store: str, wanted: int | None) -> Budget:
    volume = os.statvfs(store)
    ram = os.sysconf("SC_PHYS_PAGES") * PAGE
    limit = min(cgroup_limit() or ram, ram)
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
    return Budget(capacity - capacity % PAGE, memory, warnings)
