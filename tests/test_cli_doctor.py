"""`tensorlib doctor`, on stores that really have each fault where a test can give them one."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, MIB, need_root, run_python, unavailable

from tensorlib_service.cli import checks
from tensorlib_service.store import machine


def doctor(path, *flags, inside=()):
    command = [*inside, *COMMAND, "doctor", "--store", str(path), *flags]
    return subprocess.run(command, capture_output=True, text=True)


def findings(path):
    found = {finding.check: finding for finding in checks.examine(str(path))}
    assert list(found) == ["service", "permissions", "tmpfs", "cgroup", "huge pages", "leases"]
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
    if machine.filesystem_of(str(tmp_path)) == "tmpfs":
        pytest.skip("the temporary directory is on tmpfs")
    assert "medium: Memory" in findings(tmp_path / "store")["tmpfs"].remedy


def test_a_file_in_the_way(shm_path):
    (shm_path / "file").touch()
    assert findings(shm_path / "file/store")["permissions"].status == "error"


def test_dockers_default_size(shm_path):
    need_root()
    mount = f'mount -t tmpfs -o size=64m tmpfs {shm_path} && exec "$@"'
    inside = ("unshare", "--mount", "sh", "-c", mount, "sh")
    if subprocess.run([*inside, "true"], capture_output=True).returncode:
        unavailable("a tmpfs cannot be mounted")
    result = doctor(shm_path / "store", "--json", inside=inside)
    found = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert result.returncode == 0
    assert "--shm-size" in found["tmpfs"]["remedy"]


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


def test_a_low_memory_limit_and_no_leases(shm_path, monkeypatch):
    monkeypatch.setattr(machine, "cgroup_limit", lambda: 32 * MIB)
    monkeypatch.setattr(checks, "lease", lambda fd: True)  # as in a sandbox that grants them all
    found = findings(shm_path)
    assert "32.0 MiB" in found["cgroup"].detail and "--memory" in found["cgroup"].remedy
    assert "fs.leases-enable" in found["leases"].remedy
