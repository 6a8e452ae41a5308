"""The soak's checks find a fault when one of the C path's protections is taken out."""

import os
import signal
import time
from contextlib import suppress

import pytest
from support import ROOT, run_python
from support.native import build

import tensorlib as tl

# Each protection is out while the variable of its name is set.
CHANGES = [
    (
        "_c/channels.c",
        "if (lock_file(fd, F_RDLCK) &&",
        'if ((getenv("FILE_LOCK") || lock_file(fd, F_RDLCK)) &&',
    ),
    (
        "include/tensorlib.h",
        "return tli_load(found->slot + TLI_SLOT_NUMBER) == found->number + 1;",
        'return getenv("SECOND_LOOK") || tli_load(found->slot) == found->number + 1;',
    ),
    (
        "_c/channels.c",
        "tli_ring_try_lock(&self->ring, TLI_SENDERS_LOCK) >= 0",
        '(!getenv("SENDERS_LOCK") && tli_ring_try_lock(&self->ring, TLI_SENDERS_LOCK) >= 0)',
    ),
    # A pause in the middle of each copy lets the other process in, even on one core.
    (
        "_c/channels.c",
        "    if (slot.data) memcpy(",
        "    usleep(200);\n    if (slot.data) memcpy(",
    ),
    (
        "_c/channels.c",
        "    if (encoded) copy_data(",
        "    usleep(50);\n    if (encoded) copy_data(",
    ),
]


@pytest.fixture(scope="module")
def altered(tmp_path_factory):
    return build(tmp_path_factory.mktemp("altered"), changes=CHANGES)


def race(path, protection, seconds):
    """Print the faults that two senders and a subscriber find in so many seconds."""
    from soak_channels import SIZES, Books, Checker

    books, channel = Books(1 << 22), tl.connect(path).channel("race", depth=2)
    role = "lossy" if protection == "SECOND_LOOK" else "lossless"
    sizes = SIZES[2:3] if protection == "FILE_LOCK" else SIZES[1:2]
    subscription, checker = channel.subscribe(lossy=role == "lossy"), Checker(books, role)
    senders = []
    for sender in (0, 1):
        if not (pid := os.fork()):
            try:
                for _ in range(1 << 19):
                    books.send(sender, channel.send, sizes)
            finally:
                os._exit(0)
        senders.append(pid)
    try:
        checker.see(subscription.receive(60))
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end and not any(books.faults):
            with suppress(tl.QueueEmpty):
                checker.see(subscription.receive(1))
            checker.look_again()
    except tl.Damaged:
        checker.counts[0] += 1
    finally:
        for pid in senders:
            os.kill(pid, signal.SIGKILL)
        channel.delete()
    print(sum(books.faults))


@pytest.mark.parametrize("protection", ["FILE_LOCK", "SECOND_LOOK", "SENDERS_LOCK"])
def test_the_checks_of_the_soak_fail_without(protection, altered, store):
    folders = altered, ROOT / "tests", ROOT / "tests/native"
    env = os.environ | {"PYTHONPATH": ":".join(map(str, folders)), "TENSORLIB_PURE": "0"}
    code = "from test_protections import race; race(*sys.argv[1:])"

    def faults(seconds, **more):
        return int(run_python(code, store.path, protection, seconds, env=env | more, cwd=altered))

    assert faults(0.5) == 0
    assert faults(60, **{protection: "1"}) > 0
