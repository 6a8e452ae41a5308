"""A page on another origin, in Chromium."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from support import Service
from test_console import browser  # noqa: F401

FETCH = """async ([url, options]) => {
  const reply = await fetch(url, options).catch(() => null);
  if (!reply) return "blocked";
  const body = [...new Uint8Array(await reply.arrayBuffer())];
  return { status: reply.status, headers: Object.fromEntries(reply.headers), body };
}"""
EVENT = """async ([url, headers]) => {
  const reply = await fetch(`${url}/v1/events`, { headers });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = (await reader.read()).value;
  await fetch(`${url}/v1/tensors/a`, { method: "DELETE", headers });
  while (!text.includes("}")) text += (await reader.read()).value;
  await reader.cancel();
  return text;
}"""


@contextmanager
def site(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_only_a_page_of_the_allowed_origin_uses_the_store(browser, serve, tmp_path):  # noqa: F811
    with site(tmp_path) as ours, site(tmp_path) as other, browser.new_page() as page:
        service = serve("--cors-origin", ours, http=True)
        store, read_token = service.connect(), Path(service.path, "read-token").read_text()

        def fetch(target, method="GET", body=None, token=service.token, **headers):
            headers["Authorization"] = f"Bearer {token}"
            options = {"method": method, "body": body, "headers": headers}
            return page.evaluate(FETCH, [f"{service.url}/v1/{target}", options])

        page.goto(ours)
        made = fetch("tensors/a?dtype=uint8&shape=3,2", "PUT", "abcdef")
        tag = f'"{store.info("a").version}"'
        assert (made["status"], made["headers"]["etag"]) == (201, tag)
        part = fetch("data/a?format=raw", Range="bytes=1-2", **{"If-Range": tag})
        assert (part["status"], bytes(part["body"])) == (206, b"bc")
        assert part["headers"]["content-range"] == "bytes 1-2/6"
        rows = fetch("query?format=raw", "POST", '{"name": "a", "take": [2, 0]}', read_token)
        assert (bytes(rows["body"]), rows["headers"]["tensorlib-shape"]) == (b"efab", "2,2")
        assert b"read-only" in bytes(fetch("tensors/a", "DELETE", token=read_token)["body"])
        assert fetch("stats", token="wrong")["status"] == 401

        page.goto(other)
        assert fetch("data/a") == fetch("tensors/a", "DELETE") == "blocked" and "a" in store

        page.goto(ours)
        headers = {"Authorization": f"Bearer {service.token}"}
        assert '"kind":"delete","name":"a"' in page.evaluate(EVENT, [service.url, headers])


def test_a_browser_never_shows_what_it_kept_from_an_earlier_store(browser):  # noqa: F811
    port = "0"
    with browser.new_page() as page:
        for puts, status in ((2, 200), (1, 304)):
            service = Service("--no-auth", http=True)
            service.options[-1] = port
            with service:
                versions = [service.connect().put("a", np.arange(3)).version for _ in range(puts)]
                page.goto(f"{service.url}/healthz")
                for target in ("tensors/a?", "data/a?format=json&"):
                    url = f"/v1/{target}newer_than={versions[0]}"
                    assert page.evaluate(FETCH, [url, {}])["status"] == status
                port = service.url.rpartition(":")[2]
