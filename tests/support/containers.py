"""Real containers, through docker or podman.

TESTS_ENGINE chooses the program, and TESTS_BASE_IMAGE replaces the Dockerfile's base.
"""

import functools
import json
import os
import re
import shutil
import subprocess
import textwrap
import uuid

from support import ROOT, eventually, unavailable

MOUNT = "/dev/shm/tensorlib"
CONFINED = ["--read-only", "--cap-drop", "ALL", "--security-opt", "no-new-privileges"]
PRELUDE = "import os, sys, time, numpy as np, tensorlib as tl\n"


def unique():
    return f"tensorlib-test-{uuid.uuid4().hex[:12]}"


@functools.cache
def program():
    chosen = os.environ.get("TESTS_ENGINE")
    for name in [chosen] if chosen else ["docker", "podman"]:
        if (
            shutil.which(name)
            and not subprocess.run([name, "info"], capture_output=True).returncode
        ):
            return name
    unavailable("neither docker nor podman works")


def output_of(*command, status=0, timeout=90, **options):
    """Both output streams of a command. It must exit with ``status``, unless that is None."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run([*map(str, command)], timeout=timeout, **pipes, **options)
    assert status in (None, result.returncode), f"{command}: {result.returncode}\n{result.stdout}"
    # Not the engine's own log lines, such as podman's wish for systemd.
    return re.sub(r'(?m)^time=".*\n', "", result.stdout).strip()


def engine(*args, **options):
    return output_of(program(), *args, **options)


def build(tag, context, *args, **options):
    # Podman's own format has no HEALTHCHECK.
    form = ["--format", "docker"] if program() == "podman" else []
    engine(
        "build", *form, "--network", "host", "--tag", tag, *args, context, timeout=800, **options
    )
    return tag


@functools.cache
def image():
    """The image of this checkout. It is kept, so that the next run reuses its layers."""
    base = os.environ.get("TESTS_BASE_IMAGE")
    return build("localhost/tensorlib-test", ROOT, *(["--build-arg", f"BASE={base}"] * bool(base)))


def python(code):
    return ["python", "-c", PRELUDE + textwrap.dedent(code)]


class Container:
    def __init__(self, name):
        self.name = name

    @property
    def details(self):
        return json.loads(engine("container", "inspect", self.name))[0]

    @property
    def log(self):
        return engine("logs", self.name)

    def says(self, text, times=1):
        """The log, once it has the text."""

        def said():
            running, log = self.details["State"]["Running"], self.log
            assert running or log.count(text) >= times, log
            return log.count(text) >= times and log

        return eventually(said, 90)

    def exec(self, *command, user=None, **options):
        return engine("exec", *(["--user", user] if user else []), self.name, *command, **options)

    def check_health(self, status=0):
        """Run the image's HEALTHCHECK now."""
        kind, *command = self.details["Config"]["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.exec(*command, status=status)

    def stop(self):
        engine("stop", self.name)
        return self.details["State"]["ExitCode"]


class Dock:
    """Makes containers and volumes, with no network, and removes them afterwards."""

    def __init__(self):
        self._containers, self._volumes = [], []

    def volume(self):
        self._volumes.append(name := unique())
        options = ("type=tmpfs", "device=tmpfs", "o=mode=1777")
        engine("volume", "create", *(f"--opt={option}" for option in options), name)
        return name

    def _run(self, options, command, of=None, confined=True, status=0):
        self._containers.append(name := unique())
        if confined:
            # Podman alone adds writable /tmp and /run to a read-only root.
            options = [*CONFINED, *["--read-only-tmpfs=false"] * (program() == "podman"), *options]
        fixed = ["--name", name, "--network", "none", "--pull", "never"]
        return name, engine("run", *fixed, *options, of or image(), *command, status=status)

    def run(self, *options, command, status=0):
        return self._run(options, command, status=status)[1]

    def start(self, *options, command=(), **more):
        return Container(self._run(["--detach", *options], command, **more)[0])

    def serve(self, *options):
        service = self.start(*options)
        service.says("serving")
        return service

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._containers:
            engine("kill", *self._containers, status=None)
            engine("rm", "--force", "--volumes", *self._containers, status=None)
        if self._volumes:
            engine("volume", "rm", *self._volumes)
