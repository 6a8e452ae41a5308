"""What the commands that only look print, as text and as JSON."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import asdict

import tensorlib as tl
from tensorlib._core.index import Shape
from tensorlib._core.info import dtype_and_shape
from tensorlib._core.manifest import Manifest, path_key
from tensorlib._core.nodes import (
    BundleNode,
    ColumnNode,
    Node,
    PickledNode,
    Selected,
    TensorNode,
    ValueNode,
    root,
    row_count,
    table_columns,
)
from tensorlib._core.selection import namer
from tensorlib._core.text import format_size, quoted

from .output import Cell, count, cut, duration, facts, moment, print_json, shape_text, table

_HELD: dict[bool | None, Cell] = {True: ("yes", "green"), False: ("no", "dim"), None: "?"}
_TYPE_CHARS = 48


def table_rows(node: Node) -> int | None:
    """Its rows, if it was put as a table or has a column. A state dict's may agree by chance."""
    if not isinstance(node, BundleNode):
        return None
    was_table = path_key(node.path) in (node.manifest.tables or ())
    has_column = any(isinstance(each, ColumnNode) for each in table_columns(node))
    return row_count(node) if was_table or has_column else None


def contents(node: Node) -> str:
    """What a bundle has, in a few words."""
    if (rows := table_rows(node)) is not None:
        return f"{count(rows, 'row')}, {count(sum(1 for _ in table_columns(node)), 'column')}"
    is_tensor = [isinstance(each, TensorNode) for each in node.members()]
    return count(len(is_tensor), "tensor" if all(is_tensor) else "member")


def _fields(info: tl.Info, node: Selected) -> dict[str, Any]:
    kinds = {TensorNode: "tensor", ColumnNode: "column", PickledNode: "pickled"}
    rows = len(node.rows) if isinstance(node, ColumnNode) else table_rows(node)
    return {
        "name": info.name,
        "kind": kinds.get(type(node), "bundle"),
        "rows": rows,
    } | info.to_dict()


def _shape_cell(shape: Shape | None) -> str:
    return "-" if shape is None else shape_text(shape)


def _listed(info: tl.Info, node: Selected) -> list[Cell]:
    if info.dtype:
        shape, dtype = _shape_cell(info.shape), cut(info.dtype, _TYPE_CHARS)
    else:
        shape, dtype = contents(node), "bundle" if table_rows(node) is None else "table"
    held = ("spilled", "yellow") if info.spilled else _HELD[info.held]
    age = duration(time.time() - info.created)
    return [
        (info.name, "cyan"),
        shape,
        dtype,
        format_size(info.nbytes),
        str(info.version),
        age,
        held,
        f"keeps {format_size(info.keeps)}" if info.link else "",
    ]


def listing(found: Iterable[tuple[tl.Info, Manifest]], as_json: bool) -> None:
    if as_json:
        print_json([_fields(info, root(manifest)) for info, manifest in found])
    elif rows := [_listed(info, root(manifest)) for info, manifest in found]:
        heads = "NAME", "SHAPE", "DTYPE", "SIZE", "VERSION", "AGE", "HELD", "LINK"
        width = len(heads) - (not any(row[-1] for row in rows))
        table([row[:width] for row in rows], heads[:width], "<<<>>><<"[:width])


def _members(bundle: Node) -> Iterator[dict[str, Any]]:
    name_of = namer(bundle)
    for node in bundle.members():
        dtype, shape = dtype_and_shape(node)  # type: ignore[arg-type]
        name = name_of(node.path[len(bundle.path) :])
        yield {"name": name, "dtype": dtype, "shape": shape, "nbytes": node.nbytes}


def member_table(bundle: Node) -> None:
    rows: list[list[Cell]] = [
        [(m["name"], "cyan"), _shape_cell(m["shape"]), m["dtype"], format_size(m["nbytes"])]
        for m in _members(bundle)
    ]
    name_of = namer(bundle)
    plain: list[list[Cell]] = [
        [(name_of(node.path[len(bundle.path) :]), "cyan"), quoted(node.value)]
        for node in bundle.walk()
        if isinstance(node, ValueNode)
    ]
    if rows:
        print()
        table(rows, ("MEMBER", "SHAPE", "DTYPE", "SIZE"), "<<<>")
    if plain:
        print()
        table(plain, ("KEY", "VALUE"))


def details(info: tl.Info, manifest: Manifest, holders: list[tl.Holder], as_json: bool) -> None:
    whole = root(manifest)
    layout = whole.layout if isinstance(whole, TensorNode) else None
    is_bundle = isinstance(whole, BundleNode)
    held = True if holders else info.held
    if as_json:
        more = {
            "members": list(_members(whole)) if is_bundle else None,
            "order": layout and layout.order,
            "strides": layout and layout.strides,
            "held": held,
            "holders": [asdict(holder) for holder in holders],
        }
        print_json(_fields(info, whole) | more)
        return
    lines: list[tuple[str, Cell]] = [("name", (info.name, "cyan")), ("version", str(info.version))]
    if info.shape is not None:
        lines.append(("shape", shape_text(info.shape)))
    if info.dtype:
        lines.append(("dtype", info.dtype))
    else:
        lines.append(("bundle" if table_rows(whole) is None else "table", contents(whole)))
    if layout:
        lines.append(("layout", f"{layout.order}, strides {shape_text(layout.strides)}"))
    lines.append(("size", format_size(info.nbytes)))
    if info.link:
        lines.append(("link", f"keeps {format_size(info.keeps)} of other objects in memory"))
    lines.append(("created", moment(info.created)))
    if info.expires:
        lines.append(("expires", moment(info.expires)))
    if flags := [flag for flag in ("mutable", "evictable", "spilled") if getattr(info, flag)]:
        lines.append(("flags", ", ".join(flags)))
    if info.metadata:
        lines.append(("metadata", json.dumps(info.metadata, ensure_ascii=False)))
    lines.append(("handle", str(info.handle)))
    said = {
        True: "yes, by a process of another user or container",
        False: "no",
        None: "not by a process that is visible here",
    }
    lines.append(("held", f"yes, by {len(holders)} visible here" if holders else said[held]))
    facts(lines)
    if holders:
        print()
        table(([str(each.pid), each.command] for each in holders), ("PID", "COMMAND"))
    if is_bundle:
        member_table(whole)


def event(change: tl.Event, as_json: bool) -> None:
    if as_json:
        print_json(asdict(change) | {"time": time.time()})
        return
    kind = f"{change.kind:6}", {"put": "green", "missed": "yellow"}.get(change.kind, "red")
    what = f"{change.name}  version {change.version}" if change.name else "some changes; list again"
    table([[(time.strftime("%H:%M:%S"), "dim"), kind, what]])
    sys.stdout.flush()


def usage(stats: tl.Stats, as_json: bool) -> None:
    if as_json:
        print_json(stats.to_dict())
        return
    share = f"{format_size(stats.used)} of {format_size(stats.capacity)}"
    counted = ("evictions", "spills", "restores", "refusals", "reuses")
    facts(
        [
            ("store", stats.store),
            ("service", f"pid {stats.pid}"),
            ("used", f"{share} ({stats.used / max(1, stats.capacity):.0%})"),
            ("counts", ", ".join(count(getattr(stats, name), name[:-1]) for name in counted)),
        ]
    )
    print()
    meanings = {
        "stored": count(stats.objects, "name"),
        "linked": "nameless, and kept for links",
        "queued": count(stats.queue_items, "item"),
        "channels": "their rings and large messages",
        "shared": "nameless, and held",
        "retired": "deleted or replaced, but still held",
        "drafts": "being written",
        "pooled": "free, and kept briefly for reuse",
        "free": "pooled memory included",
        "spilled": "on disk",
    }
    rows: list[list[Cell]] = [
        [state, format_size(getattr(stats, state)), (meaning, "dim")]
        for state, meaning in meanings.items()
    ]
    table(rows, ("STATE", "SIZE", ""), "<><")
    if stats.used > stats.pooled:
        print("\n`tensorlib du` shows whose this memory is, and who holds it.")
