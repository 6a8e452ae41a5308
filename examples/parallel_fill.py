"""Several processes fill one array in place: the distances between all pairs of points.

python examples/parallel_fill.py
"""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorlib as tl

COUNT, STEP = 4000, 250


def fill(out, rows, points):
    """All three arrive as handles. `out` is writable, as it is part of a draft."""
    np.abs(rows.numpy()[:, None] - points.numpy(), out=out.numpy())


def main():
    with tl.temporary_store() as store:
        points = store.share(np.exp(2j * np.pi * np.arange(COUNT) / COUNT))  # on the unit circle
        # The pool closes first, so that nobody can still write when the draft is sealed.
        with (
            store.create("distances", (COUNT, COUNT), "float64") as out,
            ProcessPoolExecutor(4) as pool,
        ):
            parts = [slice(first, first + STEP) for first in range(0, COUNT, STEP)]
            for job in [pool.submit(fill, out[part], points[part], points) for part in parts]:
                job.result()  # an error here aborts the draft
        distances = store.get("distances")
        print(f"mean distance {distances.numpy().mean():.5f}; in theory {4 / np.pi:.5f}")
        print(f"{distances.nbytes >> 20} MiB array, {store.stats().used >> 20} MiB in the store")


if __name__ == "__main__":
    main()
