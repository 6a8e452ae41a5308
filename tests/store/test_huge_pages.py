"""Huge pages of other machines' sizes: s390x has 1 MiB, ppc64 up to 16, and arm64 up to 512."""

import errno
import os

import pytest
from support import MIB
from test_memory import tmpfs

from tensorlib._core import mapping
from tensorlib._core.mapping import PAGE
from tensorlib_service.cli import checks
from tensorlib_service.store.linux import pages


@pytest.fixture(params=[1, 2, 16, 32])
def huge(request, monkeypatch):
    for module in (mapping, pages):
        monkeypatch.setattr(module, "HUGE_PAGE", request.param * MIB)
    return request.param * MIB


@pytest.fixture
def folder(shm_path):
    fd = os.open(shm_path, os.O_RDONLY)
    yield fd
    os.close(fd)


def test_rounding_wastes_little(huge):
    for nbytes in (1, huge // 2, huge - 1, huge, huge + 1, 3 * huge // 2, 40 * huge + 1):
        size = pages.file_size(nbytes, True)
        assert size % PAGE == 0 and 0 <= size - nbytes <= max(PAGE - 1, nbytes // 16)
    assert pages.file_size(3 * huge - 5 * PAGE, True) == 3 * huge


@pytest.mark.parametrize("outcome", [0, errno.ENOMEM, errno.EINVAL])
def test_every_page_is_reserved_in_short_steps(huge, folder, monkeypatch, outcome):
    collapses, steps, fallocate = [], [], os.posix_fallocate

    def advise(address, size, advice):
        if advice != 25:
            return 0
        collapses.append((address % huge, size))
        return outcome

    def record(fd, offset, size):
        steps.append((offset, size))
        fallocate(fd, offset, size)

    monkeypatch.setattr(mapping, "advise", advise)
    monkeypatch.setattr(os, "posix_fallocate", record)
    size = 64 * MIB + 3 * PAGE
    with open(os.open(".", os.O_RDWR | os.O_TMPFILE, dir_fd=folder)) as file:
        assert pages.reserve(file.fileno(), size, True) == (outcome == 0)
        assert set(collapses) == {(0, huge)}
        assert max(step for _, step in steps) <= 16 * MIB
        if outcome:
            assert os.fstat(file.fileno()).st_blocks * 512 == size
        else:
            assert (len(collapses), steps) == (64 * MIB // huge, [(64 * MIB, 3 * PAGE)])


@pytest.mark.parametrize("how", ["merged", "refused", "pinned"])
@pytest.mark.parametrize("whole", [0, 1])
def test_a_merged_file_has_all_its_pages_and_no_more(folder, monkeypatch, how, whole):
    size = whole * pages.HUGE_PAGE + pages.HUGE_PAGE // 2 + PAGE
    reader, writer = os.pipe()

    def advise(address, length, advice, real=mapping.advise):
        outcome = errno.ENOMEM if how == "refused" else real(address, length, advice)
        if how == "pinned":  # a pipe refers to the page, which the kernel then cannot split
            os.splice(fd, writer, 1, size - 1)
        return outcome

    fd = os.open(".", os.O_RDWR | os.O_TMPFILE, dir_fd=folder)
    with open(fd, "rb") as file, open(reader), open(writer, "w"):
        pages.reserve(fd, size, False)
        monkeypatch.setattr(mapping, "advise", advise)
        sizes, truncate = [], os.ftruncate
        monkeypatch.setattr(os, "ftruncate", lambda fd, to: sizes.append(to) or truncate(fd, to))
        pages.merge_tail(fd, size)
        assert min(sizes) == size  # a late reader would take a shorter file for a damaged one
        assert os.fstat(fd).st_blocks * 512 == size and file.read() == bytes(size)


def test_pages_of_512_mib_are_never_tried(folder, shm_path, monkeypatch):
    for module in (mapping, pages, checks):
        monkeypatch.setattr(module, "HUGE_PAGE", 512 * MIB)
    monkeypatch.setattr(mapping, "advise", lambda *args: pytest.fail("a collapse was tried"))
    assert not pages.can_collapse(folder)
    found = next(one for one in checks.examine(str(shm_path)) if one.check == "huge pages")
    assert found.status == "ok" and "too large: 512.0 MiB" in found.detail


@pytest.mark.parametrize(
    ("outcome", "works"),
    [(0, True), (errno.ENOMEM, True), (errno.EINVAL, False), (errno.EPERM, False)],
)
def test_the_probe_tells_a_refusal_from_a_shortage(folder, monkeypatch, outcome, works):
    monkeypatch.setattr(mapping, "advise", lambda *args: outcome)
    assert pages.can_collapse(folder) == works


def test_a_tmpfs_that_is_nearly_full_at_the_start_keeps_its_huge_pages(folder, tmp_path):
    if not pages.can_collapse(folder):
        pytest.skip("this kernel has no huge pages for tmpfs")
    with tmpfs(tmp_path / "shm", f"size={2 * pages.HUGE_PAGE}") as volume:
        (volume / "other").write_bytes(bytes(3 * pages.HUGE_PAGE // 2))
        fd = os.open(volume, os.O_RDONLY)
        assert pages.can_collapse(fd)
        os.close(fd)
