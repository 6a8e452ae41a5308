"""The quick ways to encode a message give what the general one does."""

import random

import ml_dtypes
import numpy as np
import pytest

import tensorlib as tl
from tensorlib._client.channels.messages import _encode_planned, encode
from tensorlib._core.payload import Payload
from tensorlib._ingest import plan

DTYPES = ["u1", "?", "<f4", ">f4", "c16", "M8[s]", ml_dtypes.bfloat16]
PLAIN = [0, -129, 2**70, 0.5, float("nan"), True, None, "text", "x" * 17_000, np.float64(2), [1]]


def some_array(rng):
    shape = [rng.choice((1, 2, 3, 50)) for _ in range(rng.randrange(3))]
    array = np.asarray(np.random.default_rng(rng.randrange(9)).integers(0, 99, shape))
    array = array.astype(rng.choice(DTYPES), order=rng.choice("CF"))
    return array[::-2] if shape and rng.random() < 0.3 else array


def some_dict(rng):
    members = [some_array(rng) for _ in range(rng.randrange(4))]
    if members and rng.random() < 0.3:  # tied
        members.append(rng.choice((members[0], members[0].view(), members[0].T)))
    members += rng.sample(PLAIN, rng.randrange(3))
    rng.shuffle(members)
    return {rng.choice((f"é{i}",) * 9 + (i,)): member for i, member in enumerate(members)}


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
