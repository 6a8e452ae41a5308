"""A state dict's ``_metadata``, which tells torch the version of each module."""

import copy
import pickle
from collections import OrderedDict
from types import MappingProxyType

import msgspec
import numpy as np
import pytest
from support import comparable

import tensorlib as tl
from tensorlib._core import limits
from tensorlib._formats.structure import flatten
from tensorlib._ingest import plan
from tensorlib._stored import to_arrays

VERSIONS = {"": {"version": 1}, "norm": {"version": 2, "spectral_norm": {"weight.version": 1}}}


def state_dict(metadata=VERSIONS):
    result = OrderedDict(w=np.arange(3, dtype="u1"))
    result._metadata = metadata
    return result


def checkpoint():
    return {"model": state_dict(), "ema": [{7: state_dict({})}], "optimizer": {"step": 3}}


def check(found):
    assert comparable(found) == comparable(checkpoint())
    assert (found["model"]._metadata, found["ema"][0][7]._metadata) == (VERSIONS, {})
    assert type(found) is type(found["optimizer"]) is type(found["ema"][0]) is dict


def test_it_is_kept_at_any_depth_on_every_way_through_the_store(store):
    store.put("run", checkpoint())
    run, queue = store.get("run"), store.queue("state dicts")
    queue.put(checkpoint())
    for bundle in (
        run,
        queue.get(),
        store.share(checkpoint()),
        store.get_or_put("other", checkpoint),
        pickle.loads(pickle.dumps(run)),
        store.share(run),
        store.share({"moved": dict(run)})["moved"],
    ):
        assert bundle.metadata == {}
        check(to_arrays(bundle))
    inner = run["model"]
    for bundle in (tl.attach(str(inner.handle)), store.share(inner), store.share(state_dict())):
        assert (list(bundle), to_arrays(bundle)._metadata) == (["w"], VERSIONS)


@pytest.mark.parametrize("suffix", ["safetensors", "safetensors.index.json", "npz", "parquet"])
def test_it_is_kept_in_a_file(store, tmp_path, suffix):
    path = tmp_path / f"saved.{suffix}"

    def saved_and_loaded(value):
        store.put("saved", value)
        store.save("saved", path)
        loaded = store.attach(store.load("loaded", path))
        assert loaded.metadata == {}
        return to_arrays(loaded)

    check(saved_and_loaded(checkpoint()))
    assert saved_and_loaded(state_dict())._metadata == VERSIONS


def test_only_torch_gets_anything_but_plain_dicts(store):
    """JAX takes an OrderedDict and a dict for different trees."""
    bundle = store.share(checkpoint())
    for found in (bundle.numpy(), bundle.numpy(copy=True), bundle.arrow(), copy.deepcopy(bundle)):
        assert type(found["model"]) is type(found["ema"][0][7]) is dict


def test_it_is_kept_in_a_download(store, http):
    store.put("run", checkpoint())
    http.put("/v1/tensors/again", content=http.get("/v1/data/run").content).raise_for_status()
    check(to_arrays(store.get("again")))


def test_its_place_in_a_files_note_is_frozen():
    _, texts = flatten(state_dict({"": {"version": 2}}), {})
    assert texts == {"tensorlib": '{"module_metadata": {"[]": {"": {"version": 2}}}}'}


def test_each_result_has_its_own(store):
    bundle = store.share(state_dict())
    to_arrays(bundle)._metadata[""]["assign_to_params_buffers"] = True  # as load_state_dict does
    assert to_arrays(bundle)._metadata == VERSIONS


def test_other_attributes_of_that_name_are_not_taken(store):
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    for value in (Attributes(_metadata={"a": 1}), state_dict("text"), MappingProxyType({"a": 1})):
        assert type(to_arrays(store.share(value))) is dict


@pytest.mark.parametrize(
    "metadata", [{"": {"dtype": np.dtype("f4")}}, {"": ["x" * limits.MIB] * 100_000}]
)
def test_one_that_cannot_be_stored_is_left_out_with_a_warning(store, metadata):
    with pytest.warns(RuntimeWarning, match="_metadata of member 'model'") as caught:
        bundle = store.share({"model": state_dict(metadata)})
    assert caught[0].filename == __file__
    assert type(to_arrays(bundle["model"])) is dict and bundle["model"]["w"].tolist() == [0, 1, 2]


def test_it_is_served_as_json_within_the_limit(store, http):
    large = state_dict()
    large["w"] = np.zeros(limits.JSON_VALUES + 1, "u1")
    store.put("run", checkpoint())
    store.put("large", large)
    assert http.get("/v1/data/run?format=json").json()["model"]["w"]["data"] == [0, 1, 2]
    assert http.get("/v1/data/large?format=json").status_code == 413


MANIFEST = bytes.fromhex(
    "969194a575696e7438910300c281a56d6f64656c81a17700c400a3637075c081a95b22"
    "6d6f64656c225dc4127b22223a7b2276657273696f6e223a327d7d"
)


def test_its_place_in_the_manifest_is_frozen():
    assert plan({"model": state_dict({"": {"version": 2}})}).manifest == MANIFEST

    class Release1(msgspec.Struct, array_like=True):
        entries: list
        tree: dict
        metadata: bytes
        device: str
        origin: None

    assert msgspec.msgpack.decode(MANIFEST, type=Release1).tree == {"model": {"w": 0}}
    assert msgspec.msgpack.decode(MANIFEST)[5] == {'["model"]': b'{"":{"version":2}}'}
