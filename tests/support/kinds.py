"""One array as each kind of value, for tests that treat all kinds alike."""

import numpy as np

import tensorlib as tl

KINDS = ("tensor", "column", "table", "pickled")


def as_kind(array, kind):
    """A value to put, from which `array_in` gives the array again."""
    if kind == "tensor":
        return array
    if kind == "pickled":
        return tl.pickled({"array": array})
    rows = np.array_split(array, 5)
    column = tl.column(rows)
    return column if kind == "column" else {"row": column, "size": np.array(list(map(len, rows)))}


def kind_of(value):
    return KINDS[(tl.Tensor, tl.Column, tl.Bundle, tl.Pickled).index(type(value))]


def pieces_in(value):
    """The views of a stored value's memory that make up its array."""
    if isinstance(value, tl.Pickled):
        return [value.unpickle()["array"]]
    if isinstance(value, tl.Bundle):
        return [np.asarray(row["row"])[: row["size"]] for row in value.rows]
    return list(value) if isinstance(value, tl.Column) else [value.numpy()]


def array_in(value):
    pieces = pieces_in(value)
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def draft_for(store, name, array, as_dict, **options):
    """A draft that `fill_draft` makes the array's tensor, or a table of one row."""
    if not as_dict:
        return store.create(name, array.shape, array.dtype, **options)
    shapes = {"size": (1, "int64"), "row": ((1, len(array)), array.dtype)}
    return store.create(name, shapes, **options)


def fill_draft(blank, array):
    """Gives how many of its elements were not zero before."""
    parts = [(blank, array)]
    if isinstance(blank, tl.Bundle):
        parts = [(blank["size"], len(array)), (blank["row"], array)]
    dirty = sum(np.count_nonzero(tensor) for tensor, _ in parts)
    for tensor, value in parts:
        tensor[:] = value
    return dirty
