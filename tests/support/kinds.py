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
        return [row["row"][: row["size"]] for row in value.rows]
    return list(value) if isinstance(value, tl.Column) else [value.numpy()]


def array_in(value):
    pieces = pieces_in(value)
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
