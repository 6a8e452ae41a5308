"""`tensorlib doctor`, on stores that really have each fault where a test can give them one."""

import errno
import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, MIB, need_root, run_python, unavailable

from tensorlib_service.cli import checks
from tensorlib_service.store.linux import cgroups, leases


def doctor(path, *flags, inside=()):
    command = [*inside, *COMMAND, "doctor", "--store", str(path), *flags]
    return subprocess.run(command, capture_output=True, text=True)


def findings(path):
    found = {finding.check: finding for finding in checks.examine(str(path))}
    released = ["service", "permissions", "tmpfs", "cgroup", "huge pages", "leases"]
    assert list(found) == [*released, "credentials", "extension"]
    assert all((one.status == "ok") == (one.remedy is None) for one in found.values())
    return found


def test_before_the_first_start_it_agrees_with_a_service_and_makes_nothing(shm_path, store):
    before, running = findings(shm_path / "store"), findings(store.path)
    assert list(shm_path.iterdir()) == []
    assert "tensorlib serve" in before["service"].remedy
    assert running["service"].status == running["permissions"].status == "ok"
    for check in ("permissions", "tmpfs", "huge pages", "leases"):
        assert before[check].status == running[check].status
    assert (before["leases"].status == "ok") == store.stats().leases


def test_faults_of_a_service(serve):
    service = serve("--capacity", "1MiB", "--no-huge-pages")
    service.connect().put("x", np.zeros(MIB - 8192, "uint8"))
    found = findings(service.path)
    assert "--capacity" in found["service"].remedy
    assert "--no-huge-pages" in found["huge pages"].remedy
    Path(service.path, "damaged", "file").touch()
    assert "damaged" in findings(service.path)["service"].detail

    os.chmod(service.path, 0o777)
    result = doctor(service.path)
    assert result.returncode == 1
    subprocess.run(re.search("remedy: (chmod .*)", result.stdout)[1].split(), check=True)
    assert findings(service.path)["permissions"].status == "ok"
    Path(service.path, "token").touch(0o644)
    assert "token" in findings(service.path)["permissions"].detail

    service.kill()
    assert "can be read but not written" in findings(service.path)["service"].detail


def test_a_store_on_disk(tmp_path):
    if cgroups.filesystem_of(str(tmp_path)) == "tmpfs":
        pytest.skip("the temporary directory is on tmpfs")
    assert "medium: Memory" in findings(tmp_path / "store")["tmpfs"].remedy


def test_a_file_in_the_way(shm_path):
    (shm_path / "file").touch()
    assert findings(shm_path / "file/store")["permissions"].status == "error"


@pytest.mark.parametrize(
    ("options", "remedy"), [("size=64m", "--shm-size"), ("size=1g,nr_inodes=100", "nr_inodes=")]
)
def test_a_small_tmpfs(shm_path, options, remedy):
    need_root()
    files = f"touch $(seq -f {shm_path}/%g 96)"
    mount = f'mount -t tmpfs -o {options} tmpfs {shm_path} && {files} && exec "$@"'
    inside = ("unshare", "--mount", "sh", "-c", mount, "sh")
    if subprocess.run([*inside, "true"], capture_output=True).returncode:
        unavailable("a tmpfs cannot be mounted")
    result = doctor(shm_path / "store", "--json", inside=inside)
    found = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert result.returncode == 0
    assert remedy in found["tmpfs"]["remedy"]


def test_a_user_who_is_kept_out(serve):
    need_root()
    code = """
        from tensorlib_service.cli.checks import examine
        os.chmod(os.path.dirname(sys.argv[1]), 0o711)
        os.setuid(65534)
        print(*examine(sys.argv[1])[1])
    """
    said = run_python(code, serve().path)
    assert said.startswith("permissions error") and "--read-group" in said


@pytest.mark.parametrize("blocks", [1 << 20, 0], ids=["a large tmpfs", "one with no size"])
def test_a_low_memory_limit(shm_path, monkeypatch, blocks):
    volume = os.statvfs_result((4096, 4096, blocks, blocks, blocks, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: volume)
    monkeypatch.setattr(cgroups, "cgroups", lambda *proc: [cgroups.Cgroup(str(shm_path), True)])
    (shm_path / "memory.high").write_text(str(32 * MIB))
    found = findings(shm_path)["cgroup"]
    assert "32.0 MiB" in found.detail and "--memory" in found.remedy


def test_a_cgroup_that_cannot_be_seen_is_not_taken_for_no_limit(shm_path, monkeypatch):
    others = [mount for mount in cgroups.mounts() if not mount.kind.startswith("cgroup")]
    monkeypatch.setattr(cgroups, "mounts", lambda *proc: others)
    assert "mount /sys/fs/cgroup" in findings(shm_path)["cgroup"].remedy


def blind_to_mappings(fd):
    """A lease that is refused only for another descriptor."""
    count = 0
    for entry in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            count += os.path.samestat(os.fstat(int(entry)), os.fstat(fd))
    return count == 1


def unsupported(fd):
    raise OSError(errno.EINVAL, "no leases")


@pytest.mark.parametrize(
    "lease", [blind_to_mappings, unsupported, lambda fd: True, lambda fd: False]
)
def test_leases_that_cannot_be_trusted(shm_path, monkeypatch, lease):
    (shm_path / "staging").write_text("a starting service's")
    assert findings(shm_path)["leases"].status == "ok"
    monkeypatch.setattr(leases, "lease", lease)
    assert "fs.leases-enable" in findings(shm_path)["leases"].remedy
    assert [file.read_text() for file in shm_path.iterdir()] == ["a starting service's"]
