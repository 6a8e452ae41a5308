"""The origin's side: what to send for a request."""

from collections.abc import Iterator

from tensorlib._dtype import Array, as_bits
from tensorlib._handle import Handle
from tensorlib._limits import MIB
from tensorlib._manifest import Entry, Manifest
from tensorlib._shm.fill import flat_bytes, pieces
from tensorlib._shm.objectfile import SMALL
from tensorlib._shm.stored import Stored
from tensorlib._tensor import Tensor

from .frame import Head

_PIECE = 2 * MIB


def contents(stored: Stored, wanted: Handle | None) -> tuple[Head, Iterator[memoryview]]:
    """The wanted view alone if that saves at least half, and else the whole object.

    A whole copy is worth more than its size says: it serves every later view too.
    """
    header, manifest = stored.header, stored.manifest
    head = Head(header.id, header.version, header.name, manifest, header.data_size)
    part = None if wanted is None else stored.select(wanted)
    if not isinstance(part, Tensor) or header.data_size < max(2 * part.nbytes, SMALL):
        return head, _compact(stored.memory[stored.start : stored.start + header.data_size])
    array = as_bits(part.numpy())
    # A view that runs down columns is read, and kept, in that order.
    strides = [abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    by_column = len(strides) > 1 and strides == sorted(strides)
    entry = Entry(manifest.entries[part._member].dtype, part.shape, 0, by_column)
    head = head._replace(
        manifest=Manifest([entry], 0, manifest.metadata), data_size=entry.nbytes, is_view=True
    )
    return head, _compact(array.T if by_column else array)


def _compact(array: Array) -> Iterator[memoryview]:
    for index in pieces(array, _PIECE):
        yield flat_bytes(array[index]).data
