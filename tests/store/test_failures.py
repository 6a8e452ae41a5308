"""Each system call of each operation fails once, in the service and in the client."""

import errno
import gc
import itertools
import os
import sys
import threading
from pathlib import Path

import pytest
from support import ROOT, eventually, scenarios
from support.failing import Fuse
from support.scenarios import SCENARIOS

import tensorlib as tl

pytestmark = pytest.mark.filterwarnings("ignore:another process could still write")

CODES = (errno.ENOSPC, errno.EMFILE, errno.ENOMEM, errno.EINTR)
FAILING = [sys.executable, str(ROOT / "tests/support/failing.py")]


class Attempt:
    """A call may fail once, clearly and with no effect, and must then work."""

    takes_loops = False

    def __init__(self, store, fuse, errors):
        self._store, self._fuse, self._errors = store, fuse, errors
        self.in_call = False

    def __call__(self, call, may_land=False):
        before = scenarios.on_disk(self._store)
        try:
            return self._run(call)
        except self._errors as error:
            assert self._fuse.failed, error
            assert not isinstance(error, (tl.Damaged, tl.NotFound)), error
            assert "log has the details" not in str(error)
            # A seal says so if it is not known to have failed.
            if not (may_land or hasattr(error, "__notes__")):
                assert scenarios.on_disk(self._store) == before, error
        return call()

    def _run(self, call):
        self.in_call = True
        try:
            return call()
        finally:
            self.in_call = False


def descriptors(pid):
    """Those of the store's files. Sockets come and go with the pools of connections."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            targets.append(os.readlink(link))
        except FileNotFoundError:
            continue
    return [t for t in targets if any(f"/{f}/" in t for f in ("objects", "names", "stubs", "disk"))]


@pytest.fixture(scope="module")
def origin():
    with scenarios.far_rows() as handle:
        yield handle


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    disk = tmp_path_factory.mktemp("failures") / "disk"
    with scenarios.service_for(disk, command=FAILING) as service:
        yield service


@pytest.mark.timeout(600)
@pytest.mark.parametrize("side", ["service", "client"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_failed_system_call_loses_and_leaks_nothing(
    scenario, side, service, origin, tmp_path, monkeypatch
):
    store = service.connect(timeout=60)
    scenarios.take_everything(store)  # in case the test before this one failed
    if side == "service":
        fuse = Fuse(Path(service.path).with_name("fuse"))
        attempt = Attempt(store, fuse, tl.TensorlibError)
    else:
        fuse, me = Fuse(tmp_path / "fuse"), threading.current_thread()
        attempt = Attempt(store, fuse, (tl.TensorlibError, OSError))
        fuse.install(
            monkeypatch.setattr, lambda: attempt.in_call and threading.current_thread() is me
        )

    def outcome(calls=0, code=0):
        scenarios.prepare(store)
        store.close()
        fuse.set(calls, code)
        try:
            SCENARIOS[scenario](store, attempt, origin)
            failed = fuse.failed
        except Exception as error:
            error.add_note(f"call {calls}, {fuse.failed}, failed with {errno.errorcode.get(code)}")
            raise
        finally:
            fuse.set(0)
        gc.collect(0)
        return scenarios.take_everything(store), failed

    expected, failures = outcome()[0], 0
    # These take many calls, so each of them gets only one of the codes.
    is_long = scenario.startswith(("channel", "link", "snapshot"))
    is_brief = bool(os.environ.get("TESTS_BRIEF"))
    for codes in [CODES] if is_long or is_brief else [[code] for code in CODES]:
        for calls, code in enumerate(itertools.cycle(codes), 1):
            found, failed = outcome(calls, code)
            assert found == expected, f"call {calls}, {failed}, failed with {errno.errorcode[code]}"
            if not failed:
                break
            failures += 1
        gc.collect()
        scenarios.assert_nothing_leaked(service, store)
    assert failures >= 3 * (1 if is_brief else len(CODES))
    assert service.process.poll() is None
    eventually(lambda: not descriptors(service.pid))
    assert not descriptors("self")
    print(f"{scenario}, in the {side}: {failures} failures")
