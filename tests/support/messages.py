"""Random values to send."""

import ml_dtypes
import numpy as np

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
