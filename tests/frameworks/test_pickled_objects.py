"""Pickled objects of real libraries: where their memory lies, and that they still work."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
from support import KIB, MIB, address, is_in_store, need, run_python
from support.frameworks import apart, installed

import tensorlib as tl

pytestmark = pytest.mark.usefixtures("framework_processes")


def through(store, value):
    return store.share(tl.pickled(value)).unpickle()


def all_shared(tensors, store):
    return all(is_in_store(tensor.data_ptr(), store) for tensor in tensors)


def tiny_models():
    import torch
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    decoder = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True))
    return hf.BertModel(hf.BertConfig(**sizes)).eval(), decoder.bfloat16().eval()


def outputs(encoder, decoder):
    import torch

    words = torch.tensor([[3, 14, 15, 9]])
    encoded, decoded = (model(words, output_hidden_states=True) for model in (encoder, decoder))
    generated = decoder.generate(words, max_new_tokens=4, do_sample=False)
    return [encoded.pooler_output, *encoded.hidden_states, decoded.logits, generated]


def check_models(path):
    """In a process that has never built one, as that also changes transformers' globals."""
    import torch

    store = tl.connect(path)
    encoder, decoder = store.get("models").unpickle()
    found = outputs(encoder, decoder)
    expected = outputs(*tiny_models())
    assert len(found) == len(expected) == 6 and all(map(torch.equal, found, expected))
    for model in (encoder, decoder):
        assert dict(model.named_buffers()).keys() - model.state_dict().keys()
        assert all_shared([*model.parameters(), *model.buffers()], store) and not model.training
    assert decoder.lm_head.weight is decoder.model.embed_tokens.weight
    assert decoder.lm_head.weight.dtype == torch.bfloat16


def test_a_transformers_encoder_and_decoder_work_in_another_process(store):
    installed("torch")
    installed("transformers")
    code = """
        from test_pickled_objects import check_models, tiny_models
        from transformers import BertModel, LlamaForCausalLM  # once, for both processes
        if not os.fork():
            tl.connect(sys.argv[1]).put("models", tl.pickled(tiny_models()))
            os._exit(0)
        assert os.wait()[1] == 0
        check_models(sys.argv[1])
    """
    here = Path(__file__).parent
    run_python(code, store.path, env=os.environ | {"PYTHONPATH": f"{here}:{here.parent}"})


@apart
def test_torch_layouts_dtypes_and_ties_are_kept(store):
    import torch

    net = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    base = torch.arange(12.0).reshape(3, 4)
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex64
    tensors = [base, base.T, base[1], base[0].expand(5, 4), base.view(torch.int32), base[0, 0]]
    tensors += [base.to(dtype) for dtype in dtypes]
    tensors += [tensors[-1].conj(), tensors[-4][1:]]
    others = [base.to_sparse(), torch.empty(0, 3)]
    again, found, (sparse, empty) = through(store, (net, tensors, others))
    for mine, theirs in zip(found, tensors, strict=True):
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
        assert mine.tolist() == theirs.tolist()
    assert all_shared([*found, *again.parameters(), sparse.values()], store)
    assert len({tensor.untyped_storage().data_ptr() for tensor in found[:6]}) == 1
    assert found[-1].data_ptr() == found[-6].data_ptr() + 4
    assert again.weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(again(image := torch.rand(1, 3, 4, 4)), net(image))
    assert torch.equal(sparse.to_dense(), base) and empty.shape == (0, 3)


@apart
def test_torch_views_are_stored_without_the_rest_of_their_storage(store):
    import torch

    large = torch.arange(MIB).reshape(1024, 1024).float()
    row = large[5]
    row.note = "kept"
    stored = store.share(tl.pickled([row, large[5], torch.nn.Parameter(large[:, 7]), large[:0]]))
    first, second, column, empty = stored.unpickle()
    assert stored.nbytes < 10 * KIB and all_shared([first, column], store)
    assert torch.equal(first, row) and torch.equal(column, large[:, 7]) and column.requires_grad
    assert (first.note, first.data_ptr(), empty.shape) == ("kept", second.data_ptr(), (0, 1024))
    assert tl.pickled(large[:0]).nbytes < KIB
    first, whole = through(store, [row, large])
    assert first.data_ptr() == whole[5].data_ptr()


@apart
def test_torch_training_changes_only_its_own_copy(store):
    import torch

    stored = store.share(tl.pickled(net := torch.nn.Linear(4, 2)))
    trained, other = stored.unpickle(), stored.unpickle()
    trained(torch.ones(4)).sum().backward()
    torch.optim.SGD(trained.parameters(), lr=1).step()
    assert torch.equal(trained.weight, net.weight - 1)
    strict = tl.connect(store.path, copy_on_write=False).attach(stored.handle).unpickle()
    for each in (other, stored.unpickle(), strict, copy.deepcopy(stored).unpickle()):
        assert torch.equal(each(torch.ones(4)), net(torch.ones(4)))
    assert all_shared([other.weight, strict.weight], store)


@apart
def test_torch_tensors_with_no_values_are_refused(store):
    import torch

    freed, resized = torch.ones(MIB), torch.ones(MIB)
    freed.untyped_storage().resize_(0)
    for value in (freed, torch.nn.Linear(2, 2, device="meta")):
        with pytest.raises(tl.UnsupportedType, match="load the weights first"):
            tl.pickled(value)
    early = tl.pickled(resized)
    resized.resize_(2 * MIB)
    with pytest.raises(tl.InvalidInput, match=r"call tl\.pickled again"):
        store.put("p", early)
    assert store.list() == []


def test_scikit_learn_shares_its_arrays_but_copies_its_trees(store):
    neighbors, ensemble = need("sklearn.neighbors"), need("sklearn.ensemble")
    x = np.random.default_rng(0).random((200, 5))
    y = x.sum(axis=1) > 2.5
    models = neighbors.KNeighborsClassifier(), ensemble.RandomForestClassifier(3, random_state=0)
    nearest, forest = found = through(store, [model.fit(x, y) for model in models])
    for again, model in zip(found, models, strict=True):
        np.testing.assert_array_equal(again.predict_proba(x / 2), model.predict_proba(x / 2))
    assert is_in_store(address(nearest._fit_X), store)
    assert all(is_in_store(address(np.asarray(a)), store) for a in nearest._tree.get_arrays())
    assert not is_in_store(address(forest.estimators_[0].tree_.value), store)


def test_a_sparse_matrix_and_its_transpose_are_shared(store):
    sparse = need("scipy.sparse")
    dense = np.random.default_rng(0).integers(0, 3, (40, 30)).astype(float)
    rows, cells = through(store, [sparse.csr_array(dense), sparse.coo_matrix(dense)])
    np.testing.assert_array_equal([rows @ dense.T, cells @ dense.T], [dense @ dense.T] * 2)
    parts = rows.data, rows.indices, rows.indptr, rows.T.data, rows.T.indices, cells.data, cells.row
    assert all(is_in_store(address(part), store) for part in parts)


def test_a_data_frame_shares_its_numpy_and_arrow_columns(store):
    pd = need("pandas")
    frame = pd.DataFrame(
        {
            "x": [0.5, np.nan, 2.0],
            "y": [1.0, 2.0, 3.0],
            "when": pd.date_range("2024", periods=3),
            "kind": pd.Categorical(["a", "b", "a"]),
            "text": pd.array(["one", None, "three"], "string[pyarrow]"),
            "count": pd.array([1, None, 3], "int64[pyarrow]"),
            "things": [{1}, None, "mixed"],
        },
        index=[7, 8, 9],
    )
    stored = store.share(tl.pickled(frame))
    found = stored.unpickle()
    pd.testing.assert_frame_equal(found, frame)
    arrays = [found[name].to_numpy() for name in ("x", "y", "when")]
    pointers = [*map(address, arrays), address(found["kind"].array.codes)]
    pointers += [
        found[name].array.__arrow_array__().chunk(0).buffers()[-1].address
        for name in ("text", "count")
    ]
    assert all(is_in_store(pointer, store) for pointer in pointers)
    found.loc[7, ["x", "text"]] = [9.0, "nine"]
    pd.testing.assert_frame_equal(stored.unpickle(), frame)


def test_a_polars_frame_comes_back_as_a_copy(store):
    pl = need("polars")
    frame = pl.DataFrame({"x": np.arange(1000), "text": ["a", None] * 500})
    found = through(store, frame)
    assert found.equals(frame) and not is_in_store(address(found["x"].to_numpy()), store)
