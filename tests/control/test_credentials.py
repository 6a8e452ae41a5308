"""Groups get access only where the service can tell its peers apart."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest
from support import COMMAND, need_root, unavailable

import tensorlib as tl

# As gVisor has done, name whoever asks.
NAMES_ITSELF = """if True:
    import os, socket, struct
    real = socket.socket.getsockopt
    def getsockopt(self, level, option, *size):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_PEERCRED):
            return struct.pack("iII", os.getpid(), os.geteuid(), os.getegid())
        return real(self, level, option, *size)
    socket.socket.getsockopt = getsockopt
    from tensorlib_service.cli import main
    main()
"""


def run(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=150)


def refusal(command, store, *options):
    result = run(*command, "serve", "--no-http", "--store", store, *options)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert not store.exists()
    return result.stderr


def finding(command, store):
    found = json.loads(run(*command, "doctor", "--json", "--store", store).stdout)
    return next(one for one in found if one["check"] == "credentials")


def namespace(*options):
    need_root()
    if run("unshare", *options, "true").returncode:
        unavailable("namespaces cannot be made")
    return ["unshare", *options, *COMMAND]


def test_a_kernel_that_names_the_service_as_every_peer(serve, shm_path):
    command = [sys.executable, "-c", NAMES_ITSELF]
    for flag in ("--read-group", "--write-group"):
        assert "as the service's user" in refusal(command, shm_path / "store", flag, 54321)
    assert finding(command, shm_path)["status"] == "warning"
    assert finding(COMMAND, shm_path)["status"] == "ok"
    assert serve(command=command).connect().put("a", 1).version == 1


def test_ids_that_stand_for_everyone_outside_a_user_namespace(serve, shm_path):
    store = shm_path / "store"
    nobody = namespace("--map-user=65534", "--map-group=100")
    assert "another user" in refusal(nobody, store, "--read-group", 100)
    assert "65534" in finding(nobody, shm_path)["detail"]
    assert serve(command=nobody).connect().put("a", 1).version == 1

    nogroup = namespace("--map-user=100", "--map-group=65534")
    assert "another group" in refusal(nogroup, store, "--write-group", 65534)
    serve("--write-group", 100, command=namespace("--map-user=100", "--map-group=100"))
    serve("--write-group", 65534)  # here every group has an id of its own


def test_a_peer_in_another_pid_namespace_is_served(serve):
    service = serve("--write-group", 54321, command=namespace("--pid", "--kill-child"))
    assert service.connect().stats().pid == 1
    assert tl.attach(service.connect().put("a", 7)).item() == 7


def test_under_gvisor_a_reader_cannot_write(tmp_path):
    need_root()
    sandbox = ["runsc", f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "do"]
    if not shutil.which("runsc") or run(*sandbox, "true").returncode:
        pytest.skip("gVisor does not run here")
    code = """
        import os, subprocess, numpy as np, tensorlib as tl
        from tensorlib._client.launch import start_service
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/mnt"], check=True)
        try:
            start_service("/mnt/store", "--no-http", "--read-group", "54321")
        except tl.ServiceUnavailable as error:
            print(error)
        store = tl.connect("/mnt/store", start=True)
        store.put("a", np.arange(1 << 20))
        print("sum", store.get("a").numpy().sum())
        os.setgroups([]); os.setgid(54321); os.setuid(60000)
        try:
            tl.connect("/mnt/store").put("a", 1)
        except PermissionError:
            print("denied")
    """
    result = run(*sandbox, sys.executable, "-c", textwrap.dedent(code))
    assert result.stdout.endswith(f"sum {sum(range(1 << 20))}\ndenied\n"), result
