"""docker/compose.yaml, run by Docker Compose."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from support import ROOT, eventually, need_root, unavailable
from support.containers import Container, engine, image, output_of, program, python, unique

pytestmark = [pytest.mark.container, pytest.mark.timeout(900)]


@contextmanager
def podman_as_docker(folder, project):
    """Podman's Docker API, and the prefix for commands that need to reach its published ports.

    It has a network namespace of its own, so its bridge and firewall rules go when it does.
    """
    need_root()
    if not shutil.which("docker-compose"):
        unavailable("docker-compose is not installed")
    path, done = folder / "api.sock", threading.Event()
    serve = 'ip link set lo up && exec podman system service --time 0 "unix://$0"'

    def check_health():  # podman leaves this to systemd's timers
        mine = [f"--filter=name={project}-tensorlib", "--filter=health=starting"]
        while not done.wait(1):
            for container in engine("ps", "--quiet", *mine).split():
                engine("healthcheck", "run", container, status=None)

    with subprocess.Popen(["unshare", "--net", "sh", "-c", serve, path]) as api:
        checker = threading.Thread(target=check_health)
        checker.start()
        try:
            eventually(path.exists)
            yield ["docker-compose", "--host", f"unix://{path}"], ["nsenter", f"-t{api.pid}", "-n"]
        finally:
            done.set()
            checker.join()
            api.terminate()


@contextmanager
def docker_itself(folder, project):
    yield ["docker", "compose"], []


def test_one_command_shares_a_tensor_which_outlives_the_service_s_container(tmp_path):
    project = unique()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = os.environ | {"TENSORLIB_IMAGE": image(), "TENSORLIB_PORT": str(port)}
    setting = docker_itself if program() == "docker" else podman_as_docker
    with setting(tmp_path, project) as (command, on_the_host):

        def compose(*args):
            file = ROOT / "docker/compose.yaml"
            return output_of(*command, "-p", project, "-f", file, *args, env=variables)

        def container(name):
            return Container(f"{project}-{name}")

        try:
            compose("up", "--detach", "--no-build")
            container("producer-1").says("wrote 1024 MiB as user 20001")
            for name in ("worker-1", "worker-2"):
                log = container(name).says("read 1024 MiB as user 20002, with a mean of 131071.5")
                assert int(log.partition("using ")[2].split()[0]) < 100
            for name in ("producer-1", "worker-1", "worker-2"):
                assert engine("wait", container(name).name) == "0"
            service = container("tensorlib-1")
            assert "warning" not in service.log
            token, first = service.exec("tensorlib", "token"), service.details["Id"]

            compose("restart", "tensorlib")
            service.says("serving", times=2)
            compose("up", "--detach", "--no-build", "--force-recreate", "--no-deps", "tensorlib")
            assert service.details["Id"] != first
            assert "1 tensors use 1" in service.says("serving")
            total = service.exec(*python("print(tl.connect().get('embeddings').numpy()[-1].sum())"))
            assert float(total) == pytest.approx(262_143 * 1024)

            upload = f"""if True:
                import httpx, io, numpy
                numpy.savez(body := io.BytesIO(), a=numpy.arange(5))
                url, token = "http://127.0.0.1:{port}/v1/tensors/z", "Bearer {token}"
                with httpx.Client(headers={{"Authorization": token}}, trust_env=False) as http:
                    print(http.put(url, content=body.getvalue(), timeout=60).status_code)
            """
            assert output_of(*on_the_host, sys.executable, "-c", upload) == "201"
        finally:
            compose("down", "--volumes")
