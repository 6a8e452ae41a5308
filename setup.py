"""The optional C extension. The rest of the build is in pyproject.toml."""

from glob import glob

import numpy
from setuptools import Extension, setup

native = Extension(
    "tensorlib._native",
    sorted(glob("tensorlib/_c/*.c")),
    depends=sorted(glob("tensorlib/_c/*.h") + glob("tensorlib/include/*.h")),
    include_dirs=["tensorlib/include", numpy.get_include()],
    extra_compile_args=["-std=c11", "-fvisibility=hidden"],
    optional=True,  # with no compiler the install goes on, and Python does the same work
)
setup(ext_modules=[native])
