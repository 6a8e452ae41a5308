"""Small uploads that stand for far more than a store or a machine holds."""

import io
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import MIB, children, eventually, memory_of, python
from test_files_tables import written

import tensorlib as tl
from tensorlib._core.specs import PickleSpec, encode_spec
from tensorlib._core.tables import Field
from tensorlib._formats import table_note
from tensorlib_service.api import ingest


def parquet(column, **options):
    """With no Arrow schema, so that a dictionary is read as all of its values."""
    file = io.BytesIO()
    options |= {"store_schema": False, "compression": "zstd", "write_statistics": False}
    pq.write_table(pa.table({"c": column}), file, **options)
    return file.getvalue()


def repeated(indices, size=MIB):
    words = pa.DictionaryArray.from_arrays(np.asarray(indices, "i4"), ["", "x" * size])
    return parquet(words, dictionary_pagesize_limit=2 * size)


def claiming_rows():
    """Thrift writes each count seven bits at a time. These get four more groups of them."""
    data = parquet(np.zeros(12345, "i1"))
    size = int.from_bytes(data[-8:-4], "little")
    footer = data[-8 - size : -8].replace(b"\xf2\xc0\x01", b"\xf2\xc0\x81\x80\x80\x80\x01")
    return data[: -8 - size] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def arrow(column):
    return written([pa.record_batch({"c": column})], "stream", allow_64bit=True)


def test_they_are_refused_and_the_service_goes_on(serve):
    nulls = pa.Array.from_buffers(pa.null(), 1 << 50, [None])
    runs = pa.RunEndEncodedArray.from_arrays([1 << 50], ["a"])
    cases = [
        (repeated(np.ones(1 << 20)), 507, "expands to"),  # a terabyte
        (repeated(np.arange(1 << 20) > 99_999), 413, "takes more memory"),  # which begins late
        (parquet(pa.nulls(17 * MIB, pa.string())), 507, "expands to"),
        (claiming_rows(), 507, "expands to 2.0 TiB"),
        (arrow(nulls), 507, "expands to 1.0 PiB"),
        (arrow(runs), 507, "expands to 1.0 PiB"),
        (arrow(pa.LargeListArray.from_arrays([0, 1 << 50], nulls)), 507, "expands to 1.0 PiB"),
    ]
    service = serve("--capacity", "16MiB", http=True)
    with service.http() as http:
        for data, status, reason in cases:
            assert len(data) < 100_000
            reply = http.put("/v1/tensors/t", content=data)
            assert reply.status_code == status and reason in reply.json()["detail"], reply.text
        (helper,) = children(service)
        assert memory_of(helper, "VmHWM") < 800 * MIB
        assert http.put("/v1/tensors/t", content=repeated([1, 0])).status_code == 201
    store = service.connect()
    assert store.stats().drafts == 0 and store.get("t")["c"].tolist() == ["x" * MIB, ""]


def test_a_load_stops_at_the_machines_memory(store, tmp_path):
    (tmp_path / "t").write_bytes(claiming_rows())
    with pytest.raises(tl.LimitExceeded, match="expands to more than this machine"):
        store.load("t", tmp_path / "t")


def test_a_job_ends_when_its_time_is_up_and_only_then():
    code = """
        from tensorlib_service.work import bounds

        def work(seconds):
            end = time.process_time() + seconds
            while time.process_time() < end:
                pass

        bounds.LEAST_SECONDS = 0.05
        with bounds.bounded(1 << 20) as allow:
            allow(60 * bounds.BYTES_PER_SECOND)
            work(0.1)
        print(len(bytearray(8 << 20)), flush=True)
        with bounds.bounded(1 << 20):
            work(60)
    """
    with python(code) as process:
        assert process.communicate()[0] == f"{8 << 20}\n"
    assert "far longer" in str(ingest.refusal(-process.returncode))


def test_a_helper_that_crashes_or_runs_out_of_time_fails_only_that_upload(serve):
    service, data = serve("--capacity", "16MiB", http=True), parquet([1])
    with service.http() as http, ThreadPoolExecutor(1) as pool:
        for ending, status in [(signal.SIGPROF, 413), (signal.SIGABRT, 400), (signal.SIGKILL, 503)]:
            upload = pool.submit(http.put, "/v1/tensors/t", content=data)
            # It is started for this job, and has yet to import what the job needs.
            (helper,) = eventually(lambda: children(service))
            resource.prlimit(helper, resource.RLIMIT_CORE, (0, 0))
            os.kill(helper, ending)
            assert upload.result().status_code == status
        assert http.put("/v1/tensors/t", content=data).status_code == 201


def test_no_note_makes_a_pickled_object(read):
    batch, spec = pa.record_batch({"c": [b"\x80\x05K\x01."]}), encode_spec(PickleSpec("x"))
    note = table_note.Note(
        table_note.serialized(list(batch.schema)),
        columns={0: table_note.NumpyColumn("'O'", ())},
        fields=[Field("c", recipe=spec)],
    )
    for tree in ('{"pickled": "c"}', '{"dict": [["c", {"pickled": "c"}]]}', '{"tensor": "c"}'):
        texts = {"tensorlib": f'{{"tree": {tree}}}', table_note.KEY: note.encode()}
        found = read(written([batch.replace_schema_metadata(texts)], "file"))
        column = found["c"] if isinstance(found, tl.Bundle) else found
        assert isinstance(column, tl.Column) and column.tolist() == batch["c"].to_pylist()
