"""The plasma_store command: its socket, and that its memory goes when it ends."""

import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from plasma_world import in_child
from support import ROOT, eventually, need_root

import tensorlib as tl
from tensorlib import plasma

SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
MODULE, FUNCTION = SCRIPTS["plasma_store"].split(":")
COMMAND = [sys.executable, "-c", f"import {MODULE} as module; module.{FUNCTION}()"]
NOBODY = 65534


@pytest.fixture
def path():
    """A place for a socket, in a folder that anyone can write to, like /tmp."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder, "plasma")


@pytest.fixture
def start(path):
    processes = []

    def start(*options):
        command = [*COMMAND, "-s", path, "-m", "5000000", *options]
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, umask=0))
        return processes[-1], plasma.connect(path, 600)

    yield start
    for process in processes:
        process.terminate()
        process.communicate()


def refusal(*options):
    result = subprocess.run([*COMMAND, *options], capture_output=True, text=True, timeout=60)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stderr


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "SIGKILL", "the service is killed"])
def test_the_memory_goes_when_it_ends(how, start, path):
    process, client = start()
    stats, key = client._store.stats(), client.put(np.arange(100_000))
    held = client.get(key)
    assert path.lstat().st_mode == stat.S_IFSOCK | 0o600
    assert os.stat(stats.store).st_mode == stat.S_IFDIR | 0o700
    client.subscribe()
    assert client.get_next_notification()[0] == key
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.get, plasma.ObjectID.from_random())
        if how.startswith("SIG"):
            process.send_signal(signal.Signals[how])
        else:
            os.kill(stats.pid, signal.SIGKILL)
        assert isinstance(waiting.exception(30), OSError)
    assert process.wait(30) == {"SIGTERM": 0, "SIGINT": 0, "SIGKILL": -9}.get(how, 1)
    eventually(lambda: not os.path.exists(stats.store))
    assert "Traceback" not in process.stderr.read()  # which also waits for the service to end
    assert path.exists() == (how == "SIGKILL")
    assert np.array_equal(held, np.arange(100_000))
    for call in (client.get, client.contains, client.put, lambda _: client.get_next_notification()):
        with pytest.raises(OSError):
            call(key)


def test_the_next_store_cleans_up_if_both_processes_were_killed(start, path):
    with plasma.start_plasma_store(10_000) as (other_path, _):
        other = plasma.connect(other_path)
        key = other.put("in another store")
        process, client = start()
        stats = client._store.stats()
        os.kill(stats.pid, signal.SIGSTOP)  # or it would clean up
        process.kill()
        process.wait()
        os.kill(stats.pid, signal.SIGKILL)
        assert path.exists()
        _, client = start("-d", "/mnt/hugepages", "-h")
        assert not os.path.exists(stats.store) and client.list() == {}
        assert other.get(key) == "in another store" and other.store_capacity() == 10_000
        directory = other._store.path
    assert not os.path.exists(directory) and not os.path.exists(os.path.dirname(other_path))


def test_a_path_that_is_in_use_is_left_alone(start, path):
    _, client = start()
    key, file, link = client.put(1), path.with_name("file"), path.with_name("link")
    file.write_text("precious")
    link.symlink_to(file)
    for place, message in [
        (path, "a store is running"),
        (file, "not a socket of yours"),
        (link, "not a socket of yours"),
        (path.with_name("missing") / "plasma", "cannot listen"),
    ]:
        status, text = refusal("-m", "1000", "-s", place)
        assert status == 1 and message in text
    assert plasma.connect(path).get(key) == 1 and link.read_text() == "precious"


def test_wrong_command_lines(path, capfd):
    for options in (["-s", path], ["-m", "1000", "-s", path, "-e", "hashtable://test"]):
        assert refusal(*options)[0] == 2
    with pytest.raises(RuntimeError, match="code 2"), plasma.start_plasma_store(0):
        pass
    assert "above 0" in capfd.readouterr().err and not path.exists()


def test_a_capacity_that_does_not_fit_is_lowered_with_a_message(start):
    process, client = start("-m", str(1 << 50))
    assert 0 < client.store_capacity() < 1 << 50
    assert f"room for only {client.store_capacity()} bytes" in process.stderr.readline()


def test_a_stream_socket_such_as_plasma_s_own_is_recognised(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        with pytest.raises(OSError, match="such as pyarrow's Plasma"):
            plasma.connect(path)


def test_users_are_kept_apart(start, path):
    need_root()
    start()
    theirs = path.with_name("theirs")

    def other_user():
        os.setuid(NOBODY)
        with pytest.raises(tl.AccessDenied):
            plasma.connect(path)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(theirs))
            listener.listen()
            listener.settimeout(60)
            listener.accept()[0].close()

    child = in_child(other_user)
    with pytest.raises(tl.AccessDenied, match="another user's"):
        plasma.connect(theirs, 150)
    assert os.waitpid(child, 0)[1] == 0
    assert "not a socket of yours" in refusal("-m", "1000", "-s", theirs)[1]
