"""Huge pages and reuse, and what happens on a kernel that lacks them."""

import ctypes
import errno
import os
import platform
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from support import MIB, address, eventually, pattern, python

import tensorlib as tl

SYSCALLS = {"x86_64": {"madvise": 28, "fcntl": 72}, "aarch64": {"madvise": 233, "fcntl": 25}}


def kernel_without(call, argument, value):
    """A seccomp filter for a child process, under which that call fails with EINVAL."""
    if platform.machine() not in SYSCALLS:
        pytest.skip("no system call numbers for this processor")
    load, jump_if, give = 0x20, 0x15, 0x06
    program = [
        (load, 0, 0, 0),
        (jump_if, 0, 3, SYSCALLS[platform.machine()][call]),
        (load, 0, 0, 16 + 8 * argument),
        (jump_if, 0, 1, value),
        (give, 0, 0, 0x50000 | errno.EINVAL),
        (give, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl = ctypes.CDLL(None).prctl

    def install():
        assert prctl(38, 1, 0, 0, 0) == 0  # no new privileges
        assert prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0

    return install


def huge_bytes(array):
    start = address(array) & -2 * MIB
    entry = re.search(
        rf"^{start:x}-.*?ShmemPmdMapped: *(\d+)", Path("/proc/self/smaps").read_text(), re.S | re.M
    )
    return int(entry[1]) * 1024


def test_large_tensors_get_huge_pages_and_aligned_mappings(serve):
    store = serve().connect()
    if not store.stats().huge_pages:
        pytest.skip("this kernel cannot collapse pages")
    store.put("a", pattern(32 * MIB))
    array = store.get("a").numpy()
    assert np.array_equal(array, pattern(32 * MIB))
    assert address(array) % (2 * MIB) == 128
    assert huge_bytes(array) >= 16 * MIB


def test_freed_files_are_reused_but_never_after_a_restart_or_a_descriptor(serve):
    service = serve(http=True)
    store = service.connect()

    def reuses_after_replacing():
        before = store.stats().reuses
        store.delete("a")
        store.put("a", pattern(MIB))
        return store.stats().reuses - before

    store.put("a", pattern(MIB))
    assert reuses_after_replacing() == 1
    with service.http() as http:
        http.get("/v1/tensors/a").raise_for_status()
    assert reuses_after_replacing() == 0
    service.restart()
    assert reuses_after_replacing() == 0
    assert reuses_after_replacing() == 1


MERGES = """if True:
    import sys
    from pathlib import Path
    from tensorlib_service import cli
    from tensorlib_service.store.linux import pages
    def merge_tail(fd, size, real=pages.merge_tail):
        with open(Path(sys.argv[sys.argv.index("--store") + 1]).with_name("merges"), "a") as file:
            file.write("x")
        real(fd, size)
    pages.merge_tail = merge_tail
    cli.main()
"""


@pytest.mark.parametrize(("capacity", "merges"), [("64MiB", "xx"), ("2500KiB", "")])
def test_a_file_in_constant_use_is_merged_once_if_there_is_room(serve, capacity, merges):
    service = serve("--capacity", capacity, command=[sys.executable, "-c", MERGES])
    store, log = service.connect(), Path(service.path).with_name("merges")
    if not store.stats().huge_pages:
        pytest.skip("this kernel cannot collapse pages")
    log.touch()
    for nbytes in (MIB, MIB + 8192):
        for turn in range(8):
            if (turn + nbytes // 8192) % 2:  # so that a put meets one merge, and a draft the other
                store.put("a", np.full(nbytes, turn, "uint8"))
            else:
                with store.create("a", nbytes, "uint8") as tensor:
                    assert not tensor.numpy().any()
                    tensor[:] = turn
                del tensor
            assert (store.get("a").numpy() == turn).all()
            found = os.stat(f"{store.path}/names/a")
            assert found.st_blocks * 512 == found.st_size == store.stats().stored == nbytes + 4096
            store.delete("a")
    assert log.read_text() == merges


@pytest.mark.parametrize("how", ["kernel", "flag"])
def test_without_huge_pages(serve, how):
    service = (
        serve("--no-huge-pages")
        if how == "flag"
        else serve(preexec_fn=kernel_without("madvise", 2, 25))
    )
    store = service.connect()
    for seed in range(3):
        store.put("a", pattern(20 * MIB, seed)[:: seed % 2 + 1])
        assert np.array_equal(store.get("a"), pattern(20 * MIB, seed)[:: seed % 2 + 1])
    assert not store.stats().huge_pages
    found = os.stat(f"{store.path}/names/a")
    assert found.st_blocks * 512 >= found.st_size


def test_without_leases_nothing_is_reused_and_the_guarantees_hold(serve):
    service = serve("--grace", 1, preexec_fn=kernel_without("fcntl", 1, 1024))
    store = service.connect()
    store.put("a", pattern(MIB))
    held = store.get("a")
    for seed in range(1, 6):
        store.put("a", pattern(MIB, seed))
    with store.create("b", MIB, "uint8") as tensor:
        other_writer = tl.attach(tensor.handle).numpy()
        other_writer[:] = 1
    other_writer[:] = 2
    shared = store.share(pattern(MIB))
    eventually(lambda: not store.stats().shared)
    stats = store.stats()
    assert (stats.leases, stats.reuses, store.info("a").held) == (False, 0, None)
    assert "leases do not work" in service.log
    assert np.array_equal(held, pattern(MIB))
    assert np.array_equal(shared, pattern(MIB))
    assert (store.get("b").numpy() == 1).all()


# Collapsing, reserving and the last close of a large file each wait until a gate file is removed.
GATED = """if True:
    import os, sys, time
    from pathlib import Path
    from tensorlib_service import cli
    from tensorlib_service.store.linux import pages
    gate = Path(sys.argv[sys.argv.index("--store") + 1]).with_name("gate")
    def gated(function, applies):
        def call(fd, *args):
            while gate.exists() and applies(os.fstat(fd)):
                gate.with_name("reached").touch()
                time.sleep(0.01)
            return function(fd, *args)
        return call
    pages.reserve = gated(pages.reserve, lambda found: True)
    os.close = gated(os.close, lambda found: not found.st_nlink and found.st_size > 1 << 21)
    cli.main()
"""


def test_reserving_and_freeing_do_not_hold_up_other_requests(serve):
    service = serve("--capacity", "24MiB", command=[sys.executable, "-c", GATED])
    store, gate = service.connect(), Path(service.path).with_name("gate")
    for slow in (lambda: store.put("large", pattern(16 * MIB)), lambda: store.delete("large")):
        gate.touch()
        with ThreadPoolExecutor() as threads:
            try:
                job = threads.submit(slow)
                eventually(gate.with_name("reached").exists)
                assert threads.submit(store.put, "small", 1).result(30).name == "small"
            finally:
                gate.unlink()
            job.result()
        gate.with_name("reached").unlink()


def test_a_put_waits_for_the_room_that_a_dead_writer_was_reserving(serve):
    service = serve("--capacity", "24MiB", command=[sys.executable, "-c", GATED])
    store, gate = service.connect(), Path(service.path).with_name("gate")
    gate.touch()
    with python("tl.connect(sys.argv[1]).put('a', np.ones(16 << 20, 'u1'))", store.path) as writer:
        eventually(gate.with_name("reached").exists, 60)
        writer.kill()
    with ThreadPoolExecutor() as threads:
        retry = threads.submit(store.put, "a", pattern(16 * MIB))
        wait([retry], 0.3)
        gate.unlink()
    assert retry.result().name == "a"
