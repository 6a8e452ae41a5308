"""A broadcast: its order of transfers, and eight nodes in namespaces under a real Dask."""

import json
import os
import random
import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support import MIB, ROOT, eventually, need
from support.peers import need_nodes

from tensorlib._client.relays import Node, Rounds, SourceFailed


def carry_out(rounds, choose, fails=lambda node, source: None):
    """The transfers of each step. `choose` says which of those that run end in a step."""
    running, steps = {}, []
    while running := running | (begun := dict(rounds.start())):
        steps.append(begun)
        assert len({*running.values()}) == len(running) and len(steps) < 5000
        for node in choose([*running]):
            error = fails(node, running.pop(node))
            rounds.fail(node, error) if error else rounds.finish(node)
    return steps


@pytest.mark.parametrize(("count", "most"), [(1, 0), (2, 1), (8, 3), (9, 4), (500, 9)])
def test_the_copies_double_and_a_quick_origin_serves_no_more(count, most):
    nodes = [Node(str(i)) for i in range(count)]
    assert len(carry_out(Rounds("0", nodes, {nodes[0]}), list)) == most
    steps = carry_out(rounds := Rounds("0", nodes, {nodes[0]}), lambda running: running[-1:])
    assert Counter(source for step in steps for source in step.values())["0"] <= most
    assert rounds.holders == {*nodes}


def test_only_the_nodes_at_fault_go_without():
    for seed in range(300):
        chance = random.Random(seed)
        nodes = [Node(str(i) if chance.random() < 0.8 else None, str(i)) for i in range(1, 20)]
        dead, cut_off, mute = ({*chance.sample(nodes, chance.randrange(4))} for _ in range(3))

        def fails(node, source, dead=dead, cut_off=cut_off, mute=mute):
            if node in dead:
                return OSError()
            is_lost = node in cut_off or source in {each.url for each in mute}
            return SourceFailed(OSError()) if is_lost else None

        rounds = Rounds("0", nodes, set())
        carry_out(rounds, lambda running, chance=chance: [chance.choice(running)], fails)
        assert {*rounds.failed} == dead | cut_off == {*nodes} - rounds.holders, seed


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    need("distributed")
    module = need_nodes()
    env = {key: os.environ[key] for key in os.environ if not key.startswith("TENSORLIB_")} | {
        "TENSORLIB_TOKEN": "s" * 20,
        "DASK_TEMPORARY_DIRECTORY": str(tmp_path_factory.mktemp("dask")),
        # Idle, these would take much of a processor.
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
        "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "60s",
        "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
    }
    with ExitStack() as after, module.many_nodes(8) as made:
        command = [sys.executable, "-m", "support.forked_cluster", module.NETWORK]
        command += [f"{node.host}={node.pid}" for node in made]
        after.enter_context(subprocess.Popen(command, env=env, cwd=ROOT / "tests"))
        yield made


CLIENT = """
import json, socket, sys, time, numpy as np, tensorlib as tl
from distributed import Client
from tensorlib.dask import broadcast

client = Client("tcp://10.244.0.1:8786", timeout=120)
client.wait_for_workers(8, timeout=120)

def await_service(dask_worker):
    for _ in range(1200):
        with socket.socket() as probe:
            if not probe.connect_ex((dask_worker.ip, 8470)):
                return tl.connect().path
        time.sleep(0.1)

assert all(client.run(await_service).values())
store = tl.connect()

def everywhere(task, *values):
    workers = sorted(client.nthreads())
    return client.gather([client.submit(task, *values, workers=[w], pure=False) for w in workers])

def used():
    return tl.connect().stats().used

def read(task, value):
    '''What a task makes of a value and of its handle on each node, if that fetches nothing.'''
    def run(value, handle):
        before = used()
        found = [task(value), task(tl.attach(handle)), tl.attach(handle).handle.origin]
        assert used() == before
        return found
    return everywhere(run, value, value.handle)
"""


@pytest.fixture(scope="module")
def ask(nodes):
    """Evaluates an expression in one client on the first node, after some statements."""
    loop = "for line in sys.stdin:\n    *code, last = json.loads(line)\n    exec(*code)\n"
    loop += "    print(json.dumps(eval(last), default=repr), flush=True)"
    command = nodes[0].command("env", "-u", "TENSORLIB_STORE", sys.executable, "-c", CLIENT + loop)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as p:

        def ask(code, last="None"):
            print(json.dumps([textwrap.dedent(code), last]), file=p.stdin, flush=True)
            return json.loads(p.stdout.readline())

        yield ask


def test_the_origin_sends_three_copies_to_seven_nodes(nodes, ask):
    size = 32 * MIB
    ask(f"tensor = store.share(np.arange({size // 8}))")
    before = [node.sent() for node in nodes]
    assert ask("", "broadcast(client, tensor)") == {}
    sent = [(node.sent() - then) / size for node, then in zip(nodes, before, strict=True)]
    print("copies sent by each node:", [round(each, 3) for each in sent])
    assert 1 < sent[0] <= 3.2 and 7 < sum(sent) < 7.5
    total, origin = sum(range(size // 8)), "http://10.244.0.1:8470"
    found = ask("", "read(lambda t: int(t.numpy().sum()), tensor)")
    assert found == [[total, total, origin]] * 8
    before = sum(node.sent() for node in nodes)
    assert ask("", "broadcast(client, str(tensor.handle))") == {}
    assert sum(node.sent() for node in nodes) - before < MIB


@pytest.mark.parametrize(
    ("value", "task"),
    [
        ("store.get('grid')[100:300, ::2]", "v.numpy().sum()"),
        ("store.get('model')", "v['b']['w'].numpy().sum()"),
        ("store.get('base')['a']", "v.numpy().sum()"),
        ("store.get('table')", "v.rows[70_000]['n'] + len(v['text'][5])"),
        ("store.get('other')['text'][10_000:60_000]", "int(v[49_999]) + int(v.tolist()[3])"),
        ("store.get('pickled')", "v.unpickle()['x'].sum()"),
        ("store.get('linked')", "v['new'].numpy().sum() + v['a'].numpy().sum()"),
        ("store.get('strided')", "v.numpy().sum()"),
    ],
)
def test_every_kind_is_passed_on(nodes, ask, value, task):
    code = """
        if "grid" not in store:
            grid = np.arange(1 << 20).reshape(1024, -1)
            store.put("grid", grid)
            for name in ("model", "base"):
                store.put(name, {"a": grid[:128] + 1, "b": {"w": grid[:256] + 2}})
            text = tl.column(f"{i:020}" for i in range(100_000))
            for name in ("table", "other"):
                store.put(name, {"text": text, "n": np.arange(100_000)})
            store.put("pickled", tl.pickled({"x": grid[:128]}))
            store.link("linked", {"a": store.get("base")["a"], "new": grid[:64]})
            store.link("strided", store.get("grid")[::4, ::2])
    """
    expected = ask(code, f"int((task := lambda v: int({task}))(value := {value}))")
    before = [node.sent() for node in nodes]
    assert ask("", "broadcast(client, value)") == {}
    sent = [node.sent() - then for node, then in zip(nodes, before, strict=True)]
    assert sent[0] < sum(sent) * 0.6
    assert [each[:2] for each in ask("", "read(task, value)")] == [[expected] * 2] * 8


def test_what_cannot_be_sent_is_explained(ask):
    code = """
        def refusal(value, **options):
            try:
                return [*map(repr, broadcast(client, value, **options).values())]
            except tl.TensorlibError as error:
                return repr(error)
        gone = store.put("gone", np.ones(1 << 15))
        store.delete("gone")
        fresh, mutable = store.share(np.ones(1 << 15)), store.share([1], mutable=True)
        second = sorted(client.nthreads())[1]
    """
    assert "put or share it" in ask(code, "refusal(np.ones(3))")
    assert "is mutable" in ask("", "refusal(mutable)")
    assert "NotFound" in ask("", "refusal(gone)")
    late = ask("", "refusal(fresh, timeout=0)")  # the origin too, unless it has answered already
    assert len(late) >= 7 and all("Busy" in each for each in late)
    (absent,) = ask("", "refusal(fresh, workers=[second, 'tcp://10.244.0.99:1'])")
    assert "not in the cluster" in absent
    code = """
        def through(source):
            try:
                tl._client.relays.receive(handle, source)
            except tl._client.relays.SourceFailed as error:
                return repr(error)
        handle = str((unsent := store.share(np.ones(1 << 15))).handle)
        ask = lambda source: client.run(through, source, workers=[second])[second]
    """
    assert "may not contact" in ask(code, "ask('http://127.0.0.1:8470')")
    assert "not a service's address" in ask("", "ask('http://10.244.0.3:8470/v1')").replace(
        "\\", ""
    )
    assert "NotFound" in ask("", "ask('http://10.244.0.3:8470')")


def test_nodes_that_die_or_fall_silent_half_way_fail_no_others(nodes, ask):
    """It is the last, as it ends nodes. The node with the lowest address is served first."""

    def kill_while_sending(sender, victim, end=None):
        ask("tensor = store.share(np.arange(2 << 20))")
        slow = ("dev", "cable", "root", "tbf", "rate", "8mbit", "burst", "64k", "limit", "128k")
        sender.run("tc", "qdisc", "add", *slow)
        before = sender.sent()
        with ThreadPoolExecutor(1) as pool:
            failed = pool.submit(ask, "", "broadcast(client, tensor)")
            eventually(lambda: sender.sent() - before > MIB, 60)
            (end or victim.close)()
            if sender is not victim:
                sender.run("tc", "qdisc", "del", "dev", "cable", "root")
            failed = failed.result()
        if end:  # it would keep `read` waiting
            victim.close()
            eventually(lambda: victim.host not in ask("", "str(client.nthreads())"), 60)
        return failed, ask("", "read(lambda t: int(t.numpy().sum()), tensor)")

    total = sum(range(2 << 20))
    failed, found = kill_while_sending(nodes[1], nodes[1])  # as it passes its copy on
    assert not failed and [each[0] for each in found] == [total] * 7
    failed, found = kill_while_sending(nodes[0], nodes[2])  # as it gets its copy
    assert [nodes[2].host in worker for worker in failed] == [True]
    assert [each[0] for each in found] == [total] * 6

    code = """
        def worker_and_service():
            import os, psutil
            listening = (c for c in psutil.net_connections() if c.status == "LISTEN")
            return os.getpid(), next(c.pid for c in listening if c.laddr.port == 8470)
        worker = sorted(client.nthreads())[1]
    """
    pids = ask(code, "client.run(worker_and_service, workers=[worker])[worker]")

    def stop():
        nodes[3].run("sh", "-c", "kill -STOP {} {}".format(*pids))

    # The first pass finds it silent as it gets its copy, and the second when all are surveyed.
    ask("sys.modules['tensorlib.dask']._PATIENCE = (1, 5)")
    failed, found = kill_while_sending(nodes[0], nodes[3], stop)
    assert [(nodes[3].host in w, "not answer" in e) for w, e in failed.items()] == [(True, True)]
    assert [each[0] for each in found] == [total] * 5
