"""/metrics and the logs, from real services."""

import json
import re
import socket
from datetime import UTC, datetime
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families
from support import MIB, ROOT, eventually, memory_of, pattern, python, run_python

import tensorlib as tl


def scrape(http):
    """Samples by their name and then their label values, in the order of the labels' names."""
    reply = http.get("/metrics").raise_for_status()
    return {
        (sample.name.removeprefix("tensorlib_"), *(v for _, v in sorted(sample.labels.items()))): (
            sample.value
        )
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
    }


def test_bytes_are_counted_by_state(serve):
    service = serve("--capacity", "128MiB", "--no-huge-pages", http=True)
    with service.connect() as store, service.http() as http:
        store.put("stored", pattern(MIB))
        store.queue("jobs").put(pattern(2 * MIB))
        held = [store.share(pattern(3 * MIB))]
        store.put("retired", pattern(4 * MIB))
        held.append(store.get("retired"))
        store.delete("retired")
        subscription = store.channel("frames", depth=1).subscribe()
        store.channel("frames").send(pattern(6 * MIB))
        held.append(subscription.receive())
        with store.create("draft", 5 * MIB, "uint8"):
            found, on_tmpfs = scrape(http), service.object_bytes() + service.channel_bytes()
        used = {key[1]: value for key, value in found.items() if key[0] == "used_bytes"}
        sizes = {"stored": 1, "queued": 2, "shared": 3, "retired": 4, "drafts": 5, "pooled": 0}
        more = {"channels": 6, "linked": 0}
        assert {state: size // MIB for state, size in used.items()} == sizes | more
        assert sum(used.values()) == on_tmpfs
        assert found["capacity_bytes",] == 128 * MIB == found["free_bytes",] + on_tmpfs
        assert (found["objects",], found["queue_items",]) == (1, 1)
        assert (found["huge_pages_enabled",], found["leases_enabled",]) == (0, 1)
        assert found["build_info", tl.__version__] == 1
        resident = memory_of(service.pid, "VmRSS")
        assert found["process_resident_memory_bytes",] == pytest.approx(resident, rel=0.3)


def test_pressure_is_counted(serve, tmp_path):
    service = serve("--capacity", "8MiB", "--spill-dir", tmp_path, "--no-huge-pages", http=True)
    with service.connect() as store, service.http() as http:

        def counts():
            found = scrape(http)
            return [found[f"{n}_total",] for n in ("evictions", "spills", "restores", "refusals")]

        assert counts() == [0, 0, 0, 0]
        store.put("cache", pattern(5 * MIB), evictable=True)
        store.put("a", pattern(5 * MIB))
        assert counts() == [1, 0, 0, 0]
        store.put("b", pattern(5 * MIB))
        assert counts() == [1, 1, 0, 0]
        assert scrape(http)["spilled_bytes",] // MIB == 5
        store.get("a")
        with pytest.raises(tl.StoreFull):
            store.put("c", pattern(9 * MIB))
        assert counts() == [1, 2, 1, 1]


def test_operations_are_counted_and_timed(shared_service, store, http):
    before = scrape(http)
    for _ in range(3):
        store.put("x", np.ones(3))
    with pytest.raises(tl.NotFound):
        store.delete("absent")
    assert http.get("/v1/tensors/absent", params={"wait": 0.3}).status_code == 404
    httpx.get(f"{shared_service.url}/v1/stats", trust_env=False)
    added = {key: value - before.get(key, 0) for key, value in scrape(http).items()}

    duration, errors = "operation_duration_seconds", "operation_errors_total"
    assert added[f"{duration}_count", "put", "control"] == 3
    assert added[f"{duration}_bucket", "+Inf", "put", "control"] == 3
    assert added[errors, "NotFound", "delete", "control"] == 1
    assert added[errors, "404", "get_descriptor", "http"] == 1
    assert added[errors, "401", "other", "http"] == 1
    assert added[f"{duration}_sum", "get_descriptor", "http"] > 0.25
    assert added[f"{duration}_bucket", "0.25", "get_descriptor", "http"] == 0
    assert added[f"{duration}_bucket", "30.0", "get_descriptor", "http"] == 1


def test_what_clients_send_makes_no_new_series(store, http):
    def use(name):
        store.put(name, np.ones(3))
        for path in (f"/v1/tensors/{name}", f"/v1/data/{name}-absent", f"/{name}"):
            http.get(path)
        scrape(http)
        return set(scrape(http))

    assert use("confidential-1") == use("confidential-2")
    assert "confidential" not in http.get("/metrics").text


def test_a_scraper_needs_a_token_and_the_read_only_one_will_do(shared_service):
    with open(f"{shared_service.path}/read-token") as file:
        token = {"Authorization": f"Bearer {file.read()}"}
    with shared_service.http(headers={}) as http:
        assert http.get("/metrics").status_code == 401
        assert http.get("/metrics", headers=token).status_code == 200


def test_the_format_follows_the_accept_header(http):
    http.get("/absent")
    reply = http.get("/metrics", headers={"Accept": "application/openmetrics-text;version=1.0.0"})
    assert reply.headers["content-type"].startswith("application/openmetrics-text")
    # This parser is strict about the order and the sums of buckets.
    assert "histogram" in {f.type for f in openmetrics.text_string_to_metric_families(reply.text)}
    for accept in ("*/*", "text/plain;version=x", "application/openmetrics-text;version=x"):
        assert "tensorlib_objects" in http.get("/metrics", headers={"Accept": accept}).text


def test_the_manual_lists_every_metric(http):
    served = set(re.findall(r"^# TYPE (tensorlib_\w+)", http.get("/metrics").text, re.M))
    manual = (ROOT / "docs/guides/monitoring.md").read_text()
    assert set(re.findall(r"\btensorlib_[a-z_]+", manual.replace("_bucket", ""))) == served


def test_the_exporter_is_not_loaded_until_a_scrape():
    code = "import tensorlib_service.api.app; print('prometheus_client' in sys.modules)"
    assert run_python(code) == "False"


def test_json_logs_have_one_object_a_line_and_no_token(serve):
    service = serve("--log-format", "json", "--capacity", "1000TiB", http=True)
    url, token = urlsplit(service.url), service.token
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")
        eventually(lambda: "Invalid HTTP" in service.log)
    assert service.stop() == 0
    entries = [json.loads(line) for line in service.log.splitlines()]
    assert [entry["level"] for entry in entries] == ["warning", "info", "warning", "info"]
    assert entries[-1]["message"].startswith("stopped")
    age = datetime.now(UTC) - datetime.fromisoformat(entries[0]["time"])
    assert 0 <= age.total_seconds() < 180
    assert token not in service.log


def log_of_troubles(as_json):
    code = """
        import logging, threading, warnings
        from tensorlib_service import logs

        class Doomed:
            def __del__(self):
                raise KeyError("in a finalizer")

        logs.configure(sys.argv[1] == "True")
        logging.getLogger("tensorlib").info("%s", "a\\nerror: forged \\x1b[2J\\udcff")
        warnings.warn("a warning")
        Doomed()
        for target in (sys.exit, lambda: 1 / 0):
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()
        raise ValueError("at\\nthe top")
    """
    with python(code, as_json, stderr=-1) as process:
        return process.communicate()[1].splitlines()


def test_python_s_own_complaints_are_json_too():
    entries = [json.loads(line) for line in log_of_troubles(True)]
    assert [entry["level"] for entry in entries] == ["info", "warning", "error", "error", "error"]
    assert entries[0]["message"] == "a\nerror: forged \x1b[2J\udcff"
    for entry, kind in zip(entries[2:], ("Key", "ZeroDivision", "Value"), strict=True):
        assert f"{kind}Error" in entry["traceback"]


def test_text_cannot_forge_a_plain_line_or_steer_a_terminal():
    lines = log_of_troubles(False)
    assert all(line.isprintable() for line in lines)
    heads = [line.split()[1] for line in lines if not line.startswith("  ")]
    assert heads == ["info:", "warning:", "error:", "error:", "error:"]
