"""Writers and readers on a nearly full store, while clients and the service are killed at random.

Every byte that is read is checked. It exits with 1 on any wrong byte, lost put or leaked byte, and
on any fault of the channel that soak_channels.py runs in the same store.
"""

import argparse
import ctypes
import gc
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import soak_channels
from support import COMMAND, KIB, MIB, Service, memory_of
from support.inventory import checked, without_holders
from support.kinds import KINDS, array_in, as_kind, draft_for, fill_draft, pieces_in

import tensorlib as tl
from tensorlib._core.native import native

WRITERS, READERS, NAMES = 2, 2, 12
CLIENTS = WRITERS + READERS  # those of the channel come after them
SIZES = [8, 4 * KIB, 200 * KIB, 200 * KIB, MIB, MIB, 4 * MIB]
WRONG, LOST, ERRORS, PUTS, READ, FULL = range(6)
ABSENT = 0

# Changes to the service that take one protection out, to show that the soak then fails.
WITHOUT = {
    "holders": "store.reclaim.lease = lambda fd: True",
    "bases": "store.lifecycle.Ledger.bind = lambda self, link, bases: None",
    "clean-up": "store.writes.Writes.abandon = lambda self, record: None",
    "atomic-replace": """
def link_over(self, source, folder, entry, into):
    self.remove(entry, into)
    time.sleep(0.01)
    self.link(source, folder, entry, into)
store.linux.files.Files.link_over = link_over""",
}
SABOTAGE = """
import time, tensorlib_service.store.engine
from tensorlib_service import cli, store
{}
cli.main()
"""


# These outlive the killed. The ledger has, for each name, the seed of its last acknowledged put
# and of the one under way.
counts = soak_channels.shared(np.int64, CLIENTS + 1, 6)
ledger = soak_channels.shared(np.int64, WRITERS, NAMES, 2)
RAMP = np.arange(max(SIZES) // 8, dtype=np.int64)


def content(seed):
    return RAMP[: SIZES[seed % len(SIZES)] // 8] + seed


def verify(tensor, mine, name=None):
    expected = content(tensor.metadata["seed"])
    try:
        found = array_in(tensor)
    except Exception:  # wrong bytes need not be a column or a pickle at all
        traceback.print_exc()
        found = expected[:0]
    if found.shape != expected.shape or tensor.name != name:
        mine[WRONG] += expected.nbytes
    elif not np.array_equal(found, expected):
        mine[WRONG] += np.count_nonzero(found.view(np.uint8) != expected.view(np.uint8))
    mine[READ] += expected.nbytes


def seed_under(store, name):
    try:
        return store.info(name).metadata["seed"]
    except tl.NotFound:
        return ABSENT


def settle(store, writer, mine):
    """A killed writer's last request landed or did not. Anything else is a lost put."""
    for _ in range(2):  # by now the service has read whatever the killed writer sent
        store.stats()
    landed = set()
    for i, entry in enumerate(ledger[writer]):
        found = seed_under(store, f"{writer}/{i}")
        mine[LOST] += found not in entry
        if entry[0] != entry[1]:
            landed.add(found == entry[1])
        entry[:] = found
    mine[LOST] += len(landed) > 1  # half of a rename


def link(store, writer, mine):
    """Give one of the writer's values a new version or another name."""
    i, j = random.sample(range(NAMES), 2)
    name, source, entries = f"{writer}/{i}", f"{writer}/{j}", ledger[writer]
    if (seed := int(entries[j, 0])) == ABSENT:
        return
    choice, metadata = random.random(), {"seed": seed, "label": random.random()}
    try:
        if choice < 0.3:
            store.update(source, metadata=metadata)
        elif choice < 0.7 and j % 2:  # even names are never deleted
            entries[i, 1], entries[j, 1] = seed, ABSENT
            store.rename(source, name, replace=True)
        else:
            entries[i, 1], value = seed, store.get(source)
            if isinstance(value, tl.Bundle):  # one member is copied, into a base of its own
                value = {"row": value["row"], "size": value["size"].numpy()}
            store.link(name, value, metadata=metadata)
        mine[PUTS] += 1
    except tl.StoreFull:
        mine[FULL] += 1
        entries[:, 1] = entries[:, 0]
    entries[:, 0] = entries[:, 1]


def write(store, writer, mine):
    i, seed = random.randrange(NAMES), random.randrange(1, 1 << 60)
    name, entry, value, options = (
        f"{writer}/{i}",
        ledger[writer, i],
        content(seed),
        {"metadata": {"seed": seed}},
    )
    mine[LOST] += seed_under(store, name) != entry[0]
    choice = random.random()
    if not 0.15 <= choice < 0.45:  # a draft is filled from the array
        value = as_kind(value, random.choice(KINDS))
    try:
        if choice < 0.05:
            with suppress(tl.QueueFull, tl.ServiceUnavailable):
                store.queue("q").put(value, timeout=0, **options)
        elif choice < 0.1:
            verify(store.share(value, **options), mine)
        elif choice < 0.15:
            store.put(f"cache/{i}", value, evictable=True, ttl=1, **options)
        elif choice < 0.3 and i % 2 and entry[0] != ABSENT:  # even names are never deleted
            entry[1] = ABSENT
            store.delete(name)
        elif choice < 0.45:
            entry[1] = seed
            late = options.pop("metadata") if random.random() < 0.5 else None
            draft = draft_for(store, name, value, random.random() < 0.5, **options)
            mine[WRONG] += fill_draft(draft.tensor, value)
            draft.seal(late)
        else:
            entry[1] = seed
            store.put(name, value, **options)
        mine[PUTS] += 1
    except tl.StoreFull:
        mine[FULL] += 1
        entry[1] = entry[0]
    entry[0] = entry[1]


def read(store, mine, held, handles):
    writer, i = random.randrange(WRITERS), random.randrange(NAMES)
    name, choice = f"{writer}/{i}", random.random()
    must_exist = i % 2 == 0 and ledger[writer, i, 0] != ABSENT
    if choice < 0.05:
        with suppress(tl.QueueEmpty, tl.ServiceUnavailable):
            verify(store.queue("q").get(timeout=0), mine)
    elif choice < 0.053:  # which `leaked_bytes` restores, however many were killed half-way
        with suppress(tl.Busy), warnings.catch_warnings(action="ignore"):
            store.snapshot(Path(store.path).with_name("snapshot"), "0/")
    elif choice < 0.15 and handles:
        handle, seed = random.choice(handles)
        with suppress(tl.NotFound):
            tensor = store.attach(handle)
            mine[WRONG] += tensor.nbytes * (tensor.metadata["seed"] != seed)
            verify(tensor, mine, handle.name)
    elif choice < 0.16 and held:
        if not os.fork():  # the child keeps what the parent lets go
            time.sleep(0.1)
            verify(held[0][0], counts[-1], held[0][1])
            os._exit(0)
        held.clear()
    elif choice < 0.5 and held:
        tensor, name = random.choice(held)
        verify(tensor, mine, name)
    else:
        copy = random.random() < 0.3
        try:
            tensor = store.get(name, copy=copy)
        except tl.NotFound:
            mine[LOST] += must_exist
            return
        except tl.Damaged:  # a link without its base
            mine[LOST] += 1
            return
        verify(tensor, mine, name)
        if not copy:
            handles.append((tensor.handle, tensor.metadata["seed"]))
        if choice < 0.55:  # nobody else may see this
            piece = pieces_in(tensor)[0]
            ctypes.memset(piece.ctypes.data, 0xEE, min(piece.nbytes, 64 * KIB))
        elif choice < 0.6:
            held.append((tensor, name))


def start_client(path, slot):
    if pid := os.fork():
        return pid
    mine, supervisor = counts[min(slot, CLIENTS)], os.getppid()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        store, held, handles = tl.connect(path, timeout=60), deque(maxlen=2), deque(maxlen=50)
        if slot >= CLIENTS:
            soak_channels.play(store, slot - CLIENTS, lambda: os.getppid() == supervisor)
        if slot < WRITERS:
            settle(store, slot, mine)
        while os.getppid() == supervisor:
            if slot < WRITERS:
                (link if random.random() < 0.2 else write)(store, slot, mine)
            else:
                with suppress(tl.StoreFull):  # no room to bring a spilled tensor back
                    read(store, mine, held, handles)
    except Exception:
        mine[ERRORS] += 1
        traceback.print_exc()
    finally:
        os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


class Clients:
    """Each takes the Python path or this process's own, by chance.

    A path is chosen on import, so those of the first kind are forked from a second process.
    """

    def __init__(self, path):
        self._path, self._pure, files = path, set(), soak_channels.FILES
        self._other = subprocess.Popen(
            [sys.executable, *sys.argv, "--fork-for", path],
            env=os.environ | {"TENSORLIB_PURE": "1", "SOAK_FILES": " ".join(map(str, files))},
            pass_fds=files,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.started = [0, 0]

    def _ask(self, *request):
        print(*request, file=self._other.stdin, flush=True)
        return int(self._other.stdout.readline())

    def start(self, slot):
        is_pure = not native or random.random() < 0.5
        self.started[is_pure] += 1
        if not is_pure:
            return start_client(self._path, slot)
        self._pure.add(pid := self._ask("start", slot))
        return pid

    def kill(self, pid):
        self._ask("kill", pid) if pid in self._pure else kill(pid)
        self._pure.discard(pid)

    def close(self):
        self._other.kill()
        self._other.wait()


def fork_for(path):
    for request, number in map(str.split, sys.stdin):
        result = start_client(path, int(number)) if request == "start" else kill(int(number))
        print(result or 0, flush=True)


def torment(service, seconds, least_kills, with_channel):
    """The service is spared for the last two fifths, to show whether it grows."""
    slots = range(CLIENTS + len(soak_channels.ROLES) * with_channel)
    makers = Clients(service.path)
    clients = list(map(makers.start, slots))
    began, kills, restarts, samples = time.monotonic(), 0, 0, []
    store = service.connect()
    try:
        while (progress := min((time.monotonic() - began) / seconds, kills / least_kills)) < 1:
            stopped = [pid for pid in clients[CLIENTS:] if random.random() < 0.03]
            for pid in stopped:
                os.kill(pid, signal.SIGSTOP)
            time.sleep(random.uniform(0.01, 0.15))
            for pid in stopped:
                os.kill(pid, signal.SIGCONT)
            kills += 1
            checked(store._link.run(without_holders))
            if progress < 0.6 and random.random() < 0.1:
                service.restart()
                restarts += 1
                continue
            slot = random.randrange(len(clients))
            makers.kill(clients[slot])
            clients[slot] = makers.start(slot)
            if progress > 0.6:
                descriptors = len(os.listdir(f"/proc/{service.pid}/fd"))
                samples.append((memory_of(service.pid, "RssAnon"), descriptors))
        if with_channel:
            soak_channels.check_flow()
    finally:
        for pid in clients:
            makers.kill(pid)
        makers.close()
    print("{} clients on the C path, and {} on the Python path".format(*makers.started))
    quarter = max(1, len(samples) // 4)
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter] or samples, samples[-quarter:])
    )
    return kills, restarts, early, late


def verify_and_delete(store):
    for name in store.list():
        with suppress(tl.NotFound):  # expired or evicted meanwhile
            try:
                verify(store.get(name), counts[-1], name)
            except tl.Damaged:
                counts[-1, LOST] += 1
            store.delete(name)


def leaked_bytes(service, disk):
    store = service.connect()
    for writer in range(WRITERS):
        settle(store, writer, counts[-1])
    store.queue("q").delete()
    verify_and_delete(store)
    try:
        print(store.restore(Path(store.path).with_name("snapshot")).names, "names restored")
    except (tl.NotFound, tl.StoreFull) as error:  # in a short run; or with many large bases
        print(error)
    except tl.Damaged:
        counts[-1, LOST] += 1
        traceback.print_exc()
    verify_and_delete(store)
    deadline = time.monotonic() + 10
    while True:
        on_disk = sum(path.stat().st_size for path in Path(disk).rglob("*") if path.is_file())
        leaked = max(service.object_bytes(), store.stats().used) + on_disk
        leaked += len(service.channel_files())  # some have no bytes
        if not leaked or time.monotonic() > deadline:
            return leaked
        time.sleep(0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kills", type=int, default=200, help="go on until there were this many")
    parser.add_argument(
        "--without", choices=[*WITHOUT, *soak_channels.WITHOUT], help="take a protection out"
    )
    parser.add_argument("--fork-for", help=argparse.SUPPRESS)
    args = parser.parse_args()
    list(as_kind(RAMP[:5], "column"))  # imports pyarrow once, for all the clients
    gc.freeze()  # or each of them would spend its short life copying that
    command, with_channel = COMMAND, args.without not in WITHOUT
    if not with_channel:
        command = [sys.executable, "-c", SABOTAGE.format(WITHOUT[args.without])]
    elif args.without:
        setattr(*soak_channels.WITHOUT[args.without])
    if args.fork_for:
        return fork_for(args.fork_for)
    with tempfile.TemporaryDirectory() as disk:
        options = (
            "--capacity",
            "28MiB" if with_channel else "24MiB",
            "--spill-dir",
            disk,
            "--grace",
            1,
        )
        with Service(*options, command=command) as service:
            service.connect().queue("q", maxsize=2)
            if with_channel:
                soak_channels.prepare(service.connect())
            kills, restarts, early, late = torment(service, args.seconds, args.kills, with_channel)
            if with_channel:
                soak_channels.drain(service.connect())
            stats = service.connect().stats()
            try:
                leaked = leaked_bytes(service, disk)
            except tl.StoreFull:  # with every client gone, only a leak can fill the store
                leaked = stats.used - stats.stored
            counts[-1, ERRORS] += service.log.count("Traceback")
    wrong, lost, errors, puts, read_bytes, full = counts.sum(axis=0)
    flat = late[0] - early[0] < 4 * MIB and late[1] - early[1] < 8
    print(f"{kills} kills, {restarts} of them of the service")
    print(f"{puts} writes, {full} refused as full, {read_bytes / 2**30:.1f} GiB verified")
    print(f"last run: {stats.reuses} reuses, {stats.spills} spills, {stats.evictions} evictions")
    print(f"service memory {early[0] / MIB:.1f} to {late[0] / MIB:.1f} MiB", end=", ")
    print(f"descriptors {early[1]:g} to {late[1]:g}")
    print(f"{wrong} wrong bytes, {lost} lost puts, {leaked} leaked bytes, {errors} errors")
    if with_channel and not soak_channels.report():
        return 1
    return int(bool(wrong or lost or leaked or errors or not flat or not puts or not read_bytes))


if __name__ == "__main__":
    sys.exit(main())
