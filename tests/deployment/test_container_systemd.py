"""The units in docker/systemd, under a real systemd in a container."""

import shlex

import pytest
from support import ROOT, eventually
from support.containers import Dock, build, image, program, python

pytestmark = [pytest.mark.container, pytest.mark.timeout(900)]

MACHINE = """
ARG BASE
FROM ${BASE}
USER root
RUN apt-get update -qq \
 && apt-get install -qq --no-install-recommends dbus libpam-systemd systemd >/dev/null
COPY run-tensorlib.mount tensorlib.service /etc/systemd/system/
RUN ln -s /venv /usr/local/lib/tensorlib \
 && useradd --groups tensorlib --uid 1000 member \
 && printf '[Login]\\nRemoveIPC=yes\\nUserStopDelaySec=0\\n' >> /etc/systemd/logind.conf \
 && echo TENSORLIB_CAPACITY=100MiB > /etc/default/tensorlib \
 && echo TENSORLIB_SPILL_DIR=/var/lib/tensorlib >> /etc/default/tensorlib \
 && echo TENSORLIB_RESTORE=/var/lib/tensorlib-snapshot >> /etc/default/tensorlib \
 && systemctl enable tensorlib \
 && systemctl mask console-getty getty.target systemd-sysctl systemd-binfmt systemd-modules-load
HEALTHCHECK NONE
CMD ["/lib/systemd/systemd"]
"""
CLIENT = ["env", "TENSORLIB_STORE=/run/tensorlib/store", "PATH=/venv/bin"]


def test_the_store_outlives_a_logout_a_restart_and_a_kill(tmp_path):
    if program() != "podman":
        pytest.skip("only podman runs systemd in a container that is not privileged")
    (tmp_path / "Dockerfile").write_text(MACHINE)
    options = ["-f", tmp_path / "Dockerfile", "--build-arg", f"BASE={image()}"]
    tag = build("localhost/tensorlib-test-systemd", ROOT / "docker/systemd", *options)
    with Dock() as dock:
        # The capability is for the tmpfs, and for the namespaces of the unit's sandbox.
        machine = dock.start("--systemd=always", "--cap-add=SYS_ADMIN", of=tag, confined=False)

        def show(name, unit="tensorlib"):
            return machine.exec("systemctl", "show", "--value", "-p", name, unit, status=None)

        def log_in(code):
            return machine.exec("runuser", "-l", "member", "-c", shlex.join(CLIENT + python(code)))

        def check():
            eventually(lambda: show("ActiveState") == "active", 60)
            code = "s = tl.connect(); print(s.get('a').numpy().sum(), s.stats().capacity >> 20)"
            assert machine.exec(*CLIENT, *python(code), user="member") == "6000000.0 100"

        eventually(lambda: show("ActiveState", "multi-user.target") == "active", 60)
        log_in("tl.connect().put('a', np.ones(6_000_000)); open('/dev/shm/mine', 'w')")
        eventually(lambda: "mine" not in machine.exec("ls", "/dev/shm"), 60)  # RemoveIPC has run
        check()

        machine.exec("systemctl", "restart", "tensorlib")
        check()
        machine.exec("systemctl", "kill", "--signal=KILL", "tensorlib")
        eventually(lambda: show("NRestarts") == "1", 60)
        check()

        # Leases and spilling get through the unit's sandbox.
        code = """
            store = tl.connect()
            store.put("b", np.ones(8_000_000))
            print(store.stats().spills, store.stats().leases)
        """
        assert machine.exec(*CLIENT, *python(code), user="member") == "1 True"
        check()
        status = machine.exec("cat", f"/proc/{show('MainPID')}/status")
        assert "Seccomp:\t2" in status and "CapBnd:\t0000000000000000" in status

        machine.exec("systemctl", "stop", "tensorlib")
        assert show("Result") == "success"
        assert machine.exec(*CLIENT, *python("print(tl.connect().list())")) == "['a', 'b']"

        # The store goes with its mount, as at a reboot, and the snapshot brings it back.
        machine.exec("systemctl", "stop", "run-tensorlib.mount")
        machine.exec("systemctl", "start", "tensorlib")
        check()
