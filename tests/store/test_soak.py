"""The soak can fail: each of its three figures, when a protection is taken out."""

import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("protection", "figure"),
    [
        ("holders", "wrong bytes"),
        ("atomic-replace", "lost puts"),
        ("bases", "lost puts"),
        ("clean-up", "leaked bytes"),
    ],
)
def test_the_soak_fails_without(protection, figure):
    options = ["--seconds", "3", "--kills", "120" if protection == "clean-up" else "30"]
    command = [sys.executable, ROOT / "tests/soak.py", *options, "--without", protection]
    for _ in range(4):  # it takes a race, which so short a run may not have
        result = subprocess.run(command, capture_output=True, text=True)
        if found := re.search(rf"\b[1-9]\d* {figure}", result.stdout):
            break
    assert found and result.returncode == 1, result.stdout + result.stderr
