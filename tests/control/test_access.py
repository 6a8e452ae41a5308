"""Who may use a store: Unix users and groups, tokens, TLS, and paths."""

import os
import shutil
import ssl
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import msgspec
import pytest
from support import COMMAND, MIB, Service, need_root, pattern, python, run_python, unavailable

import tensorlib as tl
from tensorlib._core import directory

OWNER, READERS, WRITERS, STRANGERS = 54320, 54321, 54322, 54323

# It starts as root, as other users may not be able to read this Python's own files.
AS_OWNER = f"""if True:
    import os, concurrent.futures.thread
    from tensorlib_service import cli, main
    as_root = main.run
    def as_owner(*args):
        os.setgroups([]); os.setgid({OWNER}); os.setuid({OWNER})
        as_root(*args)
    main.run = as_owner
    cli.main()
"""
ATTEMPTS = """
    import pickle
    os.setgroups([int(sys.argv[2])]); os.setgid(60000); os.setuid(60000)
    def draft():
        with store.create("d", 1 << 20, "u1") as t:
            pickle.loads(pickle.dumps(t[5:]))[:] = 1
        assert store.get("d")[5].item() == 1
    def scribble():
        os.open(sys.argv[1] + "/names/a", os.O_WRONLY)
    def socket():
        from tensorlib._client import connection as link
        from tensorlib._core import protocol
        link.Link(sys.argv[1]).call(protocol.GetStats())
    attempts = {
        "connect": lambda: globals().update(store=tl.connect(sys.argv[1])),
        "socket": socket,
        "get": lambda: tl.attach(sys.argv[3]).numpy().sum(),
        "put": lambda: [store.put("b", np.ones(n)) for n in (1, 10**6, 10**6, 10**6)],
        "draft": draft,
        "mutate": lambda: store.get("m", writable=True).numpy().fill(1),
        "queue": lambda: (store.queue("q").put(1), store.queue("q").get()),
        "delete": lambda: store.delete("m"),
        "scribble": scribble,
        "unlink": lambda: os.unlink(sys.argv[1] + "/names/a"),
        "token": lambda: open(sys.argv[1] + "/token"),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
            print(name)
        except (PermissionError, NameError):
            pass
"""
READ = ["connect", "socket", "get"]
WRITE = [*READ, "put", "draft", "mutate", "queue", "delete"]


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ((), {}),
        (("--read-group", OWNER), {OWNER: READ}),
        (("--write-group", WRITERS), {WRITERS: WRITE}),
        (("--read-group", READERS, "--write-group", WRITERS), {READERS: READ, WRITERS: WRITE}),
    ],
)
def test_other_users_with_an_unprivileged_service(serve, shm_path, options, allowed):
    need_root()
    os.chown(shm_path, OWNER, OWNER)
    shm_path.chmod(0o755)
    start = {"path": shm_path / "store", "command": [sys.executable, "-c", AS_OWNER]}
    # What an earlier start allowed does not carry over, in either direction.
    earlier = (
        serve("--write-group", STRANGERS, "--read-group", READERS, **start)
        if not options
        else serve(**start)
    )
    handle = earlier.connect().put("a", pattern(MIB))
    earlier.stop()
    service = serve(*options, **start)
    Path(service.path, "token").touch(0o600)
    for group in (OWNER, READERS, WRITERS, STRANGERS):
        service.connect().put("m", [0], mutable=True)
        assert run_python(ATTEMPTS, service.path, group, handle).split() == allowed.get(group, [])
    assert service.connect().stats().leases
    assert "Traceback" not in service.log


SUBSCRIBER = """
    os.setgroups([int(sys.argv[2])]); os.setgid(60000); os.setuid(60000)
    channel = tl.connect(sys.argv[1]).channel("c")
    lossy = channel.subscribe(lossy=True)
    assert tl.connect(sys.argv[1]).usage().channels.largest[0].name == "c"
    attempts = {
        "lossless": channel.subscribe,
        "named": lambda: channel.subscribe("w"),
        "send": lambda: channel.send(np.ones(1 << 20, "u1")),
        "loan": lambda: channel.loan(1 << 20, "u1").abort(),
        "unsubscribe": lambda: channel.unsubscribe("w"),
    }
    for file in os.scandir(sys.argv[1] + "/channels"):
        attempts[file.name] = lambda file=file: os.open(file.path, os.O_WRONLY)
    allowed = []
    for name, attempt in attempts.items():
        try:
            attempt()
            allowed.append(name)
        except OSError:
            pass
    print(*allowed, flush=True)
    print(*(message.numpy().sum() for message in lossy))
"""


def test_the_write_group_may_use_a_channel_and_the_read_group_may_listen(serve, shm_path):
    need_root()
    os.chown(shm_path, OWNER, OWNER)
    shm_path.chmod(0o755)
    start = {"path": shm_path / "store", "command": [sys.executable, "-c", AS_OWNER]}
    service = serve("--read-group", READERS, "--write-group", WRITERS, **start)
    channel = service.connect().channel("c")
    with python(SUBSCRIBER, service.path, READERS) as reader:
        try:
            assert reader.stdout.readline() == "\n"
            unknown = tl.SubscriptionInfo("lossy", None, reader.pid, None, None)
            assert service.connect().channels()[0].subscriptions == [unknown]
            with python(SUBSCRIBER, service.path, WRITERS) as writer:
                allowed = writer.stdout.readline()
                channel.send(7)
                channel.finish()
                assert allowed == "lossless named send loan unsubscribe\n"
                assert writer.stdout.read() == reader.stdout.read() == f"{MIB} 7\n"
        finally:
            reader.kill()
    assert "Traceback" not in service.log


def test_only_the_write_group_may_write_to_the_file_of_a_draft(serve, shm_path):
    need_root()
    shm_path.chmod(0o755)
    groups = "--read-group", READERS, "--write-group", WRITERS
    code = """
        os.setgroups([int(sys.argv[1])]); os.setgid(60000); os.setuid(60000)
        print(os.access(sys.argv[2], os.W_OK))
    """
    with serve(*groups, path=shm_path / "store", http=True).http() as http:
        d = http.post("/v1/drafts", json={"name": "x", "shape": [1], "dtype": "int8"}).json()
        path = Path(d["store"], d["file"])
        assert [run_python(code, group, path) for group in (READERS, WRITERS)] == ["False", "True"]
        sealed = http.post(f"/v1/drafts/{d['id']}/seal").json()
        assert run_python(code, WRITERS, Path(d["store"], sealed["file"])) == "False"


def test_the_socket_checks_credentials_even_if_the_modes_are_opened(serve, shm_path):
    need_root()
    shm_path.chmod(0o755)
    service = serve(path=shm_path / "store")
    handle = service.connect().put("a", 1)
    Path(service.path, "token").touch(0o600)
    os.chmod(service.path, 0o755)
    os.chmod(f"{service.path}/control.sock", 0o666)
    service.connect().put("m", [0], mutable=True)
    assert run_python(ATTEMPTS, service.path, STRANGERS, handle).split() == ["connect"]


def test_both_sides_check_who_owns_the_default_directory(shm_path, monkeypatch):
    need_root()
    os.chown(shm_path, OWNER, OWNER)
    monkeypatch.delenv("TENSORLIB_STORE")
    monkeypatch.setattr(directory, "own_default_path", lambda: str(shm_path))
    with pytest.raises(tl.AccessDenied, match=f"owner is user {OWNER}"):
        tl.connect()
    assert f"belongs to user {OWNER}" in refused("--store", shm_path, "--no-http")


def refused(*options):
    result = subprocess.run(
        [*COMMAND, "serve", *map(str, options)], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    return result.stderr


def test_tokens(serve):
    service = serve(http=True)

    def token(*options):
        command = [*COMMAND, "token", "--store", service.path, *options]
        return subprocess.check_output(command, text=True).strip()

    full, read_only = token(), token("--read-only")
    assert stat.S_IMODE(os.stat(f"{service.path}/token").st_mode) == 0o600
    assert stat.S_IMODE(os.stat(service.path).st_mode) == 0o700
    service.restart()

    def statuses(authorization):
        with service.http(headers={"Authorization": authorization}) as http:
            replies = [
                http.get("/healthz"),
                http.get("/v1/stats"),
                http.put("/v1/tensors/a", json={"data": 1}),
                http.delete("/v1/tensors/a"),
            ]
        assert all("tensorlib token" in reply.text for reply in replies if reply.is_error)
        return [reply.status_code for reply in replies]

    assert statuses(f"bearer {full}") == [200, 200, 201, 204]
    assert statuses(f"Bearer {read_only}") == [200, 200, 403, 403]
    for wrong in ("", "Bearer", f"Bearer {full[:-1]}", f"Basic {full}", "Bearer é".encode()):
        assert statuses(wrong) == [200, 401, 401, 401]
    service.stop()
    assert full not in service.log
    assert read_only not in service.log


def test_settings_from_the_environment(serve):
    settings = {"TENSORLIB_TOKEN": "s3cret", "TENSORLIB_CAPACITY": "2MiB"}
    service = serve(http=True, env=os.environ | settings)
    with service.http(headers={"Authorization": "Bearer s3cret"}) as http:
        assert http.get("/v1/stats").json()["capacity"] == 2 * MIB


def test_no_auth_refuses_foreign_hosts_origins_and_addresses(serve, shm_path):
    service = serve("--no-auth", http=True)

    def status(**headers):
        return httpx.get(f"{service.url}/v1/stats", headers=headers, trust_env=False).status_code

    assert status() == status(Host="localhost:1") == status(Host="[::1]") == 200
    assert status(Origin=service.url) == 200
    assert status(Host="example.invalid") == status(Host="127.0.0.1.example.invalid") == 403
    assert status(Origin="http://example.invalid") == status(Origin="null") == 403
    assert status(Origin="http://127.0.0.1:1") == 403
    assert "loopback only" in refused(
        "--store", shm_path, "--no-auth", "--host", "0.0.0.0", "--port", 0
    )


def test_tls(tmp_path, shm_path):
    if not shutil.which("openssl"):
        unavailable("openssl is not installed")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    with Service("--tls-cert", cert, "--tls-key", key, http=True) as service:
        service.connect().put("a", pattern(9 * MIB))
        assert service.url.startswith("https://")
        with service.http(verify=ssl.create_default_context(cafile=cert)) as http:
            assert http.get("/v1/data/a?format=raw").content == pattern(9 * MIB).tobytes()
    assert "TLS certificate" in refused("--store", shm_path, "--port", 0, "--tls-cert", key)


def test_no_handle_or_descriptor_reaches_outside_its_object(store, tmp_path):
    handle = store.put("a", {"x": [pattern(64)], "y": pattern(64)})

    def forged(**fields):
        return msgspec.structs.replace(handle, **fields)

    for bad in (forged(id="../token"), forged(id=handle.id + "\n")):
        with pytest.raises(tl.InvalidInput, match="not a handle"):
            tl.attach(bad)
    for view in (((65,), (1,), 0), ((2,), (-1,), 0), ((1,), (1,), -1)):
        with pytest.raises(tl.InvalidInput, match="does not fit"):
            tl.attach(forged(_member=0, _view=view))
    for bad in (forged(_member=2), forged(_path=("z",)), forged(id="0" * 32, store="/etc")):
        with pytest.raises(tl.NotFound):
            tl.attach(bad)
    descriptor = {"handle": str(handle), "store": "/etc", "file": "passwd"}
    assert list(tl.attach(descriptor)) == ["x", "y"]


def test_a_symbolic_link_in_the_store_is_not_followed(serve, tmp_path):
    service = serve()
    store = service.connect()
    store.put("a", 1)
    shutil.copy(f"{service.path}/names/a", tmp_path / "outside")
    os.symlink(tmp_path / "outside", f"{service.path}/names/b")
    with pytest.raises(tl.Damaged, match="symbolic link"):
        store.get("b")
    service.restart()
    assert (store.list(), store.stats().damaged) == (["a"], 1)
