"""The API page at /docs, in Chromium."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_console import GRID, MARKUP, browser, expect, page, visit  # noqa: F401


@pytest.fixture
def docs(page, shared_service, store):  # noqa: F811
    """The page. Whatever it asks of any other origin is stopped, and fails the test."""
    outside = []

    def stop(route):
        outside.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(f"{shared_service.url}/"), stop)
    policy = page.goto(f"{shared_service.url}/docs").headers.get("content-security-policy", "")
    assert "default-src 'none'; script-src 'self';" in policy
    yield page
    assert outside == []


def route(docs, method, path):
    card = docs.locator(f"details:has(.tag:text-is('{method}') + code:text-is('{path}'))")
    if card.get_attribute("open") is None:
        card.locator("summary").click()
    return card


def send(card, status, **fields):
    for name, value in fields.items():
        card.get_by_label(name, exact=True).fill(value)
    card.get_by_role("button", name="Send").click()
    expect(card.locator("strong")).to_contain_text(str(status))
    return card.locator(".body")


def test_every_route_parameter_status_and_schema_is_shown(docs, http):
    document = http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            card = route(docs, method.upper(), path)
            for parameter in operation.get("parameters", []):
                expect(card.get_by_label(parameter["name"], exact=True)).to_be_visible()
            expect(card.locator("> div dt")).to_have_text(sorted(operation["responses"]))
    for name, schema in document["components"]["schemas"].items():
        fields = docs.locator(f"details:has(summary code:text-is('{name}')) dt")
        expect(fields).to_have_text(list(schema["properties"]))
    expect(docs.locator("#failure")).to_be_empty()


def test_trying_requests_with_a_token(docs, store, shared_service, tmp_path):
    name = f"a/{MARKUP}"
    put = route(docs, "PUT", "/v1/tensors/{name}")
    expect(send(put, 401, name=name)).to_contain_text("tensorlib token")
    docs.get_by_label("Token").fill(shared_service.token)
    expect(send(put, 201, metadata=json.dumps({"note": MARKUP}))).to_contain_text("<img src=x")
    assert store.get(name).numpy().tolist() == [[1, 2], [3, 4]]
    assert store.info(name).metadata == {"note": MARKUP}

    command = put.locator(".command").text_content()
    assert shared_service.token not in command
    store.delete(name)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"TENSORLIB_STORE": store.path, "PATH": path, "no_proxy": "*"}
    subprocess.run(command, shell=True, env=environment, check=True, capture_output=True)
    assert store.list() == [name]

    np.savez(tmp_path / "a.npz", x=GRID, y=GRID, z=GRID)
    put.get_by_label("file", exact=True).set_input_files(tmp_path / "a.npz")
    send(put, 412, **{"if-none-match": "*", "columns": "x\nz"})
    send(put, 200, **{"if-none-match": ""})
    assert list(store.get(name)) == ["x", "z"]

    data = route(docs, "GET", "/v1/data/{name}")
    send(data, 200, name=name, member="z", slice="1:, ::2")
    with docs.expect_download() as download:
        data.get_by_role("link", name="Save").click()
    assert np.array_equal(np.load(io.BytesIO(download.value.path().read_bytes())), GRID[1:, ::2])
    data.get_by_label("format", exact=True).select_option("json")
    expect(send(data, 200)).to_contain_text("[[4.0,6.0],[8.0,10.0]]")

    delete = route(docs, "DELETE", "/v1/tensors/{name}")
    send(delete, 400, name=f"other/../{name}")
    send(delete, 204, name=name)
    assert store.list() == []


def test_the_consoles_token_follows_an_event_stream_and_cuts_a_long_reply(
    docs, store, shared_service
):
    visit(docs, shared_service)
    docs.get_by_role("link", name="HTTP API").click()
    events = route(docs, "GET", "/v1/events")
    stream = send(events, 200)
    store.put("long", np.arange(100_000))
    expect(stream).to_contain_text('"name":"long"')
    events.get_by_role("button", name="Stop").click()
    expect(events.get_by_role("button", name="Stop")).to_be_hidden()

    data = route(docs, "GET", "/v1/data/{name}")
    data.get_by_label("format", exact=True).select_option("json")
    send(data, 200, name="long")
    expect(data.locator(".error")).to_contain_text("too long to show")
