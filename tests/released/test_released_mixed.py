"""Clients and services of release 1 and of this checkout work with each other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, released

pytestmark = released.needs_its_numpy

# The service names the code that it runs, so that a test cannot pass on one release alone.
SERVE = "import tensorlib_service.cli as cli; print(cli.__file__, flush=True); cli.main()"


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    current = tmp_path_factory.mktemp("current")
    (current / "tensorlib").symlink_to(ROOT / "tensorlib")
    (current / "tensorlib_service").symlink_to(ROOT / "service")
    return {"released": released.export(tmp_path_factory.mktemp("released")), "current": current}


@pytest.mark.parametrize(
    ("client", "before", "after"),
    [
        ("released", "current", "current"),
        ("current", "released", "released"),
        ("released", "released", "current"),
    ],
    ids=["a released client", "a released service", "an upgrade under a running client"],
)
def test_every_call(serve, trees, client, before, after):
    def env(release):
        return os.environ | {"PYTHONPATH": str(trees[release])}

    command = [sys.executable, "-P", "-c", SERVE]
    service = serve("--capacity", "256MiB", command=command, env=env(before))
    other = trees["current" if client == "released" else "released"]
    program = [sys.executable, "-P", ROOT / "tests/released/client.py", service.path, other]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(program, env=env(client), **pipes) as process:
        try:
            assert Path(process.stdout.readline()).is_relative_to(trees[client])
            assert process.stdout.readline() == "restart\n"
            assert f"{trees[before]}/tensorlib_service" in service.log
            assert "Traceback" not in service.log
            service.popen["env"] = env(after)
            service.restart()
            assert process.communicate("\n")[0] == "done\n"
        finally:
            process.kill()
    assert process.returncode == 0
    assert f"{trees[after]}/tensorlib_service" in service.log
    assert "Traceback" not in service.log
