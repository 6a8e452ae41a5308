"""The soak can fail: each of its three figures, when a protection is taken out."""

import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("protection", "figure"),
    [("holders", "wrong bytes"), ("atomic-replace", "lost puts"), ("clean-up", "leaked bytes")],
)
def test_the_soak_fails_without(protection, figure):
    options = ["--seconds", "3", "--kills", "120" if protection == "clean-up" else "30"]
    command = [sys.executable, ROOT / "tests/soak.py", *options, "--without", protection]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(rf"\b[1-9]\d* {figure}", result.stdout), result.stdout + result.stderr
