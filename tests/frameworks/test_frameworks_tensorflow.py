"""What is particular to TensorFlow."""

import numpy as np
import pytest
from support import address
from support.frameworks import apart, pointer, same, sample

import tensorlib as tl

pytestmark = pytest.mark.usefixtures("framework_processes")


@apart
def test_tensorflow_variables_and_float8_are_put(store):
    import tensorflow as tf

    variable = tf.Variable([1.0, 2.0])
    view = tl.from_dlpack(variable)
    variable.assign_add([1.0, 1.0])
    assert store.share(variable).tolist() == [2, 3] and view.tolist() == [1, 2]
    same(store.share(tf.constant(sample("float8_e5m2"))).numpy(), sample("float8_e5m2"))


@apart
def test_tensorflow_values_that_are_not_tensors_are_refused(store):
    import tensorflow as tf

    cases = [
        tf.constant(["text"]),
        tf.Variable(["text"]),
        tf.ragged.constant([[1], [2, 3]]),
        tf.sparse.from_dense([0, 1]),
        tf.Variable(1).handle,
        tf.data.Dataset.range(3),
    ]
    with tf.Graph().as_default():
        cases.append(tf.constant([1.0]))
    for value in cases:
        for take in (store.share, tl.from_dlpack):
            with pytest.raises(tl.UnsupportedType):
                take(value)


@apart
def test_tensorflow_in_place_writes_stay_private(store):
    import tensorflow as tf

    store.put("t", np.ones((2, 16), np.float32))
    mine = store.get("t").tensorflow(copy=False)
    assert tf.raw_ops.InplaceAdd(x=mine, i=[0], v=tf.ones((1, 16))).numpy().max() == 2
    assert store.get("t").numpy().max() == 1


@apart
def test_tensorflow_given_a_raw_capsule_gets_a_copy_where_it_would_abort(store):
    import tensorflow as tf

    tensor = store.share(np.arange(32, dtype=np.float32))
    take = tf.experimental.dlpack.from_dlpack
    assert pointer(take(tensor.__dlpack__())) == address(tensor.numpy())
    assert (take(tensor[1:3].__dlpack__()) + 1).numpy().tolist() == [2, 3]
    with pytest.raises(tf.errors.InvalidArgumentError):
        take(tensor[::2].__dlpack__())


@apart
def test_tensorflow_reads_a_capsule_of_any_writable_view(store):
    import tensorflow as tf

    tensor = store.share(np.arange(4, dtype="f4"), mutable=True)
    for view in (tensor[::-1], tensor[1:]):
        found = tf.experimental.dlpack.from_dlpack(view.__dlpack__())
        assert found.numpy().tolist() == view.tolist()
