"""The image, built and run. Every container has a read-only root and no capability."""

import json
import re

import pytest
from support import GIB, MIB, ROOT, need, need_root
from support.containers import (
    MOUNT,
    Container,
    Dock,
    engine,
    image,
    output_of,
    program,
    python,
    unique,
)

pytestmark = [pytest.mark.container, pytest.mark.timeout(900)]

WRITER, READER, STRANGER = "20001:10001", "20002:10002", "20003:20003"
GROUPS = ["-e", "TENSORLIB_WRITE_GROUP=10001", "-e", "TENSORLIB_READ_GROUP=10002"]
SMALL = ["--memory", "256m", "--memory-swap", "256m"]


@pytest.fixture
def dock():
    with Dock() as dock:
        yield dock


class Site:
    """A service on a tmpfs volume, and clients of it in other containers."""

    def __init__(self, dock):
        self.dock, self.volume = dock, dock.volume()
        self.service = self.serve()

    def serve(self):
        return self.dock.serve("-v", f"{self.volume}:{MOUNT}", "--memory", "1536m", *GROUPS)

    def options(self, user):
        return ["--user", user, "-v", f"{self.volume}:{MOUNT}:{'ro' if user == READER else 'rw'}"]

    def run(self, user, code, status=0):
        return self.dock.run(*self.options(user), *SMALL, command=python(code), status=status)


@pytest.fixture(scope="module")
def site():
    with Dock() as dock:
        yield Site(dock)


def test_the_service_is_the_first_process_and_has_no_privileges(site):
    status = dict(re.findall(r"(\w+):\s+(\S+)", site.service.exec("cat", "/proc/1/status")))
    assert (status["Name"], status["Uid"], int(status["CapPrm"], 16)) == ("tensorlib", "10001", 0)
    assert "Read-only" in site.service.exec("touch", "/var/lib/tensorlib/file", status=1)
    assert "warning" not in site.service.log


def test_the_image_has_the_extension_and_the_header(site):
    assert "the C extension is in use" in site.service.exec("tensorlib", "doctor")
    assert "tensorlib.h" in site.service.exec("find", "/venv", "-name", "tensorlib.h")


def test_the_image_has_the_c_header(site):
    assert "tensorlib.h" in site.run(READER, "import os; print(os.listdir(tl.get_include()))")


def test_a_gibibyte_passes_between_containers_of_256_megabytes(site):
    written = site.run(
        WRITER,
        """
        from tensorlib_service.store.linux.cgroups import cgroup_limit
        with tl.connect().create("big", (1024, 1 << 18), "uint32") as tensor:
            tensor.numpy()[:] = np.arange(1024, dtype=np.uint32)[:, None]
        print(cgroup_limit())
        """,
    )
    assert int(written) == 256 * MIB
    read = site.run(
        READER,
        """
        import json
        array = tl.connect().get("big").numpy()
        total = int(array.sum(dtype=np.uint64))
        for line in open("/proc/self/maps"):
            start, end = (int(text, 16) for text in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                inode = line.split()[4]
        own = int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]) << 10
        flags = os.statvfs(os.environ["TENSORLIB_STORE"]).f_flag
        print(json.dumps([total, array.nbytes, inode, own, os.getuid(), flags & os.ST_RDONLY]))
        """,
    )
    total, nbytes, inode, own, user, read_only = json.loads(read)
    assert (total, nbytes, user, read_only) == (sum(range(1024)) << 18, GIB, 20002, True)
    assert inode == site.service.exec("stat", "-c", "%i", f"{MOUNT}/store/names/big")
    assert own < 100 * MIB

    # Past the service's own limit the kernel would kill it.
    assert "StoreFull" in site.run(WRITER, "tl.connect().create('more', 1 << 30, 'uint8')", 1)
    site.service.exec(*python("tl.connect().delete('big')"))


def test_groups_decide_who_reads_and_who_writes(site):
    assert "--write-group" in site.run(READER, "tl.connect().put('x', np.ones(3))", 1)
    assert "may not read the store" in site.run(STRANGER, "tl.connect()", 1)
    token = site.dock.run(*site.options(WRITER), command=["tensorlib", "token"], status=1)
    assert "only the owner" in token


def test_a_channel_reaches_a_container_whose_mount_is_read_only(site):
    listen = """
        channel = tl.connect().channel("frames")
        for message in channel.subscribe(lossy=True):
            print("sum", message.numpy().sum())
    """
    site.service.exec(*python("tl.connect().channel('frames')"))
    reader = site.dock.start(*site.options(READER), command=python(listen))
    send = """
        channel = tl.connect().channel("frames")
        channel.wait_for_subscribers(1, timeout=60)
        own = channel.subscribe("workers")
        channel.send([3, 4])
        with channel.loan(1 << 22, "uint8") as frame:
            frame.numpy()[:] = 1
        channel.finish()
        print(len(list(own)))
    """
    assert site.run(WRITER, send) == "2"
    assert reader.says("sum", 2).splitlines() == ["sum 7", f"sum {4 * MIB}"]
    site.service.exec(*python("tl.connect().channel('frames').delete()"))


def test_a_handle_attaches_where_the_volume_has_another_path_and_not_without_it(site):
    handle = site.service.exec(*python("print(tl.connect().put('moved', np.arange(5)))"))
    attach = python(f"print(tl.attach({handle!r}).numpy().sum())")
    elsewhere = ["-v", f"{site.volume}:/mnt:ro", "-e", "TENSORLIB_STORE=/mnt/store"]
    assert site.dock.run(*elsewhere, command=attach) == "10"
    assert "mount that volume" in site.dock.run(command=attach, status=1)
    assert "mount the service's volume" in site.dock.run(command=python("tl.connect()"), status=1)


def test_a_stop_a_kill_and_a_new_container_lose_nothing(dock):
    site = Site(dock)
    site.run(WRITER, "s = tl.connect(); s.put('a', np.arange(1e6)); s.queue('q').put(np.ones(7))")
    token = site.service.exec("tensorlib", "token")
    code = """
        store = tl.connect()
        array = store.get("a").numpy()
        print("holding")
        store.get("done", timeout=300)
        print("intact:", (array == np.arange(1e6)).all())
    """
    worker = dock.start(*site.options(READER), command=python(code))
    worker.says("holding")

    assert site.service.stop() == 0
    assert "stopped. 1 tensors stay readable" in site.service.log
    assert site.run(READER, "print(tl.connect().get('a').numpy()[-1])") == "999999.0"
    engine("start", site.service.name)
    site.service.says("serving", times=2)
    engine("kill", site.service.name)
    engine("wait", site.service.name)
    site.service = site.serve()

    assert site.service.exec("tensorlib", "token") == token
    code = """
        store = tl.connect()
        assert (store.get("a").numpy() == np.arange(1e6)).all()
        assert store.queue("q").get(timeout=0).numpy().sum() == 7
        assert store.info("a").held  # by the worker, which this service has never heard from
        store.delete("a")
        store.put("b", np.zeros(1_000_000))
        store.put("done", np.ones(1))
    """
    site.run(WRITER, code)
    worker.says("intact: True")


def test_the_default_dev_shm_is_named_and_never_a_sigbus(dock):
    service = dock.serve()
    assert "--shm-size" in service.log
    refused = service.exec(*python("tl.connect().put('x', np.ones(200 << 20, 'uint8'))"), status=1)
    assert "StoreFull" in refused and "tmpfs size" in refused


def test_a_store_on_disk_is_named(dock):
    service = dock.serve("-v", "/var/lib/tensorlib", "-e", "TENSORLIB_STORE=/var/lib/tensorlib/s")
    assert "not tmpfs" in service.log and "tmpfs volume" in service.log


def test_a_volume_that_the_service_cannot_write_is_named(site):
    refused = site.dock.run("-v", f"{site.dock.volume()}:{MOUNT}:ro", command=(), status=1)
    assert "writable tmpfs" in refused and "Traceback" not in refused


UPLOAD = """
    import http.client, io
    np.savez(body := io.BytesIO(), a=np.arange(5))
    token = {"Authorization": "Bearer " + open(os.environ["TENSORLIB_STORE"] + "/token").read()}
    connection = http.client.HTTPConnection("127.0.0.1", 8470)
    connection.request("PUT", "/v1/tensors/z", body.getvalue(), token)
    reply = connection.getresponse()
    print(reply.status, reply.read().decode())
"""


def test_an_upload_with_nowhere_for_its_temporary_file_is_named(site):
    reply = site.service.exec(*python(UPLOAD))
    assert reply.startswith("507") and "TMPDIR" in reply


def test_a_spill_volume_takes_uploads_and_tensors(dock):
    spill = ["-v", "/var/lib/tensorlib", "-e", "TENSORLIB_SPILL_DIR=/var/lib/tensorlib"]
    service = dock.serve(*spill, "--shm-size", "128m")
    assert "warning" not in service.log
    assert service.exec(*python(UPLOAD)).startswith("201")
    code = """
        store = tl.connect()
        for n in range(3):
            store.put(f"t{n}", np.full(50 << 20, n + 1, "uint8"))
        print(store.stats().spills > 0, store.get("t0").numpy().mean())
    """
    assert service.exec(*python(code)) == "True 1.0"


@pytest.mark.parametrize("settings", ["", "PORT=0 TLS_CERT=/mnt/tls.pem", "NO_HTTP=1"])
def test_the_health_check_follows_the_settings(dock, tmp_path, settings):
    pem = tmp_path / "tls.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", pem]
    output_of("openssl", "req", "-x509", *key, "-subj", "/CN=tensors.example", "-out", pem)
    pem.chmod(0o644)
    variables = [f"--env=TENSORLIB_{setting}" for setting in settings.split()]
    service = dock.serve("-v", f"{pem}:/mnt/tls.pem:ro,z", *variables)
    assert ("https://" in service.log) == ("TLS" in settings)
    service.check_health()
    engine("kill", "--signal", "STOP", service.name)
    expected = "does not answer" if "NO_HTTP" in settings else "timed out"
    assert expected in service.check_health(status=1)


def test_the_sidecar_s_containers_work_with_the_manifest_s_settings(dock):
    """Not Kubernetes itself: the engine is given the pod's users, limits, variables and mounts."""
    manifest = need("yaml").safe_load((ROOT / "docker/kubernetes/sidecar.yaml").read_text())
    pod = manifest["spec"]["template"]["spec"]
    sources = {"tensors": f"{dock.volume()}:", "uploads": ""}

    def options(spec):
        who = spec["securityContext"]
        return [
            f"--user={who['runAsUser']}:{who['runAsGroup']}",
            f"--memory={spec['resources']['limits']['memory'].removesuffix('i')}",
            *(f"--group-add={group}" for group in pod["securityContext"]["supplementalGroups"]),
            *(f"--env={v['name']}={v.get('value', 'secret-' + v['name'])}" for v in spec["env"]),
            *(f"--volume={sources[m['name']]}{m['mountPath']}" for m in spec["volumeMounts"]),
        ]

    (sidecar,), (app,) = pod["initContainers"], pod["containers"]
    service = dock.serve(*options(sidecar))
    assert json.loads(service.log.splitlines()[-1])["level"] == "info"
    worker = dock.start(*options(app), command=app["command"])
    worker.says("the sum is 1048576.0")
    assert service.exec("cat", f"{MOUNT}/store/token") == "secret-TENSORLIB_TOKEN"
    assert service.exec(*python(UPLOAD)).startswith("201")
    assert worker.stop() == service.stop() == 0


def test_the_manual_s_docker_run_examples(shm_path):
    manual = (ROOT / "docs/guides/deployment.md").read_text()
    serve, use = (b for b in re.findall(r"```sh\n(.*?)```", manual, re.S) if "docker run" in b)
    service = Container(unique())

    def run(script):
        for pattern, ours in {
            r"/dev/shm/tensorlib(?=:/|\n)": str(shm_path),
            r"-p \S+": "",
            r"(?<=--name )tensorlib|(?<=exec )tensorlib": service.name,
            r" tensorlib(?=\n| \\)": f" {image()}",
            r"docker run": f"{program()} run --network none",
            r"docker exec": f"{program()} exec",
        }.items():
            script = re.sub(pattern, ours, script)
        return output_of("sh", "-ec", script)

    need_root()
    try:
        run(serve)
        service.says("serving")
        assert run(use).splitlines() == ["[0 1 2 3 4]", (shm_path / "store/token").read_text()]
        engine("restart", service.name)  # while no other container has the mount
        assert "1 tensors use" in service.says("serving", times=2)
    finally:
        engine("rm", "--force", "--volumes", service.name, status=None)
