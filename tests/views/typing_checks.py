"""What type checkers make of tensors and bundles. This file is checked, and never run.

A line that must be refused carries an ignore comment, and both mypy and pyright report such a
comment where it is not needed.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true
# mypy: warn-unreachable

from collections.abc import Mapping
from typing import Any, Literal, assert_type

import numpy as np
from numpy.typing import ArrayLike

import tensorlib as tl
from tensorlib._value import Value


def wants(
    tensor: tl.Tensor, bundle: tl.Bundle, mapping: Mapping[str, Any], array: ArrayLike
) -> None: ...


def misspellings_are_refused(value: Value, tensor: tl.Tensor, bundle: tl.Bundle) -> None:
    value.nunpy()  # type: ignore[union-attr]
    value[1:, ::2].nunpy()  # type: ignore[union-attr]
    value.latest().nunpy()  # type: ignore[union-attr]
    value.numpy(cpy=True)  # type: ignore[call-arg]
    tensor.items()  # type: ignore[attr-defined]
    print(bundle.shape)  # type: ignore[attr-defined]


def a_value_serves_as_a_tensor(value: Value) -> tuple[int, ...]:
    print(value.numpy().sum(), value.T.reshape(-1).dtype, value[0].item(), value[..., None].ndim)
    print(value + 1, 2 * value, -value, value @ value, (value == 3).all(), (value < 3).any())
    print(float(value), int(value), len(value), 3 in value, np.asarray(value), np.sum(value))
    print(np.from_dlpack(value), [row.shape for row in value], {value: 1}, range(value))
    value[0] = 1
    shape = value.shape
    value += 1
    return shape


def a_value_serves_as_a_bundle(value: Value) -> None:
    print(value["w"].torch(), value.numpy()["w"], value.torch().items(), value["layers"][0]["w"])
    print(dict(value), {**value}, value.get("w"), "w" in value, [key.upper() for key in value])
    for key, member in value.items():
        print(key.upper(), member.shape)
    value["w"] += 1


def a_value_goes_where_either_is_wanted(value: Value) -> None:
    wants(value, value, value, value)
    kept = value
    kept = kept[1:]
    kept = np.asarray(kept)


def members_may_be_plain_values(bundle: tl.Bundle, value: Value) -> None:
    step: int = bundle["step"]
    done: bool = value["done"]
    mode: Literal["train", "eval"] = bundle["mode"]
    assert_type(bundle["w"], Any)  # no narrower type allows all of these
    bundle["layers"][1:].append(None)
    print(step, done, mode, bundle["name"].upper(), bundle["w"].shape)


def both_branches_are_reached(value: Value) -> None:
    if isinstance(value, tl.Tensor):
        print(value.shape, value.numpy().sum())
        value.items()  # type: ignore[attr-defined]
    else:
        print(value.keys())
    if isinstance(value, tl.Bundle):
        print(value["w"], value.numpy()["w"])
    else:
        print(value.shape)


def views_keep_their_type(tensor: tl.Tensor, bundle: tl.Bundle) -> None:
    assert_type(tensor[1:, ::2].T.reshape(-1).latest(), tl.Tensor)
    assert_type(tensor.numpy(), np.ndarray[Any, np.dtype[Any]])
    assert_type(tensor.handle, tl.Handle)
    assert_type(bundle.latest(), tl.Bundle)
    assert_type(bundle.torch(), dict[Any, Any])


def only_a_bundle_is_a_table(tensor: tl.Tensor, bundle: tl.Bundle, value: Value) -> None:
    print(bundle.table().schema, bundle.pandas().index, value.table(), value.pandas())
    tensor.table()  # type: ignore[attr-defined]
