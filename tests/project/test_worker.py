"""A worker that is installed as the manual says can do what the manual says."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT
from test_docs import blocks, read

WORKER = """
import pickle, sys
import numpy as np, tensorlib as tl

store = tl.connect(sys.argv[1])
for size in (6, 6_000_000):
    handle = store.put("x", np.arange(size))
    assert tl.attach(str(handle))[-1].item() == size - 1
assert pickle.loads(pickle.dumps(store.get("x")[:3])).tolist() == [0, 1, 2]
with store.create("y", 2, "bfloat16") as draft:
    draft.numpy()[:] = 1.5
assert store.get("y").tolist() == [1.5, 1.5]
store.queue("q").put({"a": np.ones(2)})
assert store.queue("q").get(timeout=10)["a"].tolist() == [1, 1]
store.put("z", np.arange(3))
for suffix in ("npy", "npz", "safetensors", "json"):
    store.save("z", f"z.{suffix}")
    store.load(suffix, f"z.{suffix}")
    assert store.get(suffix).tolist() == [0, 1, 2]
try:
    tl.connect(sys.argv[1] + "-new", start=True)
except tl.ServiceUnavailable as error:
    assert str(error).endswith("install tensorlib with its dependencies"), error
    print("done")
"""


@pytest.mark.slow
def test_a_worker_needs_three_packages(store, tmp_path):
    if not os.environ.get("TESTS_REQUIRE_ALL"):
        pytest.skip("installs packages; set TESTS_REQUIRE_ALL=1 to run it")

    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    clone, python = tmp_path / "clone", tmp_path / "venv/bin/python"
    for folder in ("tensorlib", "service"):
        shutil.copytree(ROOT / folder, clone / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, clone)
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = sys.executable, "-m", "pip", "--python", python
    (commands,) = (code for code in blocks("docs/guides/install.md", "sh") if "--no-deps" in code)
    for command in commands.splitlines():
        assert f"`{command}`" in read("README.md")
        run(*pip, *command.split()[1:], "-c", ROOT / "constraints.txt", cwd=clone)
    names = {line.partition(" ")[0] for line in run(*pip, "list").splitlines()[2:]}
    assert names == {"ml_dtypes", "msgspec", "numpy", "tensorlib"}
    assert run(python, "-c", WORKER, store.path) == "done\n"
