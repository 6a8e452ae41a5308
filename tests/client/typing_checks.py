"""What type checkers make of a store. This file is checked, and never run.

A line that must be refused carries an ignore comment, and both mypy and pyright report such a
comment where it is not needed.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from pathlib import Path
from typing import Any, assert_type

import numpy as np

import tensorlib as tl


async def misspellings_are_refused(store: tl.Store, handle: tl.Handle) -> None:
    store.get("x").nunpy()  # type: ignore[union-attr]
    (await store.get_async("x")).nunpy()  # type: ignore[union-attr]
    store.attach(handle).nunpy()  # type: ignore[union-attr]
    tl.attach(handle).nunpy()  # type: ignore[union-attr]
    store.share([1]).nunpy()  # type: ignore[union-attr]
    store.get_or_put("x", list).nunpy()  # type: ignore[union-attr]
    store.queue("q").get().nunpy()  # type: ignore[union-attr]
    (await store.queue("q").get_async()).nunpy()  # type: ignore[union-attr]
    store.channel("c").subscribe().receive().nunpy()  # type: ignore[union-attr]
    store.get("x", kind=tl.Tensor).keys()  # type: ignore[attr-defined]
    store.get("x", kind=int)  # type: ignore[type-var]


def wrong_options_are_refused(store: tl.Store) -> None:
    store.put("x", 1, tll=3)  # type: ignore[call-arg]
    store.create("x", 3, "uint8", tll=3)  # type: ignore[call-overload]
    store.create("x", 3, "uint8", ttl="3")  # type: ignore[call-overload]
    store.load("x", "x.npy", tll=3)  # type: ignore[call-arg]
    store.pull("http://node-1", "x", tll=3)  # type: ignore[call-arg]
    store.get_or_put("x", list, tll=3)  # type: ignore[call-overload]


async def a_kind_gives_the_exact_type(store: tl.Store, handle: tl.Handle) -> None:
    assert_type(store.get("x", kind=tl.Tensor), tl.Tensor)
    assert_type(store.get("x", copy=True, kind=tl.Column), tl.Column)
    assert_type(store.get("x", timeout=None, writable=True, kind=tl.Bundle), tl.Bundle)
    assert_type(await store.get_async("x", kind=tl.Tensor), tl.Tensor)
    assert_type(store.attach(handle, kind=tl.Bundle), tl.Bundle)
    assert_type(tl.attach(str(handle), kind=tl.Tensor), tl.Tensor)
    assert_type(store.share([1], kind=tl.Tensor), tl.Tensor)
    assert_type(store.get_or_put("x", dict, kind=tl.Bundle, ttl=3), tl.Bundle)
    assert_type(store.queue("q").get(timeout=1, kind=tl.Tensor), tl.Tensor)
    assert_type(await store.queue("q").get_async(kind=tl.Bundle), tl.Bundle)
    subscription = store.channel("c").subscribe(lossy=True)
    assert_type(subscription.receive(newest=True, kind=tl.Tensor), tl.Tensor)
    assert_type(await subscription.receive_async(1, kind=tl.Bundle), tl.Bundle)


async def the_other_results_are_public_classes() -> None:
    assert_type(tl.connect(Path("store"), wait=None), tl.Store)
    with tl.temporary_store(capacity="1GiB") as store:
        assert_type(store.get("x"), tl.Value)
        assert_type(store.put("x", 1, ttl=3), tl.Handle)
        assert_type(store.load("x", Path("x.npy"), replace=False, if_version=None), tl.Handle)
        assert_type(store.create("x", (2, 3), np.uint8, evictable=True), tl.Draft)
        assert_type(store.create("x", {"a": (3, "uint8")}, ttl=1).tensor, tl.Bundle)
        assert_type(store.queue("q", 2), tl.Queue)
        assert_type(store.info("x"), tl.Info)
        assert_type(store.list(), list[str])
        assert_type(store.stats(), tl.Stats)
        with store.create("x", 3, "uint8", mutable=True) as tensor, store.watch() as watch:
            assert_type(tensor, tl.Tensor)
            assert_type(watch, tl.Watch)
            assert_type(next(watch), tl.Event)
            assert_type(await anext(watch), tl.Event)


async def streams_give_values(store: tl.Store) -> None:
    assert_type(await store.queue("q").put_async([1], timeout=1, metadata={"k": 1}), None)
    assert_type(await store.queue("q").get_async(), tl.Value)
    channel = assert_type(store.channel("c", depth=4), tl.Channel)
    assert_type(channel.send([1], metadata={"k": 1}, timeout=1), None)
    assert_type(await channel.send_async([1]), None)
    loan = assert_type(channel.loan({"image": ((2, 2), "uint8")}), tl.Loan)
    assert_type(loan.tensor, tl.Value)
    with channel.loan((2, 2), np.uint8) as frame, channel.subscribe("workers") as workers:
        frame.numpy()[:] = 1
        assert_type(workers, tl.Subscription)
        assert_type(next(workers), tl.Value)
        assert_type(await anext(workers), tl.Value)
        assert_type(workers.receive_many(4, wait=0.1), list[tl.Value])
        assert_type(await workers.receive_many_async(4), list[tl.Value])
        with assert_type(workers.claim(), tl.Claim[tl.Value]) as message:
            assert_type(message, tl.Value)
        assert_type(workers.claim(kind=tl.Tensor), tl.Claim[tl.Tensor])
        async with workers.claim_many(4, wait=0.1) as batch:
            assert_type(batch, list[tl.Value])


def programs_for_release_1_pass(store: tl.Store, options: dict[str, Any]) -> tl.Tensor:
    weights: tl.Bundle = store.get("model")
    print(weights["w"].torch(), store.get("model")["layers"][0], store.get("x")[1:].shape)
    print(np.asarray(store.get("x")).sum(), store.queue("q").get().metadata["camera"])
    store.create("x", 3, "uint8", **options).seal()
    store.get_or_put("x", lambda: np.ones(3), **options).numpy()
    return store.get("x")
