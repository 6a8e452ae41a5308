"""The origin's side: what to send for a request."""

import msgspec

from tensorlib._core.dtype import Array, as_bits
from tensorlib._core.handle import Handle, place_of
from tensorlib._core.manifest import Entry, Manifest
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import TensorNode, locate
from tensorlib._core.objectfile import SMALL

from .frame import Head


def contents(stored: MappedObject, wanted: Handle | None) -> tuple[Head, bytes, Array]:
    """The head, manifest and data: of the view if that saves at least half, else of the whole.

    A whole copy is worth more than its size says: it serves every later view too.
    """
    header, manifest = stored.header, stored.manifest
    head = Head(header.id, header.version, header.name, header.data_size)
    part = None if wanted is None else locate(manifest, place_of(wanted))
    if not isinstance(part, TensorNode) or header.data_size < max(2 * part.nbytes, SMALL):
        return head, header.manifest, stored.memory[stored.start :][: header.data_size]
    array = as_bits(stored.numpy(part))
    # A view that runs down columns is read, and kept, in that order.
    strides = [abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    by_column = len(strides) > 1 and strides == sorted(strides)
    entry = Entry(part.entry.dtype, array.shape, 0, by_column)
    packed = msgspec.msgpack.encode(Manifest([entry], 0, manifest.metadata))
    head = head._replace(data_size=entry.nbytes, is_view=True)
    return head, packed, array.T if by_column else array
