"""The commands, as real processes against real services."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import typer
from support import COMMAND, MIB, ROOT, eventually, python

import tensorlib as tl
from tensorlib_service.cli import app
from tensorlib_service.settings import Settings

GRID = np.arange(12.0).reshape(3, 4)
ESCAPES = "\x1b[2J\x1b]0;title\x07[bold]\nline\u202e"


def environment(where):
    return os.environ | {"TENSORLIB_STORE": str(where.path), "TERM": "xterm", "NO_COLOR": ""}


def run(where, *args, **options):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True} | options
    return subprocess.run([*COMMAND, *map(str, args)], env=environment(where), **options)


def ok(where, *args):
    result = run(where, *args)
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_json(where, *args):
    return json.loads(ok(where, *args, "--json"))


def refused(where, *args, status=1):
    result = run(where, *args)
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch(r"error: [^\n]+\n", result.stderr), result.stderr
    return result.stderr


def on_terminal(where, command, typed=""):
    """The exit status, and all that the terminal was sent."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*map(str, command)], env=environment(where), **streams) as process:
        os.close(theirs)
        os.write(ours, typed.encode())
        sent = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while chunk := os.read(ours, 65536):
                sent += chunk
    os.close(ours)
    return process.returncode, sent.decode()


def columns(text):
    return [re.split(r" {2,}", line) for line in text.splitlines()]


def test_help_loads_nothing_heavy(store):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "rich", "tensorlib", "fastapi", "asyncio"}
    assert ok(store) == result.stdout
    assert ok(store, "--version") == f"tensorlib {tl.__version__}\n"


def test_the_manual_names_every_command_and_option():
    manual = (ROOT / "docs/reference/cli.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        row = re.search(rf"^\| `{name}\b.*", manual, re.MULTILINE).group()
        flags = {flag for one in command.params for flag in one.opts if flag.startswith("--")}
        assert ("--json" in flags) == (name not in ("serve", "token"))
        if name != "serve":
            assert set(re.findall(r"--[a-z-]+", row)) == flags - {"--store", "--json"}


def test_the_manuals_examples_run(store, tmp_path):
    manual = (ROOT / "docs/reference/cli.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    env = environment(store) | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", "-ec", "".join(blocks)], cwd=tmp_path, env=env)
    assert b"[[ 4.  6.]\n [ 8. 10.]]" in printed
    assert b'"metadata": {"unit": "kPa"}' in printed
    assert re.search(r"```text\n(.*?)```", manual, re.DOTALL)[1].encode() in printed
    assert np.array_equal(np.load(tmp_path / "corner.npy"), GRID[1:, ::2])
    assert store.list() == []


def test_ls(store):
    assert re.search("is empty|has no names", run(store, "ls").stderr)
    name = "a/" + "long" * 40
    grid, model = store.put(name, GRID), store.put("b/模型", {"w": GRID, "b": GRID[0].copy()})
    held = store.get(name)
    header, first, second = columns(ok(store, "ls"))
    assert header == ["NAME", "SHAPE", "DTYPE", "SIZE", "VERSION", "AGE", "HELD"]
    assert re.fullmatch(r"\d+[sm]", first.pop(5))
    assert first == [name, "[3, 4]", "float64", "96 B", str(grid.version), "yes"]
    assert second[:5] == ["b/模型", "2 tensors", "bundle", "128 B", str(model.version)]
    assert second[6] == "no"
    (listed,) = as_json(store, "ls", "a/")
    assert (listed["kind"], listed["shape"], listed["held"]) == ("tensor", [3, 4], True)
    assert tl.attach(listed["handle"]).version == held.version


def test_info_names_those_who_map_or_open_the_tensor(store):
    store.put("x", np.asfortranarray(GRID), metadata={"unit": "kPa"}, ttl=7200, evictable=True)
    store.put("other", GRID)
    wait = "; print(flush=True); input()"
    with (
        python("t = tl.connect(sys.argv[1]).get('x')" + wait, store.path) as mapper,
        python("f = open(sys.argv[1] + '/names/x')" + wait, store.path) as opener,
        python("t = tl.connect(sys.argv[1]).get('other')" + wait, store.path) as bystander,
    ):
        for process in (mapper, opener, bystander):
            process.stdout.readline()
        found, text = as_json(store, "info", "x"), ok(store, "info", "x")
        for process in (mapper, opener, bystander):
            process.communicate("\n")
    commands = {holder["pid"]: holder["command"] for holder in found["holders"]}
    assert commands.keys() == {mapper.pid, opener.pid}
    assert "/names/x" in commands[opener.pid]
    assert (found["order"], found["strides"], found["held"]) == ("column-major", [1, 3], True)
    assert re.search(rf"^{mapper.pid} +{sys.executable} -c import os.*\\nt = tl", text, re.M)
    assert re.search(r'expires .*\(in 1h\)\nflags +evictable\nmetadata +{"unit": "kPa"}', text)
    after = as_json(store, "info", "x")
    assert (after["held"], after["holders"]) == (False, [])


def test_users_text_cannot_drive_the_terminal(store):
    store.put("[red]x\u202e", {ESCAPES: GRID, "note": ESCAPES}, metadata={ESCAPES: "\x9b2J"})
    status, sent = on_terminal(store, [*COMMAND, "info", "[red]x\u202e"])
    text = re.sub(r"\x1b\[\d+m", "", sent)
    assert status == 0 and text != sent  # our own colours
    assert text.replace("\r\n", "").isprintable()
    assert r"[red]x\u202e" in text and r"\x1b[2J\x1b]0;title\x07[bold]\nline" in text
    assert refused(store, "info", ESCAPES)[:-1].isprintable()
    assert as_json(store, "info", "[red]x\u202e")["members"][0]["name"] == ESCAPES


def test_show(store):
    layers = [{"a.b": GRID.astype(ml_dtypes.bfloat16)}]
    store.put("model", {"layers": layers, "step": 7, "deep": np.zeros((2,) * 20, "uint8")})
    listed = columns(ok(store, "show", "model"))
    assert ["layers.0.a.b", "[3, 4]", "bfloat16", "24 B"] in listed and ["step", "7"] in listed
    view = ("show", "model", "--member", "layers.0.a.b", "--slice", "-1, ::-2")
    assert re.fullmatch(r"bfloat16 \[2\], version \d+\n\[ +11 +9\]\n", ok(store, *view))
    assert as_json(store, *view)["data"] == [11, 9]
    deep = ok(store, "show", "model", "--member", "deep")
    assert "showing [0, 0, " in deep and len(deep) < 100_000


def test_put_and_get_with_their_options(store, tmp_path):
    np.savez(tmp_path / "in.npz", a=GRID, b=GRID + 1, c=GRID + 2)
    put = ("put", "x", tmp_path / "in.npz")
    flags = ("--column", "b", "--column", "c", "--ttl", 600, "--evictable", "--mutable")
    stored = as_json(store, *put, *flags)
    info = store.info("x")
    assert (info.version, info.members) == (stored["version"], ["b", "c"])
    assert info.expires and info.evictable and info.mutable
    assert "exists" in refused(store, *put, "--no-replace")
    assert "was expected" in refused(store, *put, "--if-version", info.version + 1)
    view = ("--member", "c", "--slice", "::-1, 0", "--format", "raw")
    assert as_json(store, "get", "x", tmp_path / "out", *view)["nbytes"] == 24
    assert (tmp_path / "out").read_bytes() == (GRID + 2)[::-1, 0].tobytes()
    ok(store, "get", "x", tmp_path / "m.safetensors.index.json", "--shard-size", 100)
    assert len(list(tmp_path.glob("m-*.safetensors"))) == 2


@pytest.mark.parametrize("format", ["npy", "parquet"])
def test_a_dash_is_a_pipe(store, tmp_path, format):
    store.put("x", GRID)
    binary = {"text": False, "check": True, "cwd": tmp_path}
    sent = run(store, "get", "x", "-", "--format", format, **binary).stdout
    run(store, "put", "y", "-", stdin=None, input=sent, **binary)
    assert np.array_equal(store.get("y"), GRID) and not list(tmp_path.iterdir())


def test_link_mv_and_set(store):
    store.put("model", {"w": GRID, "b": GRID[0].copy()}, metadata={"old": 1})
    options = "--member", "w", "--slice", "1:, ::2", "--metadata", '{"a": 1}', "--evictable"
    made = as_json(store, "link", "corner", "model", *options, "--ttl", 500)
    assert tl.attach(made["handle"]).tolist() == GRID[1:, ::2].tolist()
    expires = store.info("corner").expires
    assert "exists" in refused(store, "mv", "corner", "model")
    moved = ok(store, "mv", "corner", "model", "--replace", "--if-version", made["version"])
    info = store.info("model")
    assert moved == f"stored model as version {info.version}\n" and store.list() == ["model"]
    assert (info.metadata, info.evictable, info.shape) == ({"a": 1}, True, (2, 2))

    ok(store, "set", "model", "--metadata", '{"b": 2}')
    assert expires and store.info("model").expires == expires
    ok(store, "set", "model", "--no-ttl")
    assert (store.info("model").metadata, store.info("model").expires) == ({"b": 2}, None)
    header, row = columns(ok(store, "ls"))
    assert (header[-1], row[3], row[-1]) == ("LINK", "32 B", f"keeps {info.keeps} B")
    assert ["link", f"keeps {info.keeps} B of other objects in memory"] in columns(
        ok(store, "info", "model")
    )

    assert "nothing to change" in refused(store, "set", "model", status=2)
    assert "'{}'" in refused(store, "set", "model", "--metadata", "", status=2)
    assert "not both" in refused(store, "set", "model", "--ttl", 1, "--no-ttl", status=2)
    assert "put a copy" in refused(store, "link", "rows", "model", "--slice", ":, [0, 1]")
    assert store.list() == ["model"] and store.info("model").metadata == {"b": 2}


def test_pull(serve):
    source = serve(http=True)
    source.connect().put("there", GRID)
    here = serve("--peer", source.url, env=os.environ | {"TENSORLIB_TOKEN": source.token})
    assert as_json(here, "pull", source.url, "there", "--to", "here")["name"] == "here"
    assert np.array_equal(here.connect().get("here"), GRID)


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (("show", "nope"), 1, "`tensorlib ls`"),
        (("show", "nope", "--wait", "0.05"), 1, "after 0.05 s"),
        (("show", "x", "--slice", "9"), 1, "out of bounds"),
        (("show", "x", "--slice", "::0"), 1, "cannot be zero"),
        (("show", "x", "--member", "w"), 1, "no tensor or dict named 'w'"),
        (("show", "model", "--slice", "0"), 1, "--member"),
        (("put", "x", "/nonexistent/a.npy"), 1, "No such file"),
        (("put", "x", __file__), 1, "cannot load"),
        (("put", "x", __file__, "--metadata", "[1]"), 1, "JSON object"),
        (("get", "x", "/nonexistent/a.npy"), 1, "No such file"),
        (("ls", "--store", "/nonexistent/store"), 1, "tensorlib serve"),
        (("ls", "--sideways"), 2, "`tensorlib ls --help`"),
        (("get", "x", "-"), 2, "--format"),
        (("get", "x", "/dev/fd/1", "--format", "npy"), 1, "not a regular file"),
        (("put", "x", "-"), 1, "empty"),
        (("put", "x"), 2, "FILE"),
    ],
)
def test_errors_take_one_line_and_lose_nothing(store, args, status, said):
    handle = store.put("x", GRID)
    store.put("model", {"w": GRID, "step": 1})
    assert said in refused(store, *args, status=status)
    assert store.info("x").handle == handle


def test_a_damaged_tensor_is_reported_and_can_be_removed(store):
    store.put("bad", GRID)
    store.put("good", GRID)
    path = Path(store.path, "names", "bad")
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.write(b"garbage")
    listed = run(store, "ls")
    assert "good" in listed.stdout and "'bad' is left out" in listed.stderr
    ok(store, "rm", "bad")
    assert store.list() == ["good"]


def test_rm_removes_all_or_none(store):
    for name in ("a", "b", "-c"):
        store.put(name, GRID)
    assert "'typo'" in refused(store, "rm", "a", "typo")
    assert len(store.list()) == 3
    assert json.loads(ok(store, "rm", "-f", "--json", "--", "a", "typo", "-c")) == {
        "removed": ["a", "-c"]
    }
    assert store.list() == ["b"]


def test_clear_asks_first(store):
    for name in ("a/1", "a/2", "b"):
        store.put(name, GRID)
    assert "--yes" in refused(store, "clear")
    status, sent = on_terminal(store, [*COMMAND, "clear"], "\n")
    assert status == 1 and "Remove 3 names" in sent and len(store.list()) == 3
    assert on_terminal(store, [*COMMAND, "clear", "a/"], "y\n")[0] == 0
    assert store.list() == ["b"]
    assert ok(store, "clear", "--yes") == "removed 1 name\n"
    assert store.list() == []


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_watch_prints_at_once_and_ends_quietly(store, flags):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*COMMAND, "watch", "a/", *flags],
        env=environment(store),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
        **pipes,
    ) as watcher:
        try:
            assert "watching" in watcher.stderr.readline()
            store.put("b", GRID)
            version = store.put("a/1", GRID).version
            store.delete("a/1")
            lines = [watcher.stdout.readline() for _ in range(2)]
        finally:
            watcher.send_signal(signal.SIGINT)
        assert (watcher.wait(), watcher.stderr.read().strip()) == (130, "")
    for line, kind in zip(lines, ("put", "delete"), strict=True):
        if flags:
            assert json.loads(line).items() >= {"kind": kind, "version": version}.items()
        else:
            assert line.split()[1:] == [kind, "a/1", "version", str(version)]


def test_a_closed_pipe_is_no_traceback(store):
    store.put("x", GRID)
    reading, writing = os.pipe()
    os.close(reading)
    result = run(store, "ls", capture_output=False, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, "")


SLOW_TRANSFER = """if True:
    import time, rich.progress, tensorlib_service.cli
    update = rich.progress.Progress.update
    def drawn(self, task, **fields):
        while not self.live.is_started:
            time.sleep(0.01)
        update(self, task, **fields, refresh=True)
    rich.progress.Progress.update = drawn
    tensorlib_service.cli.main()
"""


def test_the_progress_bar_follows_the_bytes(store, tmp_path):
    np.save(tmp_path / "in.npy", np.ones(32 * MIB, "uint8"))
    for verb, file in (("put", "in.npy"), ("get", "out.npy")):
        command = [sys.executable, "-c", SLOW_TRANSFER, verb, "[red]name", tmp_path / file]
        status, sent = on_terminal(store, command)
        shown = [float(done) for done in re.findall(r"([\d.]+)/32\.0 MiB", sent)]
        assert status == 0 and "[red]name" in sent.partition("MiB")[0]
        assert shown == sorted(shown) and shown[-1] == 32 and any(0 < done < 32 for done in shown)


def test_transfers_work_on_a_terminal(store, tmp_path):
    np.save(tmp_path / "in.npy", GRID)
    assert on_terminal(store, [*COMMAND, "put", "x", tmp_path / "in.npy"])[0] == 0
    assert on_terminal(store, [*COMMAND, "get", "x", tmp_path / "out.npy"])[0] == 0
    assert np.array_equal(np.load(tmp_path / "out.npy"), GRID)


def test_stats_stop_and_reading_with_no_service(serve, tmp_path):
    service = serve("--capacity", "8MiB", "--spill-dir", tmp_path / "spill")
    with service.connect() as store:
        store.put("old", np.zeros(5 * MIB, "uint8"))
        store.put("new", np.zeros(5 * MIB, "uint8"))
        store.put("x", GRID)
        store.channel("frames")
    stats = as_json(service, "stats")
    assert stats["channels"] == service.channel_bytes() > 0
    assert (stats["capacity"], stats["objects"], stats["pid"]) == (8 * MIB, 3, service.pid)
    assert ["spilled", "5.0 MiB", "on disk"] in columns(ok(service, "stats"))
    assert "--no-http" in refused(service, "console")

    assert as_json(service, "stop") == {"stopped": True}
    assert service.process.wait(30) == 0
    assert as_json(service, "stop") == {"stopped": False}
    assert [row[-1] for row in columns(ok(service, "ls"))[1:]] == ["?", "spilled", "?"]
    assert as_json(service, "info", "x")["held"] is None
    ok(service, "get", "x", tmp_path / "x.npy")
    assert np.array_equal(np.load(tmp_path / "x.npy"), GRID)
    assert "tensorlib serve" in refused(service, "console")


def test_ls_and_doctor_work_beside_a_stopped_service(serve):
    service = serve()
    for name in "abc":
        service.connect().put(name, GRID)
    os.kill(service.pid, signal.SIGSTOP)
    assert [info["held"] for info in as_json(service, "ls")] == [None] * 3
    assert "none answers" in as_json(service, "doctor")[0]["detail"]


def test_flags_and_variables_become_settings(monkeypatch, tmp_path):
    def settings_of(flags):
        found = []
        monkeypatch.setattr("tensorlib_service.main.run", lambda *args: found.append(args[0]))
        app(["serve", "--store", "/a/store", *flags.split()], standalone_mode=False)
        return found[0]

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("tensorlib_service.logs.configure", lambda _: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORLIB_TEMPORARY_FOR", "1")  # which would remove the store
    assert settings_of("") == Settings("/a/store")
    monkeypatch.setenv("TENSORLIB_NO_HUGE_PAGES", "1")
    monkeypatch.setenv("TENSORLIB_READ_GROUP", "root")
    flags = "--capacity 2KiB --spill-dir d --write-group 7 --no-http --peer a,b --peer c --port 0"
    assert settings_of(flags) == Settings(
        "/a/store",
        capacity=2048,
        spill_dir=str(tmp_path / "d"),
        read_group=0,
        write_group=7,
        http=False,
        huge_pages=False,
        peers=("a", "b", "c"),
        port=0,
    )


def test_stop_waits_for_the_service_to_end(serve):
    service = serve()
    os.kill(service.pid, signal.SIGSTOP)
    assert "still runs" in refused(service, "stop", "--timeout", 0.1)
    os.kill(service.pid, signal.SIGCONT)
    eventually(lambda: service.process.poll() == 0)


def test_the_sign_in_link_has_the_read_only_token_in_its_fragment(shared_service):
    token = Path(shared_service.path, "read-token").read_text()
    assert ok(shared_service, "console") == f"{shared_service.url}/#token={token}\n"
    moved = as_json(shared_service, "console", "--url", "http://localhost:9000/")
    assert moved == {"url": f"http://localhost:9000/#token={token}"}
