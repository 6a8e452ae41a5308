"""The programs in examples/ run as a user runs them."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest
from support import KIB, ROOT, eventually, memory_of, pattern, python, run_python, unavailable
from support.frameworks import installed

EXAMPLES = ROOT / "examples"


def run(program, *args, **options):
    command = [sys.executable, program, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == 0 and "RuntimeWarning" not in done.stderr, done.stderr
    return done.stdout


def test_parallel_fill():
    result, memory = run(EXAMPLES / "parallel_fill.py").splitlines()
    assert result == "mean distance 1.27324; in theory 1.27324"
    assert re.fullmatch("122 MiB array, 12[2-5] MiB in the store", memory)


def test_camera():
    recorder, detectors, display = run(EXAMPLES / "camera.py").splitlines()
    assert recorder == "recorded every frame in order: True"
    assert detectors == "detected each frame once: True"
    assert re.fullmatch(r"displayed frame 199 last, and skipped \d+", display)


def test_c_camera():
    if not shutil.which("cc"):
        unavailable("there is no C compiler")
    printed = run(EXAMPLES / "c_camera.py")
    assert printed == "200 of 200 frames of (1080, 1920, 3) came whole and in order\n"


WORKER_THAT_HANGS = """
    import batching_server
    batching_server.model = lambda images: (print(len(images), flush=True), time.sleep(600))
    batching_server.work()
"""


def test_every_request_is_answered_although_a_model_worker_is_killed(serve, tmp_path):
    service, address = serve(), str(tmp_path / "web")
    env = os.environ | {"TENSORLIB_STORE": service.path, "PYTHONPATH": str(EXAMPLES)}
    images = [pattern(28 * 28, seed) for seed in range(40)]
    sent = service.connect().channel("classify/requests", depth=256).subscribe()

    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(len(images)))

        def started(process):
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        command = [sys.executable, "-m", "uvicorn", "batching_server:app", "--uds", address]
        web = started(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True))
        assert any("Uvicorn running" in line for line in web.stderr)
        transport = httpx.HTTPTransport(uds=address, verify=False)
        client = stack.enter_context(httpx.Client(transport=transport, timeout=120))
        ask = partial(client.post, "http://web/classify")
        assert ask(content=pattern(100).tobytes()).status_code == 422

        calls = [threads.submit(ask, content=image.tobytes()) for image in images]
        for _ in images:  # so they all wait for a worker
            sent.receive(timeout=60)
        doomed = started(python(WORKER_THAT_HANGS, env=env))
        assert doomed.stdout.readline() == "16\n"
        started(subprocess.Popen([sys.executable, EXAMPLES / "batching_server.py"], env=env))
        eventually(lambda: sum(call.done() for call in calls) == len(images) - 16, 60)
        doomed.kill()
        replies = [call.result().raise_for_status().json() for call in calls]
        web.terminate()
        assert "Traceback" not in web.stderr.read()

    weights = np.random.default_rng(0).normal(size=(28 * 28, 10))
    assert np.allclose([reply["scores"] for reply in replies], np.stack(images) / 255 @ weights)
    assert Counter(reply["batch"] for reply in replies) == {16: 16, 8: 8, 1: 16}


def test_dataloader():
    installed("torch")
    output = run(EXAMPLES / "dataloader.py", "fork")
    rows, _, pickled = map(int, re.findall(r"\d+", output.splitlines()[0]))
    assert rows > 1000 and pickled < KIB
    epochs = re.findall(r"epoch \d: (\d+) of (\d+) wrong, most of all in \w+/.*\.py", output)
    assert [int(seen) for _, seen in epochs] == [rows, rows]
    assert int(epochs[1][0]) < rows / 4  # which it learns only if the tokens go with their labels


def mapped_from(folder, pid):
    """The sums of the fields of /proc/PID/smaps, over the mappings of files in a folder."""
    total, inside = Counter(), False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        words = line.split()
        if not words[0].endswith(":"):
            inside = folder in line
        elif inside and words[-1] == "kB":
            total[words[0][:-1]] += int(words[1]) * KIB
    return total


PRIVATE_COPY = """
    import json, torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    name, text, folder = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(name).eval().requires_grad_(False)
    tokens = torch.tensor([AutoTokenizer.from_pretrained(name).encode(text)])
    before = model(tokens).logits[0, -1].topk(3).values.tolist()
    model.transformer.ln_f.weight.mul_(0.5)
    model.save_pretrained(folder)
    after = model(tokens).logits[0, -1].topk(3).values.tolist()
    print(json.dumps([before, after, sum(p.nbytes for p in model.parameters())]))
"""


@pytest.mark.timeout(600)
def test_four_web_workers_share_one_model_and_swap_it_under_load(serve, tmp_path):
    installed("torch")
    installed("transformers")
    service, text = serve("--capacity", "2GiB"), "The capital of France is"
    env = os.environ | {"TENSORLIB_STORE": service.path, "OMP_NUM_THREADS": "1"}
    tuned = tmp_path / "tuned"
    before, after, one_copy = json.loads(
        run_python(PRIVATE_COPY, "distilbert/distilgpt2", text, tuned, env=env)
    )
    assert before != after

    store, log = service.connect(), tmp_path / "log"
    puts = store.watch(timeout=0)
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "serve_model:app"]
    command += ["--workers", "4", "--uds", tmp_path / "web", "--timeout-worker-healthcheck", "300"]
    with log.open("w") as output:
        web = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
    replies, done = [], threading.Event()

    def ask():
        transport = httpx.HTTPTransport(uds=str(tmp_path / "web"), verify=False)
        headers = {"Connection": "close"}  # so that any worker may take the next
        with httpx.Client(transport=transport, headers=headers, timeout=120) as client:
            for _ in range(5000):
                reply = client.get("http://web/next", params={"text": text})
                replies.append(reply.raise_for_status().json())
                if done.wait(0.2):  # leaves the processor some time for the swap
                    return

    def all_answer_with(version):
        assert not [job.result() for job in load if job.done()]
        workers = {reply["worker"] for reply in replies[:] if reply["version"] == version}
        return len(workers) == 4 and workers

    def started():
        assert web.poll() is None and "Traceback" not in log.read_text(), log.read_text()
        return log.read_text().count("startup complete") == 4

    try:
        eventually(started, 300)
        (first,) = puts  # one worker loaded it
        with ThreadPoolExecutor(4) as pool:
            load = [pool.submit(ask) for _ in range(4)]
            try:
                workers = eventually(lambda: all_answer_with(first.version), 120)
                shared = [mapped_from(service.path, pid) for pid in workers]
                private = [memory_of(pid, "RssAnon") for pid in workers]
                run(EXAMPLES / "serve_model.py", tuned, env=env)
                (second,) = puts
                assert eventually(lambda: all_answer_with(second.version), 120) == workers
            finally:
                done.set()
        for job in load:
            job.result()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(web.pid, signal.SIGKILL)
        web.wait()

    pss = sum(fields["Pss"] for fields in shared) / one_copy
    print(f"{len(replies)} requests; PSS {pss:.3f} copies; private {[n >> 20 for n in private]}")
    assert 0.9 < pss < 1.1
    assert all(fields["Rss"] > 0.9 * one_copy and not fields["Anonymous"] for fields in shared)
    assert max(private) - min(private) < 0.25 * one_copy  # the loader let go of its own copy
    expected = {first.version: before, second.version: after}
    assert all(reply["logits"] == expected[reply["version"]] for reply in replies)
