"""Other builds of the C extension, each in a copy of the package, and reading without it."""

import shutil
import subprocess
import sysconfig
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from tensorlib._client import attach, pickling, reader

from . import ROOT


@contextmanager
def in_python():
    with (
        patch.object(attach, "native", None),
        patch.object(pickling, "native", None),
        patch.object(reader, "native", None),
    ):
        yield


def build(folder, *flags, changes=()):
    """Afterwards, `folder` on PYTHONPATH gives this build. A change is a file, old and new text."""
    package = folder / "tensorlib"
    shutil.copytree(ROOT / "tensorlib", package, ignore=shutil.ignore_patterns("*.so"))
    for name, old, new in changes:
        text = (package / name).read_text()
        assert text.count(old) == 1, old
        (package / name).write_text(text.replace(old, new))
    output = package / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    headers = "-isystem", sysconfig.get_path("include"), "-isystem", np.get_include()
    command = ["cc", "-std=c11", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    command += [*flags, *headers, "-I", package / "include", "-o", output]
    subprocess.run([*command, *package.glob("_c/*.c")], check=True)
    return folder
