"""Running tests of torch, JAX and TensorFlow, and reading their tensors.

Each runs in a process of its own: a mistake here aborts rather than raises, and their threads
would disturb the tests that fork.
"""

import functools
import importlib.util
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import tensorlib as tl
from support import address, unavailable
from tensorlib._core.dtype import numpy_dtype

FRAMEWORKS = ["torch", "jax", "tensorflow"]


_pools = {}


@pytest.fixture(scope="module")
def framework_processes():
    """Ends the processes that a module's tests started."""
    yield
    while _pools:
        _pools.popitem()[1].shutdown()


def _call(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except BaseException:
        return traceback.format_exc()


def installed(framework):
    if importlib.util.find_spec(framework) is None:
        unavailable(f"{framework} is not installed")


def apart(test):
    """Run in the process of the test's `framework` argument, or of the one in its name."""

    @functools.wraps(test)
    def run(**arguments):
        framework = arguments.get("framework") or test.__name__.split("_")[1]
        installed(framework)
        if framework not in _pools:
            _pools[framework] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            failure = (
                _pools[framework].submit(_call, test.__module__, test.__name__, arguments).result()
            )
        except BrokenProcessPool:
            del _pools[framework]
            failure = "the process aborted"
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


def pointer(value):
    """Where the framework itself says that the values are."""
    if hasattr(value, "data_ptr"):
        return value.data_ptr()
    if hasattr(value, "unsafe_buffer_pointer"):
        return value.unsafe_buffer_pointer()
    import tensorflow as tf

    return address(tf.reshape(value, [-1])._numpy())  # a 0-d one would give a scalar


def values(value):
    """The values as the framework itself gives them, without DLPack."""
    if not hasattr(value, "data_ptr"):
        return np.asarray(value)
    import torch

    dtype = numpy_dtype(str(value.dtype).removeprefix("torch."))
    bits = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return bits.view(torch.uint8).numpy().view(dtype).reshape(value.shape)


def native(framework, array):
    """A tensor that the framework made, in its own memory."""
    module = importlib.import_module(framework)
    if framework == "torch":
        bits = module.tensor(array.reshape(-1).view(np.uint8))
        return bits.view(getattr(module, array.dtype.name)).reshape(array.shape)
    return module.numpy.array(array) if framework == "jax" else module.constant(array)


def same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def sample(name):
    return (np.arange(1, 13).reshape(3, 4) % 5).astype(numpy_dtype(name))


# A view of a (4, 16) float32 tensor, whose rows are 64 bytes, and who can share it.
VIEWS = {
    "whole": (lambda t: t, FRAMEWORKS),
    "rows": (lambda t: t[1:3], FRAMEWORKS),
    "0-d": (lambda t: t[1, 0, ...], FRAMEWORKS),
    "odd stride on a unit axis": (lambda t: t[1:2:3, None], FRAMEWORKS),
    "negative stride on a unit axis": (lambda t: t[2:1:-1], FRAMEWORKS),
    "column-major": (lambda t: t.T, ["torch", "jax"]),
    "permuted": (lambda t: t.reshape(4, 2, 8).transpose(1, 2, 0), ["torch", "jax"]),
    "unaligned": (lambda t: t[0, 1:], ["torch"]),
    "unaligned 0-d": (lambda t: t[0, 1, ...], ["torch"]),
    "gaps": (lambda t: t[:, ::2], ["torch"]),
    "padded rows": (lambda t: t[:, :15], ["torch"]),
    "zero stride": (lambda t: tl.from_dlpack(t[0]).broadcast_to((3, 16)), ["torch"]),
    "backwards": (lambda t: t[::-1], []),
    "backwards columns": (lambda t: t[:, ::-3], []),
}
