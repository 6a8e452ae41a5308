"""Schemathesis, against the real server and its own OpenAPI document."""

import subprocess
import sys
from contextlib import suppress
from random import Random

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from support import need

import tensorlib as tl

schemathesis = need("schemathesis")
checks, requests = need("schemathesis.specs.openapi.checks"), need("requests")

ENDLESS = "/v1/events"
CHECKS = [f"{each}_conformance" for each in ("status_code", "content_type", "response_schema")]
CONFIG = """
[parameters]
wait = 0

[checks]
enabled = false
not_a_server_error = { enabled = true, expected-statuses = ["2xx", "3xx", "4xx", "507"] }
""" + "".join(f"{check}.enabled = true\n" for check in CHECKS)
ROW = np.arange(3, dtype="u1")
NAMES = ["mutable"] * 4 + ["bundle", "table", "link"]
# Generated text hardly ever names anything, so it would seldom get past the first check.
LIKELY = {
    "name": NAMES,
    "from": NAMES,
    "queue": ["mutable"],
    "member": ["0", "1", ""],
    "slice": ["::-1", "...", ":", "1", "None, 1:", "9"],
    "take": ["2,0", "", "-1", "3"],
    "dtype": ["uint8"],
    "shape": ["3"],
    "metadata": ['{"a": 1}'],
    "range": ["bytes=1-", "bytes=-2", "bytes=9999-"],
    "if-match": ["*", '"0"'],
}
LIKELY_IN_JSON = LIKELY | {"take": [[2, 0], [3]], "shape": [[3]], "metadata": [{"a": 1}]}
LIKELY_IN_JSON |= {"data": [[7, 8, 9], 7], "finished": [True]}


def test_no_value_at_a_boundary_gives_a_server_error(serve, tmp_path):
    service = serve("--capacity", "16MiB", http=True)
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {service.token}", "--exclude-path", ENDLESS),
        *("--phases", "examples,coverage", "--seed", "1", "--generation-database", "none"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in service.log


class Scene:
    """A store with one of everything that a route can name."""

    def __init__(self, service, http):
        self.store, self.http, self.made = service.connect(), http, []
        self.reset()

    def reset(self):
        store, http = self.store, self.http
        for path in self.made:
            http.delete(path)
        for name in store.list():
            store.delete(name, missing_ok=True)
        store.put("mutable", ROW, mutable=True)
        store.put("bundle", {"0": np.ones((2, 3)), "": [1, {}], "1": tl.pickled({1})})
        handle = store.put("table", {"0": ROW, "": tl.column(["a", None, "b"])})
        store.link("link", store.get("bundle")["0"].T)
        for path in ("queues", "queues", "channels"):
            http.post(f"/v1/{path}/mutable", json=[1, 2, 3]).raise_for_status()
        claim = http.post("/v1/claims?queue=mutable&ttl=999").headers["tensorlib-claim"]
        draft = http.post("/v1/drafts", json={"name": "new", "shape": [3], "dtype": "uint8"}).json()
        self.made = ["/v1/queues/mutable", "/v1/channels/mutable", f"/v1/drafts/{draft['id']}"]
        self.ids = {"claims": claim, "drafts": draft["id"], "objects": handle.id}
        self.handle, self.draft_file = str(handle), f"{draft['store']}/{draft['file']}"
        self.expected = self.state()

    def state(self):
        store = self.store
        with open(self.draft_file, "rb") as draft:
            return (
                [(name, store.info(name).version) for name in store.list()],
                store.get("mutable").tolist(),
                draft.read(),
                store.stats().queue_items,
                [self.http.get(f"/v1/{path}").json() for path in ("queues/mutable", "channels")],
            )


class Plainest:
    """In place of chance: no options, the first likely values and the likely body."""

    def random(self):
        return 0.5

    def choice(self, values):
        return values[0]


def aimed(value, likely, random, required=()):
    """Generated fields, of which some are left out and most of the others get likely values."""
    if isinstance(value, list):
        return [aimed(each, likely, random, required) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if key in required or random.random() < 0.4}
    for key in likely:
        if key in kept and random.random() < 0.9:
            kept[key] = random.choice(likely[key])
    return kept


def aim(case, scene, random):
    route = [*case.path.split("/"), ""][2]
    likely = LIKELY | {"handle": [scene.handle], "id": [scene.ids.get(route)]}
    if route == "objects":  # which never sends what is mutable
        likely["name"] = NAMES[::-1]
    needed = {each["name"] for each in parameters_of(case) if each.get("required")}
    case.path_parameters = aimed(case.path_parameters, likely, random, needed)
    case.query = aimed(dict(case.query or {}), likely, random, needed)
    case.headers = aimed(dict(case.headers or {}), likely, random)
    if "wait" in case.query:
        case.query["wait"] = 0
    if case.media_type == "application/json":
        needed = ("name", "data", "dtype", "shape", "maxsize", "finished")
        case.body = aimed(case.body, LIKELY_IN_JSON | {"handle": [scene.handle]}, random, needed)
    if 0.4 < random.random() < 0.6 and (body := likely_body(case)):
        case.media_type, case.body, case.query, case.headers = "application/json", body, {}, {}


def parameters_of(case):
    return case.operation.definition.raw.get("parameters", [])


def likely_body(case):
    """The document's own example, where that does not have to fit what is stored."""
    with suppress(KeyError):
        body = case.operation.definition.raw["requestBody"]["content"]["application/json"]
        example = body["schema"]["examples"][0]
        if "data" in example:
            return {"data": [7, 8, 9], "dtype": "uint8"}
        return {"name": "mutable", "take": [2]} if "take" in example else example


def cases_of(operation):
    modes, cases = schemathesis.GenerationMode, []

    @settings(max_examples=25, phases=[Phase.generate])
    @given(operation.as_strategy(modes.POSITIVE) | operation.as_strategy(modes.NEGATIVE))
    def collect(case):
        cases.append(case)

    collect()
    return cases


def attempt(case, scene, session):
    """Whether it succeeded. The scene is as it was afterwards."""
    reply = case.call(session=session)
    case.validate_response(reply, checks=[getattr(checks, name) for name in CHECKS])
    assert reply.status_code < 500 or reply.status_code == 507, case.as_curl_command()
    only_reads = case.method.upper() == "GET" or case.path == "/v1/query"
    if reply.status_code >= 400:
        assert reply.json()["detail"]
        assert only_reads or scene.state() == scene.expected, case.as_curl_command()
    elif not only_reads:
        if case.path.startswith(("/v1/queues", "/v1/channels")):
            scene.made.append(reply.request.path_url.partition("?")[0])
        scene.made += reply.headers.get("location", [])
        scene.reset()
    return reply.status_code < 400


@pytest.mark.timeout(400)
def test_replies_fit_the_document_and_a_refusal_changes_nothing(serve):
    service = serve("--capacity", "64MiB", http=True)
    with service.http() as http, requests.Session() as session:
        session.trust_env, session.headers["Authorization"] = False, http.headers["Authorization"]
        schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
        schema.config.update(base_url=service.url)
        scene = Scene(service, http)
        operations = [each.ok() for each in schema.exclude(path=ENDLESS).get_all_operations()]
        for operation in operations:
            random, (first, *others) = Random(0), cases_of(operation)
            aim(first, scene, Plainest())
            assert attempt(first, scene, session), f"the scene has nothing for {operation.label}"
            for case in others:
                aim(case, scene, random)
                attempt(case, scene, session)
            assert scene.state() == scene.expected, operation.label
    assert "Traceback" not in service.log
