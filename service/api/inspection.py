"""All that the console shows of a value, from one version however quickly it is replaced."""

from collections.abc import Iterator
from itertools import chain

from msgspec.json import encode

from tensorlib._core.errors import InvalidInput, NotFound
from tensorlib._core.manifest import Manifest
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import BundleNode, ColumnNode, Selected, TensorNode, root, row_count
from tensorlib._core.objectfile import handle_of
from tensorlib._core.selection import namer

from . import contents
from .descriptors import View, descriptor, select
from .schemas import Inspection

FAULTS = InvalidInput, NotFound


def _is_data(node: Selected) -> bool:
    """Two images of one height also have rows, but only a column or a vector makes them data."""
    if not isinstance(node, BundleNode) or row_count(node) is None:
        return False
    members = (each for each in node.members() if isinstance(each, (ColumnNode, TensorNode)))
    return any(isinstance(each, ColumnNode) or len(each.entry.shape) == 1 for each in members)


def with_member(manifest: Manifest, view: View) -> View:
    """A bundle that is not a table opens at its first member."""
    whole = root(manifest)
    if view.member is not None or not isinstance(whole, BundleNode) or _is_data(whole):
        return view
    first = next(whole.members(), None)
    return view._replace(member=namer(whole)(first.path)) if first else view


def inspect(
    stored: MappedObject, view: View, known: str | None, drawing: contents.Drawing
) -> contents.Content:
    header, manifest = stored.header, stored.manifest
    view, node = with_member(manifest, view), (whole := root(manifest))
    assert not isinstance(view.member, list)
    found = Inspection(None, None, view.member, _is_data(whole), None, None)
    try:
        node = select(header, view._replace(slice=None, take=None), manifest)
        if isinstance(node, TensorNode):
            node = select(header, view._replace(take=None), manifest)
        if isinstance(node, TensorNode) or row_count(node) is not None:
            found.preview = contents.preview_of(stored, view, drawing)
    except FAULTS as error:
        found.fault = str(error)

    def described(each: Selected, is_wanted: bool) -> Iterator[bytes]:
        return descriptor(header, view, each) if is_wanted else iter([b"null"])

    # A bundle's descriptor comes in pieces, so the two take the places of the first two nulls.
    lead, between, end = encode(found).split(b"null", 2)
    first = described(whole, known != str(handle_of(view.store, header, view.origin)))
    second = described(node, bool(node.path) or node.place != whole.place)
    headers = {"Content-Type": "application/json"}
    return headers, chain([lead + next(first)], first, [between], second, [end])
