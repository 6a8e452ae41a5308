"""What the commands that only look print, as text and as JSON."""

import json
import math
import shutil
import sys
import time
from typing import Any

import numpy as np
from msgspec.structs import asdict

import tensorlib as tl
from tensorlib._core.dtype import kind_of
from tensorlib._core.manifest import Manifest, dotted, leaves
from tensorlib._core.nodes import TensorNode, ValueNode, root
from tensorlib._core.text import format_size, quoted

from ..store.linux.holders import Holder
from .output import Cell, count, duration, facts, moment, note, print_json, shape_text, table

_HELD: dict[bool | None, Cell] = {True: ("yes", "green"), False: ("no", "dim"), None: "?"}
_EDGE = 3  # the elements shown at each end of a long axis
_MOST_SHOWN = 1500


def _fields(info: tl.Info) -> dict[str, Any]:
    kind = "tensor" if info.members is None else "bundle"
    return {"name": info.name, "kind": kind} | info.to_dict()


def listing(found: list[tl.Info], prefix: str, as_json: bool) -> None:
    if as_json:
        print_json([_fields(info) for info in found])
        return
    if not found:
        empty = "the store is empty; add a tensor with `tensorlib put NAME FILE`"
        note(f"no name starts with {quoted(prefix)}" if prefix else empty)
        return
    now = time.time()
    rows: list[list[Cell]] = [
        [
            (info.name, "cyan"),
            shape_text(info.shape or ())
            if info.dtype
            else count(len(info.members or ()), "tensor"),
            info.dtype or "bundle",
            format_size(info.nbytes),
            str(info.version),
            duration(now - info.created),
            ("spilled", "yellow") if info.spilled else _HELD[info.held],
        ]
        for info in found
    ]
    table(rows, ("NAME", "SHAPE", "DTYPE", "SIZE", "VERSION", "AGE", "HELD"), "<<<>>><")


def _member_table(members: list[dict[str, Any]], plain: dict[str, Any]) -> None:
    rows: list[list[Cell]] = [
        [(m["name"], "cyan"), shape_text(m["shape"]), m["dtype"], format_size(m["nbytes"])]
        for m in members
    ]
    if rows:
        print()
        table(rows, ("MEMBER", "SHAPE", "DTYPE", "SIZE"), "<<<>")
    if plain:
        print()
        table(([(key, "cyan"), quoted(value)] for key, value in plain.items()), ("KEY", "VALUE"))


def _member(name: str, dtype: str, shape: tuple[int, ...], nbytes: int) -> dict[str, Any]:
    return {"name": name, "dtype": dtype, "shape": shape, "nbytes": nbytes}


def details(info: tl.Info, manifest: Manifest, holders: list[Holder], as_json: bool) -> None:
    whole = root(manifest)
    layout = whole.layout if isinstance(whole, TensorNode) else None
    members = [
        _member(dotted(node.path), node.entry.dtype, node.entry.shape, node.nbytes)
        for node in (() if layout else whole.tensors())
    ]
    plain = {dotted(node.path): node.value for node in whole.walk() if isinstance(node, ValueNode)}
    held = True if holders else info.held
    if as_json:
        more = {
            "members": None if layout else members,
            "order": layout and layout.order,
            "strides": layout and layout.strides,
            "held": held,
            "holders": [holder._asdict() for holder in holders],
        }
        print_json(_fields(info) | more)
        return
    lines: list[tuple[str, Cell]] = [("name", (info.name, "cyan")), ("version", str(info.version))]
    if layout:
        lines += [("shape", shape_text(layout.shape)), ("dtype", info.dtype or "")]
        lines.append(("layout", f"{layout.order}, strides {shape_text(layout.strides)}"))
    else:
        lines.append(("bundle", count(len(members), "tensor")))
    lines += [("size", format_size(info.nbytes)), ("created", moment(info.created))]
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
        table(([str(pid), command] for pid, command in holders), ("PID", "COMMAND"))
    _member_table(members, plain)


def _bundle_values(bundle: tl.Bundle) -> None:
    members, plain = [], {}
    for path, leaf in leaves(bundle.numpy()):
        if isinstance(leaf, np.ndarray):
            members.append(_member(dotted(path), leaf.dtype.name, leaf.shape, leaf.nbytes))
        else:
            plain[dotted(path)] = leaf
    print(f"a bundle of {count(len(members), 'tensor')}; choose one with --member")
    _member_table(members, plain)


def values(value: tl.Tensor | tl.Bundle, as_json: bool) -> None:
    if as_json:
        from tensorlib._formats.files import encode

        sys.stdout.buffer.writelines(encode(value.numpy(), {}, "json").chunks)
        sys.stdout.buffer.write(b"\n")
        return
    if isinstance(value, tl.Bundle):
        _bundle_values(value)
        return
    title = f"{value.dtype.name} {shape_text(value.shape)}, version {value.version}"
    array = value.numpy()
    # NumPy shortens each long axis, which does not help when there are many short ones.
    while array.size > 1000 and math.prod(min(n, 2 * _EDGE) for n in array.shape) > _MOST_SHOWN:
        array = array[0]
    if dropped := value.ndim - array.ndim:
        title += f"; showing [{'0, ' * dropped}...]"
    table([[(title, "dim")]])
    width = shutil.get_terminal_size((100, 24)).columns
    # NumPy does not line up the types that it knows only through ml_dtypes.
    own: Any = {"all": lambda x: f"{float(x):9.4g}"} if kind_of(array.dtype).extended else None
    print(np.array2string(array, width, formatter=own, threshold=1000, edgeitems=_EDGE))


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
        "queued": count(stats.queue_items, "item"),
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
