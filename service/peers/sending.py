"""The origin's side: what to send for a request."""

import msgspec

from tensorlib._core.dtype import Array, as_bits
from tensorlib._core.handle import Handle
from tensorlib._core.manifest import Entry, Manifest
from tensorlib._core.objectfile import SMALL
from tensorlib._stored import Stored
from tensorlib._tensor import Tensor

from .frame import Head


def contents(stored: Stored, wanted: Handle | None) -> tuple[Head, bytes, Array]:
    """The head, manifest and data: of the view if that saves at least half, else of the whole.

    A whole copy is worth more than its size says: it serves every later view too.
    """
    header, manifest = stored.header, stored.manifest
    head = Head(header.id, header.version, header.name, header.data_size)
    part = None if wanted is None else stored.select(wanted)
    if not isinstance(part, Tensor) or header.data_size < max(2 * part.nbytes, SMALL):
        return head, header.manifest, stored.memory[stored.start :][: header.data_size]
    array = as_bits(part.numpy())
    # A view that runs down columns is read, and kept, in that order.
    strides = [abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    by_column = len(strides) > 1 and strides == sorted(strides)
    entry = Entry(manifest.entries[part._member].dtype, part.shape, 0, by_column)
    packed = msgspec.msgpack.encode(Manifest([entry], 0, manifest.metadata))
    head = head._replace(data_size=entry.nbytes, is_view=True)
    return head, packed, array.T if by_column else array
