"""Run the tests of the C extension under AddressSanitizer and UBSan. Arguments go to pytest."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT
from support.native import build

TESTS = ["channels", "client/test_copies.py", "native", "views/test_tensor.py"]
FLAGS = "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def library(name):
    return subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = build(Path(scratch), *FLAGS)
        env = os.environ | {
            "PYTHONPATH": scratch,
            "TENSORLIB_PURE": "0",
            # Python was not built with ASan, which must find C++'s `throw` when it starts.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "PYTHONMALLOC": "malloc",  # or ASan would not see the ends of small objects
            "ASAN_OPTIONS": f"detect_leaks=0:log_path={scratch}/report",
            "UBSAN_OPTIONS": f"print_stacktrace=1:log_path={scratch}/report",
        }
        python = sys.executable, "-P"
        where = "from tensorlib._core.native import native; print(native.__file__)"
        assert scratch in subprocess.check_output([*python, "-c", where], env=env, text=True)
        tests = [ROOT / "tests" / name for name in TESTS]
        command = [*python, "-m", "pytest", "-m", "not slow", *tests, *sys.argv[1:]]
        status = subprocess.call(command, env=env)
        reports = [path.read_text() for path in folder.glob("report.*")]  # of children too
    print(*reports, sep="\n")
    return status or len(reports)


if __name__ == "__main__":
    sys.exit(main())
