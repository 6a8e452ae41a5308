"""The store shares its memory limit with whatever else is in its cgroup."""

import errno
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support import COMMAND, GIB, MIB, eventually, python
from test_memory import cgroup  # noqa: F401

import tensorlib as tl
from tensorlib_service.store.linux import cgroups

LIMIT = 400 * MIB
MARGIN = 160 * MIB // 3


class MadeUp:
    """The files of a cgroup /pod/app, and a clock that moves only when told."""

    def __init__(self, folder, v2):
        self.folder, self.v2, self.now = folder, v2, 0.0
        (folder / "fs/pod/app").mkdir(parents=True)
        (folder / "cgroup").write_text("0::/pod/app\n" if v2 else "4:memory:/pod/app\n0::/\n")
        kind = "cgroup2 cgroup2 rw" if v2 else "cgroup cgroup rw,memory"
        (folder / "mountinfo").write_text(f"1 0 0:1 / {folder}/fs rw - {kind}\n")
        self.limit("pod/app", LIMIT)
        self.use("pod/app")

    def limit(self, level, nbytes):
        name = "memory.max" if self.v2 else "memory.limit_in_bytes"
        none = "max" if self.v2 else 2**63 - 4096
        (self.folder / "fs" / level / name).write_text(f"{nbytes or none}\n")

    def use(self, level, *, anon=0, shmem=0, locked=0, cache=0):
        lists = {"active_anon": anon, "inactive_anon": shmem, "unevictable": locked}
        lists |= {"shmem": shmem, "active_file": cache, "inactive_file": cache}
        if not self.v2:  # the plain names leave out the levels below
            lists = dict.fromkeys(lists, 0) | {f"total_{name}": n for name, n in lists.items()}
        text = "".join(f"{name} {nbytes}\n" for name, nbytes in lists.items())
        (self.folder / "fs" / level / "memory.stat").write_text(text)

    def budget(self):
        return cgroups.budget("/dev/shm", None, self.folder)

    def room(self, budget, used=0, **more):
        self.now += 1
        return -budget.shortfall(0, used, 0, **more)


@pytest.fixture(params=["v1", "v2"])
def made_up(request, tmp_path, monkeypatch):
    group = MadeUp(tmp_path, request.param == "v2")
    monkeypatch.setattr(cgroups, "monotonic", lambda: group.now)
    return group


@pytest.mark.parametrize("made_up", ["v2"], indirect=True)
def test_memory_high_is_a_limit(made_up):
    high = made_up.folder / "fs/pod/memory.high"
    high.write_text("max\n")
    assert made_up.budget().memory == 240 * MIB
    high.write_text(f"{300 * MIB}\n")
    made_up.use("pod", anon=200 * MIB)
    assert made_up.budget().memory == 140 * MIB
    assert made_up.room(made_up.budget()) == 100 * MIB - MARGIN


@pytest.mark.parametrize("kind", ["anon", "shmem", "locked"])
def test_what_cannot_be_reclaimed_counts_and_page_cache_does_not(made_up, kind):
    budget = made_up.budget()
    made_up.use("pod/app", anon=60 * MIB, cache=170 * MIB)
    assert made_up.room(budget) == 240 * MIB
    assert "other memory" not in budget.remedy
    made_up.use("pod/app", **{kind: 300 * MIB})
    assert made_up.room(budget) == 100 * MIB - MARGIN
    assert "other memory" in budget.remedy and "400.0 MiB" in budget.remedy


def test_a_higher_limit_further_up_can_be_the_fuller(made_up):
    made_up.limit("pod", GIB)
    made_up.use("pod", anon=GIB - 80 * MIB)
    budget = made_up.budget()
    assert made_up.room(budget) == 80 * MIB - MARGIN
    assert "1.0 GiB" in budget.remedy
    made_up.limit("pod", 2 * GIB)
    assert made_up.room(budget) == 240 * MIB
    for level in ("pod", "pod/app"):
        made_up.limit(level, None)
    assert made_up.room(budget) == 240 * MIB


def test_the_store_s_files_count_once_and_only_where_they_are_charged(made_up):
    budget, ours = made_up.budget(), 50 * MIB
    made_up.use("pod/app", anon=200 * MIB, shmem=ours)
    assert made_up.room(budget, ours) == 150 * MIB - MARGIN
    made_up.use("pod/app", anon=200 * MIB, shmem=10 * MIB)  # the rest is still being reserved
    assert made_up.room(budget, ours, reserving=40 * MIB) == 150 * MIB - MARGIN
    made_up.use("pod/app", anon=200 * MIB)  # an earlier cgroup has them
    assert made_up.room(budget, ours) == 200 * MIB - MARGIN
    assert -budget.shortfall(0, 0, 0) == 200 * MIB - MARGIN  # so freeing them gains nothing


def test_one_reading_serves_small_puts_far_from_the_limit_for_a_while(made_up):
    budget = made_up.budget()

    def sees_a_new_neighbour(size, seconds, *, before=0, grown=0):
        made_up.use("pod/app", anon=before)
        made_up.room(budget)
        made_up.use("pod/app", anon=LIMIT)
        made_up.now += seconds
        return budget.shortfall(size, grown, 0) > 0

    assert not sees_a_new_neighbour(4096, 0.01, grown=MIB)
    assert sees_a_new_neighbour(4096, 0.2)
    assert sees_a_new_neighbour(4096, 0, grown=9 * MIB)
    assert sees_a_new_neighbour(9 * MIB, 0.01)
    assert sees_a_new_neighbour(4096, 0.01, before=LIMIT - MARGIN - MIB)

    made_up.use("pod/app", anon=200 * MIB)
    room = made_up.room(budget)
    assert -budget.shortfall(0, MIB, 0) == room - MIB


def test_a_reading_that_fails(made_up, monkeypatch):
    def no_descriptor(*args, **options):
        raise OSError(errno.EMFILE, "too many")

    budget = made_up.budget()
    made_up.use("pod/app", anon=300 * MIB)
    room = made_up.room(budget)
    with monkeypatch.context() as patch:
        patch.setattr(cgroups, "open", no_descriptor, raising=False)
        assert made_up.room(budget) == room
    (made_up.folder / "fs/pod/app/memory.stat").unlink()
    assert made_up.room(budget) == 240 * MIB


# With the kernel's own accounts.


@pytest.fixture
def inside(cgroup):  # noqa: F811
    """Popen's options for a process in a cgroup of 400 MiB."""
    return {"preexec_fn": lambda: (cgroup / "cgroup.procs").write_text("0")}


@contextmanager
def neighbour(inside, sharing="MAP_PRIVATE"):
    code = f"""
        import mmap
        held = mmap.mmap(-1, 190 << 20, mmap.{sharing} | mmap.MAP_POPULATE)
        print(flush=True)
        sys.stdin.read()
    """
    with python(code, **inside) as process:
        assert process.stdout.readline()
        yield
    assert process.returncode == 0


def fill(store, prefix=""):
    """How many MiB went in, and why no more did."""
    with pytest.raises(tl.StoreFull) as refusal:
        for count in range(100):
            store.put(f"{prefix}{count}", np.ones(4 * MIB - 4096, "u1"))
    return 4 * count, str(refusal.value)


@pytest.mark.parametrize("sharing", ["MAP_PRIVATE", "MAP_SHARED"])
def test_beside_a_large_neighbour_the_store_refuses_and_nobody_is_killed(inside, serve, sharing):
    service = serve(**inside)
    store = service.connect()
    with neighbour(inside, sharing):
        stored, said = fill(store)
        assert 40 < stored < 160 and "other memory in the service's cgroup" in said
        store.delete("0")
        store.delete("1")
        for count in range(20):
            store.put(f"cache/{count}", np.ones(4 * MIB - 4096, "u1"), evictable=True)
        assert store.stats().evictions
    fill(store, "more/")
    assert store.stats().stored > 230 * MIB
    assert service.process.poll() is None


GATED = """if True:
    import os, time
    from tensorlib_service.cli import main
    from tensorlib_service.store.linux import pages
    def reserve(*args, real=pages.reserve):
        while not os.path.exists(os.environ["GATE"]):
            time.sleep(0.01)
        return real(*args)
    pages.reserve = reserve
    main()
"""


def test_pages_that_are_promised_count_before_the_kernel_gives_them(inside, serve, tmp_path):
    env = os.environ | {"GATE": str(tmp_path / "gate")}
    service = serve(command=[sys.executable, "-c", GATED], env=env, **inside)
    store = service.connect(timeout=60)
    with neighbour(inside), ThreadPoolExecutor() as threads:
        drafts = [threads.submit(store.create, name, 72 * MIB, "u1") for name in "abc"]
        try:
            eventually(lambda: store.stats().drafts)
            time.sleep(0.3)  # for the others to ask; they must be refused whenever they do
        finally:
            (tmp_path / "gate").touch()
        assert sum(isinstance(draft.exception(), tl.StoreFull) for draft in drafts) == 2


def test_doctor_names_the_neighbour(inside, shm_path):
    def remedy():
        command = [*COMMAND, "doctor", "--json", "--store", shm_path]
        found = json.loads(subprocess.check_output(command, **inside))
        return next(finding["remedy"] or "" for finding in found if finding["check"] == "cgroup")

    assert "other memory" not in remedy()
    with neighbour(inside):
        assert "other memory in the service's cgroup" in remedy()


def test_page_cache_takes_no_room(inside, serve, tmp_path):
    if cgroups.filesystem_of(str(tmp_path)) == "tmpfs":
        pytest.skip("the temporary directory is on tmpfs")
    service = serve(**inside)
    (tmp_path / "holes").touch()
    os.truncate(tmp_path / "holes", 300 * MIB)
    subprocess.run(["cat", tmp_path / "holes"], stdout=subprocess.DEVNULL, check=True, **inside)
    assert fill(service.connect())[0] > 230


def test_after_a_restart_into_a_new_cgroup(inside, serve):
    service = serve()
    store = service.connect()
    store.put("old", np.ones(100 * MIB, "u1"))
    service.popen = inside
    service.restart()
    with neighbour(inside):
        stored, said = fill(store)
    assert 60 < stored < 140 and "other memory in the service's cgroup" in said
    assert service.process.poll() is None
