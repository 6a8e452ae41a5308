"""The one place that chooses between the C extension and Python, which is the reference."""

import os
import sys
from importlib import import_module
from typing import Any

FORCED = "TENSORLIB_PURE is set"
FREE_THREADED = "the C extension relies on the GIL, and this Python is free-threaded"

# `native` is the extension, or None. `absence` then says why, for `tensorlib doctor`.
native: Any = None
absence = FORCED

if "t" in sys.abiflags:
    absence = FREE_THREADED
elif os.environ.get("TENSORLIB_PURE", "") in ("", "0"):
    try:
        native, absence = import_module("tensorlib._native"), ""
    except ModuleNotFoundError:
        absence = "the C extension was not built when tensorlib was installed"
    except ImportError as error:
        absence = f"the C extension does not load: {error}"
