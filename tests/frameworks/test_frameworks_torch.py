"""What is particular to torch."""

import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pytest
from support import address, run_python
from support.frameworks import VIEWS, apart, installed, pointer, same, sample, values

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


@apart
def test_torch_loads_a_state_dict_as_it_would_directly(store):
    import io

    import torch

    class Versioned(torch.nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, local_metadata, *others):
            self.loaded_version = local_metadata.get("version")
            super()._load_from_state_dict(state, prefix, local_metadata, *others)

    def build():
        return torch.nn.Sequential(Versioned(2, 2), torch.nn.utils.spectral_norm(Versioned(2, 2)))

    saved = build().state_dict()
    run, file = store.share({"model": saved}), io.BytesIO()
    torch.save(run.torch(), file)
    file.seek(0)
    for state in (
        run["model"].torch(),
        store.share(run.torch()).torch(copy=True)["model"],
        torch.load(file, weights_only=True)["model"],
    ):
        assert state._metadata == saved._metadata
        model = build()
        model.load_state_dict(state)
        assert [layer.loaded_version for layer in model] == [3, 3]
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)


@apart
def test_torch_writes_to_a_writable_view_reach_the_store_or_raise(store):
    import copy
    import pickle

    import torch

    tensor = store.share(np.arange(4, dtype="f4"), mutable=True)
    backwards = tensor[::-1].torch()
    for write in (
        lambda x: x.add_(1),
        lambda x: x.__setitem__(0, 9),
        lambda x: x[1:].zero_(),
        lambda x: x.split(2)[0].data.zero_(),
        lambda x: torch.ones(4, out=x),
        lambda x: torch._foreach_zero_([x]),
        lambda x: x.numpy().fill(9),
    ):
        for inference in (False, True):
            with torch.inference_mode(inference):
                for exported in (backwards, tensor[::-1].torch()):
                    with pytest.raises(ValueError, match=r"copy=True|read-only"):
                        write(exported)
    assert backwards.tolist() == store.share(backwards).tolist() == [3, 2, 1, 0]
    torch.nn.Linear(4, 1)(backwards).backward()
    for own in (
        backwards * 1,
        copy.deepcopy(backwards),
        pickle.loads(pickle.dumps(backwards)),
        tensor[::-1].torch(copy=True),
        torch.from_dlpack(tensor[::-1], copy=True),
    ):
        assert type(own) is torch.Tensor and own.add_(1).tolist() == [4, 3, 2, 1]
    plain = torch.tensor([3.0, 2, 1, 0])
    for show in (str, repr, format, lambda x: f"{x[0]:.2f} {x[0]}"):
        assert show(backwards) == show(plain)
    for view in (tensor[::-1], tensor.copy()[::-1]):
        for convert in (torch.tensor, partial(torch.asarray, copy=True), torch.from_dlpack):
            with pytest.warns(RuntimeWarning, match="will not reach") as caught:
                assert convert(view).tolist() == [3, 2, 1, 0]
            assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            assert torch.tensor(view.copy()).tolist() == [3, 2, 1, 0]
    torch.from_dlpack(tensor[1:].__dlpack__()).fill_(7)
    assert tensor.tolist() == [0, 7, 7, 7]


@apart
def test_torch_collates_tensors_and_bundles_as_it_does_arrays(store):
    import torch
    from torch.utils.data import default_collate

    array = np.arange(12, dtype="i2").reshape(4, 3)
    tensor = store.share(array, mutable=True)
    item = {"x": array, "inner": {"y": [array[0, 0], 2.5]}, "label": 3}
    for ours, theirs in [
        (list(tensor), list(array)),
        (list(tensor[0]), list(array[0])),
        ([tensor[::-1], array], [array[::-1].copy(), array]),
        ([(row, row[0]) for row in tensor], [(row, row[0]) for row in array]),
        ([store.share(item)] * 2, [item] * 2),
    ]:
        torch.testing.assert_close(default_collate(ours), default_collate(theirs), rtol=0, atol=0)


@apart
def test_torch_loads_the_rows_of_a_table_as_they_are(store):
    import torch
    from torch.utils.data import DataLoader

    names = [
        "bool",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "complex64",
    ]
    table = {name: torch.arange(4).to(getattr(torch, name)) for name in names}
    table["inner"] = {"image": torch.arange(24.0).reshape(4, 2, 3)}
    paths = ["a", "b", "c", "d"]
    rows = store.share(table | {"path": tl.column(paths), "fixed": np.array(paths)}).rows
    for method in (None, "fork", "spawn"):
        workers = {"num_workers": 1, "multiprocessing_context": method} if method else {}
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of fork
            (batch,) = DataLoader(rows, batch_size=4, **workers)
        assert batch.pop("path") == batch.pop("fixed") == paths
        assert repr(batch) == repr(table)


LOADER = """
import {}

if __name__ == "__main__":
    rows = tensorlib.connect(sys.argv[1]).share(np.arange(8).reshape(4, 2))
    for method in sys.argv[2:]:
        loader = torch.utils.data.DataLoader(rows, 2, num_workers=1, multiprocessing_context=method)
        print([batch.tolist() for batch in loader])
"""


@pytest.mark.parametrize("first", ["tensorlib, torch", "torch, tensorlib"])
def test_a_tensor_is_a_dataset_whichever_is_imported_first(store, tmp_path, first):
    installed("torch")
    program = tmp_path / "loader.py"
    program.write_text(LOADER.format(f"sys, numpy as np, {first}"))
    command = [sys.executable, program, store.path, "fork", "spawn"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed == "[[[0, 1], [2, 3]], [[4, 5], [6, 7]]]\n" * 2


def test_a_tensordict_is_stored_as_a_bundle(store):
    installed("tensordict")
    code = """
        import torch
        from tensordict import TensorDict, lazy_stack
        store = tl.connect(sys.argv[1])
        members = {"a": torch.ones(4, 2), "n": {"b": torch.arange(4)}, "task": "push"}
        for batch_size in ([], [4]):
            value = TensorDict(members, batch_size)
            for bundle in (store.share(value), store.share({"steps": [value]})["steps"][0]):
                assert (list(bundle), bundle["task"]) == (list(members), "push")
                assert bundle["n"]["b"].tolist() == [0, 1, 2, 3]
        assert store.share(lazy_stack([value, value]))["a"].shape == (2, 4, 2)
        rows = TensorDict({"a": torch.zeros(2_000_000, dtype=torch.uint8)}, [2_000_000])
        print(store.share(rows).nbytes)
    """
    assert run_python(code, store.path) == "2000000"


@apart
def test_torch_encoders_and_decoders_are_exact_and_shared(store):
    installed("transformers")
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    tokens = torch.tensor([[101, 2023, 2003, 102]])
    for loader, name in [
        (AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
        (AutoModelForCausalLM, "distilbert/distilgpt2"),
    ]:
        private = loader.from_pretrained(name)
        bundle, config = store.share(private.state_dict()), AutoConfig.from_pretrained(name)
        shared = type(private).from_pretrained(None, config=config, state_dict=bundle.torch())
        assert torch.equal(shared(tokens)[0], private(tokens)[0])
        places = {key: parameter.data_ptr() for key, parameter in shared.named_parameters()}
        assert places == {
            key: address(bundle[key].numpy()) for key, _ in private.named_parameters()
        }


@apart
def test_torch_variants_of_a_model_take_one_copy_and_their_own_layers(store):
    installed("transformers")
    import torch
    from transformers import AutoModelForCausalLM

    tokens, key = torch.tensor([[101, 2023, 2003]]), "transformer.h.5.attn.c_proj.weight"
    private = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    state = private.state_dict()
    layers = [state[key] * (1 + i / 10) for i in range(10)]

    def used():
        stats = store.stats()
        return stats.stored + stats.linked

    start = used()
    store.put("live", state)
    one, live = used() - start, store.get("live")
    for i, layer in enumerate(layers):
        store.link(f"variant/{i}", {**live, key: layer})
    more = used() - start - one
    assert 10 * layer.nbytes < more < 10.2 * layer.nbytes
    print(f"the model {one / 2**20:.1f} MiB, ten variants {more / 2**20:.1f} MiB more")

    shared = type(private).from_pretrained(None, config=private.config, state_dict=live.torch())
    outputs = []
    for i in (7, 2):
        store.link("live", store.get(f"variant/{i}"))
        live = live.latest()
        shared.load_state_dict(live.torch(), assign=True)
        state[key].copy_(layers[i])
        outputs.append(shared(tokens)[0])
        assert torch.equal(outputs[-1], private(tokens)[0])
        tied = shared.lm_head.weight.data_ptr(), shared.transformer.wte.weight.data_ptr()
        assert set(tied) == {address(live["lm_head.weight"].numpy())}
    assert not torch.equal(*outputs) and used() - start - one - more < 64 * 1024
