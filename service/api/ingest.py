"""Parsing an upload: on the event loop if it is small, and else in a helper process."""

import os
import struct
from typing import Any, NamedTuple

from tensorlib._core.fill import fill, write_all, write_frame
from tensorlib._core.index import Shape
from tensorlib._core.limits import MIB
from tensorlib._core.manifest import decode_metadata
from tensorlib._core.payload import Payload, Region
from tensorlib._formats import files, jsontext, npy, safetensors
from tensorlib._formats.structure import Loaded, ReadOptions, unflatten

from ..work import workers

# One tensor: its position in the body and in the draft, its bytes, and the size of the units
# whose bytes must be reversed, which is 1 if it is little-endian.
COPY = struct.Struct("<QQQI")
_LEAST_MEMORY_LIMIT = 256 * MIB


class Options(NamedTuple):
    dtype: str | None
    shape: Shape | None
    columns: list[str] | None
    metadata: bytes  # JSON
    is_json: bool
    size_limit: int = 0  # the most bytes that the service takes in a file


def _plan(loaded: Loaded, options: Options) -> Payload:
    return files.payload_of(loaded, decode_metadata(options.metadata))


def plan_json(document: Any, options: Options) -> Payload:
    return _plan(jsontext.decode(document, options.dtype, options.shape), options)


def fill_draft(draft: int, payload: Payload, name_size: int) -> None:
    fill(draft, payload, name_size, os.fstat(draft).st_size, False)


def _draft_for(payload: Payload) -> int:
    return workers.request_file(len(payload.manifest), payload.data_size)


def load(fd: int, options: Options, name_size: int) -> None:
    """A job: copy a whole file into a draft."""
    # A compressed batch may be as large as the same batch could be sent uncompressed.
    limit = max(options.size_limit, _LEAST_MEMORY_LIMIT)
    with open(fd, "rb", closefd=False) as file:
        wanted = ReadOptions(options.columns, options.dtype, options.shape, limit)
        payload = _plan(files.describe(file, wanted), options)
        fill_draft(_draft_for(payload), payload, name_size)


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
