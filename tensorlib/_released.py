"""The private paths that pickles of earlier releases name, which must keep resolving."""

import sys
from types import ModuleType

from ._client import pickling, queue
from ._client.pickling import _unpickle_source, _unpickle_tensor
from ._client.queue import _unpickle
from ._core import errors, handle, info, layout, objectfile, protocol

_MOVED = {
    "_client.info": info,
    "_client.protocol": protocol,
    "_client.queues": queue,
    "_client.reading": pickling,
    "_errors": errors,
    "_handle": handle,
    "_layout": layout,
    "_shm": ModuleType("tensorlib._shm"),
    "_shm.objectfile": objectfile,
}
sys.modules.update({f"tensorlib.{path}": module for path, module in _MOVED.items()})

# New pickles use the old paths too, so that workers can be upgraded one at a time.
_unpickle.__module__ = "tensorlib._client.queues"
_unpickle_source.__module__ = _unpickle_tensor.__module__ = "tensorlib._client.reading"
errors.BadIndexText.__module__ = "tensorlib._errors"
objectfile.NewerFormat.__module__ = "tensorlib._shm.objectfile"
