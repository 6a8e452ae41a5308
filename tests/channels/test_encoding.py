"""The quick ways to encode a message give what the general one does."""

import random

import numpy as np
import pytest
from support.messages import some_array, some_dict

import tensorlib as tl
from tensorlib._client.channels.messages import _encode_planned, encode
from tensorlib._core.payload import Payload
from tensorlib._ingest import plan


def contents(encoded):
    if not isinstance(encoded, Payload):
        return encoded
    parts = [(entry, part.tobytes()) for entry, part in encoded.parts if hasattr(part, "tobytes")]
    return encoded.manifest, encoded.data_size, parts


def test_the_bytes_are_those_of_the_general_plan():
    rng = random.Random(0)
    for _ in range(600):
        value = rng.choice((some_array, some_dict))(rng)
        for metadata in (None, {"step": rng.random()}):
            expected = _encode_planned(plan(value, metadata))
            assert contents(encode(value, metadata)) == contents(expected)


@pytest.mark.parametrize(
    ("value", "metadata"),
    [
        ({"a": np.ones(2, np.longdouble)}, None),
        ({"a": 1 << 5000}, None),
        ({"\ud800": 1}, None),
        ({1.5: 1}, None),
        (np.ones(2), {"a": float("inf")}),
        ({"a": np.ones(2)}, [1]),
    ],
)
def test_the_errors_are_those_of_the_general_plan(value, metadata):
    with pytest.raises(tl.TensorlibError) as expected:
        plan(value, metadata)
    with pytest.raises(type(expected.value)) as found:
        encode(value, metadata)
    assert str(found.value) == str(expected.value)
