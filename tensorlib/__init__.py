"""Share tensors between the processes of one Linux machine, with no copy."""

import inspect as _inspect
import sys as _sys

if _sys.platform != "linux":
    raise ImportError(
        f"tensorlib needs Linux, and this is {_sys.platform}; run it in a Linux container or "
        "virtual machine, or under WSL 2"
    )

from . import (
    _collate,  # noqa: F401
    _released,  # noqa: F401
)
from ._bundle import Bundle
from ._client.attach import attach
from ._client.channels.channel import Channel
from ._client.channels.loan import Loan
from ._client.channels.subscription import Claim, Subscription
from ._client.draft import Draft
from ._client.launch import connect, temporary_store
from ._client.queue import Queue
from ._client.store import Store
from ._client.watch import Watch
from ._column import Column
from ._convert import from_buffer, from_dlpack
from ._core.arguments import PutOptions
from ._core.errors import (
    AccessDenied,
    AlreadyExists,
    Busy,
    CopyRequired,
    Damaged,
    EndOfStream,
    InvalidInput,
    LimitExceeded,
    NotFound,
    QueueEmpty,
    QueueFull,
    ServiceUnavailable,
    StoreFull,
    TensorlibError,
    UnsupportedType,
    VersionConflict,
)
from ._core.handle import Handle
from ._core.include import get_include
from ._core.index import parse_index
from ._core.info import Info
from ._core.inventory import (
    ChannelInfo,
    Holder,
    Owner,
    QueueInfo,
    SubscriptionInfo,
    Totals,
    Usage,
    UsagePart,
)
from ._core.layout import Layout
from ._core.protocol import Event, Stats
from ._formats.snapshots import Restored, Snapshot
from ._members import column
from ._pickled import Pickled, pickled
from ._rows import Rows
from ._tensor import Tensor
from ._value import Value

__version__ = "0.1.0"

__all__ = [
    "AccessDenied",
    "AlreadyExists",
    "Bundle",
    "Busy",
    "Channel",
    "ChannelInfo",
    "Claim",
    "Column",
    "CopyRequired",
    "Damaged",
    "Draft",
    "EndOfStream",
    "Event",
    "Handle",
    "Holder",
    "Info",
    "InvalidInput",
    "Layout",
    "LimitExceeded",
    "Loan",
    "NotFound",
    "Owner",
    "Pickled",
    "PutOptions",
    "Queue",
    "QueueEmpty",
    "QueueFull",
    "QueueInfo",
    "Restored",
    "Rows",
    "ServiceUnavailable",
    "Snapshot",
    "Stats",
    "Store",
    "StoreFull",
    "Subscription",
    "SubscriptionInfo",
    "Tensor",
    "TensorlibError",
    "Totals",
    "UnsupportedType",
    "Usage",
    "UsagePart",
    "Value",
    "VersionConflict",
    "Watch",
    "attach",
    "column",
    "connect",
    "from_buffer",
    "from_dlpack",
    "get_include",
    "parse_index",
    "pickled",
    "temporary_store",
]

# So that tracebacks, reprs and pickles name the public path.
for _name in __all__:
    if isinstance(_item := globals()[_name], type):
        # A class's annotations are looked up in its module, so that is done before it moves.
        _item.__annotations__ = _inspect.get_annotations(_item, eval_str=True)
    if _name != "Value":  # a union, which has no module
        _item.__module__ = __name__
