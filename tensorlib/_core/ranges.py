"""Keeping the labels of some rows of a frame whose index is a range.

pandas records only the start, stop and step of such an index. Some of the rows would be numbered
anew, and all of them in another order would get each other's labels.
"""

import json
from itertools import count
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from .dtype import Array, import_pyarrow
from .tables import Field, Table, encode_schema


class _Range(msgspec.Struct):
    start: int
    stop: int
    step: int
    name: Any = None


def with_labels(table: Table, rows: range | Array, length: int) -> Table:
    """`table` has those rows of `length`. Each range becomes a column, unless it only counts."""
    pa, description = import_pyarrow(), table.description
    schema = description.arrow_schema()
    try:
        note = schema.pandas_metadata
        levels, columns = list(note["index_columns"]), list(note["columns"])
        ranges = {i: msgspec.convert(x, _Range) for i, x in enumerate(levels) if type(x) is dict}
        fits = all(len(range(r.start, r.stop, r.step)) == length for r in ranges.values())
        np.array([(r.start, r.stop, r.step) for r in ranges.values()], np.int64)  # or too large
    except (TypeError, ValueError, LookupError, OverflowError, RecursionError, msgspec.DecodeError):
        return table  # pandas did not write it
    if not (ranges and fits) or (len(levels) == 1 and ranges[0] == _Range(0, length, 1)):
        return table
    for i, level in ranges.items():
        spare = (f"__index_level_{n}__" for n in count(i))
        is_free = isinstance(level.name, str) and level.name not in schema.names
        levels[i] = level.name if is_free else next(n for n in spare if n not in schema.names)
        schema = schema.append(pa.field(levels[i], pa.int64()))
        types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        columns.append({"name": level.name, "field_name": levels[i], **types})
    text = json.dumps(note | {"index_columns": levels, "columns": columns})
    schema = schema.with_metadata(schema.metadata | {b"pandas": text.encode()})
    if frame := description.frame:
        frame = replace(frame, index=replace(frame.index, levels=[None] * len(levels)))
    fields = description.fields + [Field(None, True, recipe=["numpy"])] * len(ranges)
    description = replace(description, schema=encode_schema(schema), fields=fields, frame=frame)
    numbers = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
    labels = [level.start + level.step * numbers for level in ranges.values()]
    return Table(table, description, table.hidden + labels)
