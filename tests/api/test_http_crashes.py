"""kill -9 before each change to a file, while an HTTP client writes."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
from support import CRASHING, KIB, eventually, pattern
from support.requests import npy

VALUE = pattern(200 * KIB)


def crashed(service, step, path, **options):
    """Whether a POST has so many steps. If it has, the service is killed and started again."""
    arm = Path(service.path).with_name("arm")

    def set_step(number):
        arm.with_name("next").write_text(str(number))
        arm.with_name("next").rename(arm)

    set_step(step)
    with service.http() as http, suppress(httpx.TransportError):
        http.post(path, **options).raise_for_status()
        set_step(0)
        http.get("/healthz")  # it may have died as it cleaned up
        return False
    arm.unlink()
    service.restart()
    return True


def test_a_seal_that_is_cut_off_loses_no_write_and_can_be_repeated(serve):
    service = serve(http=True, command=CRASHING)
    new, sealing = (
        {"name": "x", "shape": [len(VALUE)], "dtype": "uint8"},
        {"metadata": {"a": "b" * 2000}},
    )
    for step in itertools.count(1):
        with service.http() as http:
            d = http.post("/v1/drafts", json=new).json()
            http.put(url := f"/v1/drafts/{d['id']}", content=npy(VALUE)).raise_for_status()
        # It is kept, so that the seal takes its longer way, through a copy.
        array = np.memmap(Path(d["store"], d["file"]), "u1", "r+", d["byte_offset"], len(VALUE))
        was_cut = crashed(service, step, url + "/seal", json=sealing)
        with service.http() as http, service.connect() as store:
            array[0], is_open = 0, "x" not in store
            http.post(url + "/seal", json=sealing).raise_for_status()
            array[1] = 0
            found = store.get("x")
            assert found.tolist() == [0 if is_open else VALUE[0], *VALUE[1:].tolist()], step
            assert found.metadata == sealing["metadata"]
            del array, found
            store.delete("x")
            eventually(lambda: store.stats().used == store.stats().pooled == service.object_bytes())
            assert not os.listdir(Path(service.path, "drafts"))
        if not was_cut:
            break
    assert step > 8
