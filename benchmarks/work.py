"""The work that every store does. A job takes a system's name, and measures it in a new store.

Every read ends in a NumPy array of which an element is read, since a mapping that is never touched
has not paid for its pages. Letting go of the array is timed too.
"""

import pickle
import resource
import timeit
from contextlib import contextmanager
from functools import partial
from itertools import count
from time import perf_counter

import numpy as np

from .systems import SYSTEMS
from .timing import FRAME, GIB, KIB, MIB, data, in_processes, in_turns, medians_of, read_all

NAMES = 100  # that small reads go round, so that remembering the last one gains nothing
MANY = 1000
BURST = 16  # frames
WRITERS = (1, 4, 16)


@contextmanager
def connected(name):
    with SYSTEMS[name]() as system:
        system.connect()
        yield system


def different(number, nbytes):
    first = data(nbytes)
    return [np.roll(first, i) for i in range(number)]


def check(found, arrays):
    for array, expected in zip(found, arrays, strict=True):
        assert isinstance(array, np.ndarray) and np.array_equal(array, expected)


def put_all(system, arrays):
    return [system.put(array, f"n{i}") for i, array in enumerate(arrays)]


def small_reads(arrays, **ways):
    """The time of one read in each way, which is a function and its argument for each array."""

    def read_each(read, keys):
        for key in keys:
            read(key)[0]

    for read, keys in ways.values():
        check(map(read, keys), arrays)
    times = in_turns(**{name: partial(read_each, *way) for name, way in ways.items()})
    return {name: time / len(arrays) for name, time in times.items()}


def get(name):
    arrays = different(NAMES, 4 * KIB)
    with connected(name) as system:
        keys = put_all(system, arrays)
        return small_reads(arrays, get=(system.get, keys), copy=(system.copy, keys))


def handles(name):
    import tensorlib as tl

    arrays = different(NAMES, 4 * KIB)
    with connected(name) as system:
        keys = put_all(system, arrays)
        found = [system.store.get(key).handle for key in keys]
        pickles = [pickle.dumps(system.store.get(key)[:4096]) for key in keys]
        return small_reads(
            arrays,
            get=(system.get, keys),
            attach=(lambda handle: tl.attach(handle).numpy(), found),
            text=(lambda handle: tl.attach(handle).numpy(), list(map(str, found))),
            unpickle=(lambda view: pickle.loads(view).numpy(), pickles),
        )


def get_large(name):
    with connected(name) as system:
        small, large = put_all(system, [data(4 * KIB), data(GIB)])
        return in_turns(small=lambda: system.get(small)[0], large=lambda: system.get(large)[0])


def touch(arrays):
    for array in arrays:
        array[0]


def get_many(name):
    """Also without the letting go, which for Plasma is a message for each object."""

    def sample():
        began = perf_counter()
        touch(found := system.get_many(keys))
        held = perf_counter() - began
        del found
        system.let_go()
        return held, perf_counter() - began

    # Python's mmap keeps a descriptor for each mapping.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    arrays = different(MANY, 16 * KIB)
    with connected(name) as system:
        keys = put_all(system, arrays)
        check(system.get_many(keys), arrays)
        check(system.copy_many(keys), arrays)
        # One after the other, or each would find its pages and its heap as the other left them.
        times = medians_of(sample, "held", "get")
        return times | in_turns(least=3, copy=lambda: touch(system.copy_many(keys)))


def get_dict(name):
    arrays = {f"layer.{i}.weight": array for i, array in enumerate(different(MANY, 16 * KIB))}
    with connected(name) as system:
        key = system.put_dict(arrays)
        assert list(system.get_dict(key)) == list(arrays)
        check(system.get_dict(key).values(), arrays.values())
        return in_turns(get=lambda: touch(system.get_dict(key).values()))


def get_and_read(name):
    array = data(256 * MIB)
    with connected(name) as system:
        key = system.put(array)
        assert read_all(system.get(key)) == read_all(array)
        return in_turns(least=5, get=lambda: read_all(system.get(key)))


def poll(name):
    with connected(name) as system:
        timer = timeit.Timer(system.poller(system.put(data(4 * KIB))))
        return in_turns(poll=partial(timer.timeit, 100))["poll"] / 100


# Each is written out in its loop, as a call around it would take a good part of its time.
OUR_SLICES = {
    "row": "x[i].numpy()",
    "block": "x[i : i + 16, ::2].numpy()",
    "member": "members['x'][i].numpy()",
    "torch": "x[i].torch()",
}
NUMPY_SLICES = {"row": "x[i]", "block": "x[i : i + 16, ::2]", "member": "members['x'][i]"}


def slices(name):
    def measure(expressions, x, members):
        names = {"x": x, "members": members, "array": array, "from_numpy": torch.from_numpy}
        names["rows"], calls = list(range(MANY)), {}
        for key, code in expressions.items():
            expected = array[7:23, ::2] if key == "block" else array[7]
            assert np.array_equal(eval(code, names | {"i": 7}), expected)
            timer = timeit.Timer(f"for i in rows: {code}", globals=names)
            calls[key] = partial(timer.timeit, 1)
        return {key: time / MANY for key, time in in_turns(0.03, **calls).items()}

    import torch

    array = np.arange(MANY * 256, dtype=np.float32).reshape(MANY, 256)
    if name == "NumPy":
        return measure(NUMPY_SLICES, array, {"x": array})
    if name == "torch":
        x = torch.from_numpy(array)
        return measure(NUMPY_SLICES | {"torch": "from_numpy(array[i])"}, x, {"x": x})
    with connected(name) as system:
        return measure(OUR_SLICES, *map(system.store.get, put_all(system, [array, {"x": array}])))


def put(name, nbytes):
    """The time of the put, and of the whole loop, which shows work that has only been put off."""

    def sample():
        began = perf_counter()
        key = system.put(array)
        took = perf_counter() - began
        assert system.get(key).item(-1) == last
        system.delete(key)
        return took, perf_counter() - began

    array = data(nbytes)
    last = array.item(-1)
    with connected(name) as system:
        key = system.put(array)
        check([system.get(key)], [array])
        system.delete(key)
        return medians_of(sample, "put", "loop")


def first_put(name):
    array = data(FRAME)
    with connected(name) as system:
        began = perf_counter()
        key = system.put(array)
        took = perf_counter() - began
        check([system.get(key)], [array])
    return took


def draft(name):
    def in_place(value):
        with system.store.create("a", array.shape, array.dtype) as tensor:
            tensor.numpy()[...] = value

    def by_copy(value):
        array[...] = value
        system.put(array)

    def loop(publish):
        """With no pause between frames, in which the service could wipe a file unnoticed."""
        for _ in range(BURST):
            publish(value := 1 + next(turns) % 255)
        assert system.get("a").item(-1) == value

    array, turns, times = data(FRAME), count(), {}
    for key, publish in (("draft", in_place), ("put", by_copy)):
        with connected(name) as system:  # or one would use the files that the other had made
            times |= in_turns(0.2, **{key: partial(loop, publish)})
    return {key: time / BURST for key, time in times.items()}


def links(name):
    def link(size):
        store.link(f"{size} link", views[size])

    def update(size):
        store.update(size, metadata={"turn": next(turns)})

    def rename(size):
        store.rename(*names[size])
        names[size].reverse()

    arrays, turns, times = {"small": data(4 * KIB), "large": data(GIB)}, count(), {}
    names = {size: [size, f"{size} renamed"] for size in arrays}
    with connected(name) as system:
        store = system.store
        views = {size: store.get(system.put(array, size))[1:] for size, array in arrays.items()}
        for edit in (link, update, rename):
            times |= in_turns(**{f"{edit.__name__} {size}": partial(edit, size) for size in arrays})
        for size, array in arrays.items():
            found = system.get(f"{size} link"), system.get(names[size][0])
            check([each[-KIB:] for each in found], [array[-KIB:]] * 2)
            assert store.get(names[size][0]).metadata
    return times


def writers(name):
    """For each number of writers, the time for a put in all of them together."""

    def write(barrier):
        system.connect()
        prefix = barrier.wait()
        system.put(array, f"{prefix}")
        barrier.wait()
        began, done = perf_counter(), 0
        while perf_counter() < began + 0.25:
            key = system.put(array, f"{prefix}-{done}")
            done += 1
        ended = perf_counter()
        check([system.get(key)], [array])
        barrier.wait()  # so that no process is being taken down while another writes
        return began, ended, done

    array, times = data(4 * KIB), {}
    for number in WRITERS:
        with SYSTEMS[name]() as system:
            began, ended, done = zip(*in_processes(number, write), strict=True)
        times[str(number)] = (max(ended) - min(began)) / sum(done)
    return times
