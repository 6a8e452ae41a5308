"""What is particular to torch."""

import numpy as np
import pytest
from framework_support import VIEWS, apart, pointer, same, sample, values
from support import address

import tensorlib as tl

pytestmark = pytest.mark.usefixtures("framework_processes")


@apart
def test_torch_from_dlpack_takes_any_view(store):
    import torch

    array = np.arange(64, dtype=np.float32).reshape(4, 16)
    for take, sharers in VIEWS.values():
        view = take(store.share(array))
        result = torch.from_dlpack(view)
        same(values(result), np.asarray(take(array)))
        assert (pointer(result) == address(view.numpy())) == ("torch" in sharers)
        assert pointer(torch.from_dlpack(view, copy=True)) != address(view.numpy())
    with pytest.raises(BufferError):
        torch.from_dlpack(store.share(array)[::-1], copy=False)
    with pytest.raises((BufferError, RuntimeError)):
        torch.from_dlpack(store.share(sample("float8_e3m4")))


@apart
def test_torch_operands_give_what_they_do_with_an_array(store):
    import torch

    ours, theirs = store.share(np.arange(3), mutable=True), torch.tensor([0, 9, 2])
    for mask in (ours == theirs, theirs == ours):
        assert (mask.dtype, mask.tolist()) == (torch.bool, [True, False, True])
    assert (theirs + ours).tolist() == [0, 10, 4]


@apart
def test_torch_writes_to_a_sealed_tensor_stay_private(store):
    import torch

    store.put("t", np.ones(1 << 20, np.float32))
    for export in (tl.Tensor.torch, torch.from_dlpack):
        assert export(store.get("t")).add_(1).min() == 2
        assert store.get("t").numpy().max() == 1


@apart
def test_torch_writes_reach_drafts_and_mutable_tensors(store):
    with store.create("t", 4, "float32", mutable=True) as draft:
        draft.torch().fill_(2)
    store.get("t", writable=True).torch().add_(1)
    assert store.get("t").tolist() == [3] * 4


@apart
def test_torch_copies_elements_that_are_not_aligned():
    tensor = tl.from_buffer(memoryview(bytearray(65))[1:], "float32")
    assert tensor.torch().data_ptr() % 4 == 0
    with pytest.raises(tl.CopyRequired):
        tensor.torch(copy=False)


@apart
def test_torch_parameters_and_lazy_signs_keep_their_values(store):
    import torch

    z = torch.tensor([1 + 2j, 3 - 4j])
    assert store.share(z.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert store.share(z.conj().imag).tolist() == [-2, 4]
    for lazy in (z.conj(), z.conj().imag):
        with pytest.raises(tl.CopyRequired):
            tl.from_dlpack(lazy)
    parameter = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    assert store.share(parameter).tolist() == [1, 1]
    assert store.share(parameter * 2).tolist() == [2, 2]
    assert address(tl.from_dlpack(parameter).numpy()) == parameter.data_ptr()
    assert store.share(torch.arange(3).expand(2, 3).T[::2]).tolist() == [[0, 0], [2, 2]]
    assert store.share([parameter, parameter]).tolist() == [[1, 1], [1, 1]]


@apart
def test_torch_tensors_with_no_dense_values_are_refused(store):
    import warnings

    import torch
    from torch._subclasses import FakeTensorMode

    warnings.simplefilter("ignore")
    freed, shrunk = torch.ones(1 << 20), torch.ones(1 << 20)
    freed.untyped_storage().resize_(0)  # as sharded training leaves its parameters
    shrunk.untyped_storage().resize_(64)
    with FakeTensorMode():
        fake = torch.ones(1000)
    cases = {
        "sparse": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "meta": torch.empty(3, device="meta"),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        "masked": torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])),
        "lazy": torch.nn.LazyLinear(3).weight,
        "complex32": torch.zeros(2, dtype=torch.complex32),
        "float4": torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "module": torch.nn.Linear(2, 2),
        "freed": freed,
        "shrunk": shrunk,
        "fake": fake,
    }
    for name, value in cases.items():
        with pytest.raises(tl.UnsupportedType, match=f"member '{name}'"):
            store.put("t", {name: value})
        with pytest.raises(tl.UnsupportedType):
            tl.from_dlpack(value)
    with pytest.raises(tl.UnsupportedType):
        torch.vmap(store.share)(torch.ones(2, 2))
    assert "t" not in store


@apart
def test_torch_cannot_move_memory_from_under_an_imported_tensor():
    import torch

    source = torch.ones(1 << 24)
    view = tl.from_dlpack(source)
    with pytest.raises(RuntimeError, match="resiz"):
        source.resize_(1 << 25)
    assert view.numpy().sum() == 1 << 24


@apart
def test_torch_models_and_optimizers_load_from_a_bundle(store):
    import torch

    def build():
        layers = [torch.nn.Embedding(8, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 8)]
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers)

    model, tokens = build(), torch.arange(8)
    optimizer = torch.optim.Adam(model.parameters())
    model(tokens).square().sum().backward()
    optimizer.step()
    store.put("run", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    run = store.get("run")
    with torch.device("meta"):
        shared = build()
    shared.load_state_dict(run["model"].torch(copy=False), assign=True)
    assert torch.equal(shared.eval()(tokens), model.eval()(tokens))
    where = address(run["model"]["0.weight"].numpy())
    assert shared[0].weight.data_ptr() == shared[2].weight.data_ptr() == where
    resumed = torch.optim.Adam(build().parameters())
    resumed.load_state_dict(run["optimizer"].torch(copy=True))
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])
