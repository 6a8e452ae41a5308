"""Other builds of the C extension, each in a copy of the package."""

import shutil
import subprocess
import sysconfig

import numpy as np

from . import ROOT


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
