from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorlib as tl


def total(view):
    return int(view.numpy().sum())  # reads shared memory


if __name__ == "__main__":
    with tl.temporary_store() as store:  # or tl.connect(), for the store of `make run`
        store.put("table", np.arange(1_000_000).reshape(1000, 1000))  # the only copy
        table = store.get("table")
        with ProcessPoolExecutor(2) as pool:  # each view travels as a small handle
            print(list(pool.map(total, [table[:500], table[500:, ::2]])))
