"""--cors-origin, header by header. test_browser_origins.py tries it in Chromium."""

import subprocess

import httpx
import pytest
from support import COMMAND
from test_http import problem

from tensorlib._core.errors import InvalidInput
from tensorlib_service.api.guard import cors_origins
from tensorlib_service.settings import Settings

APP = "http://localhost:5173"


def allowed(reply):
    assert "access-control-allow-credentials" not in reply.headers
    return reply.headers.get("access-control-allow-origin")


def preflight(http, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "PATCH", "Authorization": ""}
    return http.options("/v1/tensors/a", headers=headers)


def test_it_is_off_by_default(http):
    assert not allowed(http.get("/v1/stats", headers={"Origin": APP}))
    assert problem(reply := preflight(http, APP), 401) and not allowed(reply)


def test_without_a_token_only_the_named_origins_are_let_in(serve):
    service = serve("--no-auth", "--cors-origin", f"{APP}, https://b.test", http=True)
    with httpx.Client(base_url=service.url, trust_env=False) as http:
        for origin in (APP, "https://b.test"):
            assert allowed(preflight(http, origin)) == origin
            reply = http.put("/v1/tensors/a", json=[1], headers={"Origin": origin})
            assert reply.is_success and allowed(reply) == origin
        for origin in ("http://localhost:5174", "http://b.test", "https://b.test.c.test", "null"):
            reply = http.delete("/v1/tensors/a", headers={"Origin": origin})
            assert "--cors-origin" in problem(reply, 403) and not allowed(reply)
        assert problem(http.get("/v1/stats", headers={"Origin": APP, "Host": "b.test"}), 403)
        assert http.get("/v1/tensors/a").is_success


def test_any_origin_still_needs_the_token(serve):
    with serve("--cors-origin", "*", http=True).http() as http:
        assert allowed(preflight(http, APP)) == "*"
        reply = http.get("/v1/stats", headers={"Origin": APP, "Authorization": ""})
        assert problem(reply, 401) and allowed(reply) == "*"


def test_an_origin_is_spelled_as_a_browser_sends_it():
    def origins(*texts):
        return cors_origins(Settings("/nonexistent", cors_origins=texts))

    found = origins("HTTP://App.test:80/", "https://a.test:443", "https://[::1]:80")
    assert found == {"http://app.test", "https://a.test", "https://[::1]:80"}
    for text in ("localhost:5173", "http://a.test/app", "https://*.a.test", "null"):
        with pytest.raises(InvalidInput, match="is not an origin"):
            origins(text)


def test_any_origin_with_no_token_is_refused_at_the_start(shm_path):
    options = "--store", shm_path / "store", "--port", "0", "--no-auth", "--cors-origin", "*"
    result = subprocess.run([*COMMAND, "serve", *options], capture_output=True, timeout=60)
    assert result.returncode and b"every web page" in result.stderr
    assert b"Traceback" not in result.stderr
