"""Parsing an upload: on the event loop if it is small, and else in a helper process."""

import os
import signal
import struct
from typing import Any, NamedTuple

from tensorlib._core.errors import InvalidInput, LimitExceeded, StoreFull
from tensorlib._core.fill import fill, write_all, write_frame
from tensorlib._core.index import Shape
from tensorlib._core.limits import MIB
from tensorlib._core.manifest import decode_metadata
from tensorlib._core.memory import kernel_figure
from tensorlib._core.payload import Payload, Region
from tensorlib._core.text import format_size
from tensorlib._formats import files, jsontext, npy, safetensors
from tensorlib._formats.structure import Loaded, ReadOptions, unflatten

from ..work import bounds, workers

# One tensor: its position in the body and in the draft, its bytes, and the size of the units
# whose bytes must be reversed, which is 1 if it is little-endian.
COPY = struct.Struct("<QQQI")
FILE_TO_CAPACITY = 4  # a file may hold more than the columns that are wanted, but not without bound
_LEAST_MEMORY_LIMIT = 256 * MIB
_SPARE_MEMORY = 256 * MIB  # for libraries, headers and the chunks that are on their way
_PARQUET_MEMORY, _PARQUET_EXPANSION = 512 * MIB, 16
_UNDECODED = (
    "the file is damaged, or decoding it takes far more memory than its size accounts for; write "
    "it again"
)


class Options(NamedTuple):
    dtype: str | None
    shape: Shape | None
    columns: list[str] | None
    metadata: bytes  # JSON
    is_json: bool
    capacity: int = 0  # of the store
    part: tuple[str, Shape] | None = None  # the dtype and shape that it is to be written over

    @property
    def json_dtype(self) -> str | None:
        return self.dtype or (self.part[0] if self.part else None)


def _plan(loaded: Loaded, options: Options) -> Payload:
    return files.payload_of(loaded, decode_metadata(options.metadata))


def plan_json(document: Any, options: Options) -> Payload:
    return _plan(jsontext.decode(document, options.json_dtype, options.shape), options)


def fill_draft(draft: int, payload: Payload, name_size: int) -> None:
    fill(draft, payload, name_size, os.fstat(draft).st_size, False)


def _draft_for(payload: Payload) -> int:
    return workers.request_file(len(payload.manifest), payload.data_size)


def load(fd: int, options: Options, name_size: int) -> None:
    """A job: copy a whole file into a draft."""
    _load(fd, options, name_size, ReadOptions(options.columns, options.json_dtype, options.shape))


def _load(fd: int, options: Options, name_size: int, wanted: ReadOptions) -> None:
    with open(fd, "rb", closefd=False) as file:
        payload = _plan(files.describe(file, wanted), options)
        if wanted.on_growth:
            wanted.on_growth(payload.data_size)
        fill_draft(_draft_for(payload), payload, name_size)


def load_compressed(fd: int, options: Options, name_size: int) -> None:
    """A job: as `load`, for a file that can expand to any size, however small it is."""
    size = os.fstat(fd).st_size
    # A compressed batch may be as large as the same batch could be sent uncompressed.
    limit = max(FILE_TO_CAPACITY * options.capacity, _LEAST_MEMORY_LIMIT)
    memory = min(limit, kernel_figure("/proc/meminfo", "MemAvailable"))
    if os.pread(fd, 4, 0) == b"PAR1":  # which needs only a few rows at a time
        memory = min(memory, _PARQUET_MEMORY + _PARQUET_EXPANSION * size)
    with bounds.bounded(memory + _SPARE_MEMORY) as allow:

        def on_growth(nbytes: int) -> None:
            if nbytes > options.capacity:
                raise StoreFull(
                    f"the file expands to {format_size(nbytes)} or more, and the store holds "
                    f"{format_size(options.capacity)}; choose some columns with columns=, or "
                    "raise --capacity"
                )
            allow(size + nbytes)

        allow(size)
        wanted = ReadOptions(options.columns, memory_limit=limit, on_growth=on_growth)
        try:
            _load(fd, options, name_size, wanted)
        except MemoryError as error:
            raise (error if isinstance(error, StoreFull) else InvalidInput(_UNDECODED)) from None


def refusal(ending: int) -> InvalidInput | None:
    """Why the file is to blame, if this signal ended the helper in `load_compressed`."""
    if ending == bounds.OUT_OF_TIME:
        return LimitExceeded(
            "decoding the file takes far longer than its size accounts for; it may be damaged, so "
            "write it again, or else use store.load on the service's machine"
        )
    if ending in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE):
        return InvalidInput(_UNDECODED)
    return None


def plan_stream(
    head: bytes, kind: str | Region, size: int | None, options: Options
) -> tuple[Payload, int]:
    """From the header of a body whose values follow as they are. Also gives the body's end."""
    if kind == "safetensors":
        regions, texts = safetensors.describe(head, size)
        end = len(head) + sum(region.nbytes for region in regions.values())
        del head
        return _plan(unflatten(regions, texts, options.columns), options), end
    region = kind if isinstance(kind, Region) else npy.describe(head, size)
    return _plan((region, {}), options), region.position + region.nbytes


def begin_draft(draft: int, payload: Payload, name_size: int) -> bytes:
    """Write all but the values. Gives the copies that are left to do, in the body's order."""
    start = write_frame(draft, payload, name_size)
    copies = sorted(
        (part.position, start + entry.offset, part.nbytes, _reversed_unit(part))
        for entry, part in payload.parts
        if isinstance(part, Region) and part.nbytes
    )
    return b"".join(COPY.pack(*copy) for copy in copies)


def _reversed_unit(region: Region) -> int:
    dtype = region.dtype
    return 1 if dtype.isnative else dtype.itemsize // (2 if dtype.kind == "c" else 1)


def begin_stream(
    fd: int, kind: str | Region, size: int | None, options: Options, name_size: int
) -> tuple[int, int]:
    """A job: begin a draft from the header in a file, which the copies then overwrite.

    Gives their size, and the body's end.
    """
    payload, end = plan_stream(os.pread(fd, os.fstat(fd).st_size, 0), kind, size, options)
    copies = begin_draft(_draft_for(payload), payload, name_size)
    write_all(fd, copies, 0)
    return len(copies), end
