"""Schemathesis, against the real server and its own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from support import need

import tensorlib as tl

CONFIG = """
[checks]
enabled = false
not_a_server_error = { enabled = true, expected-statuses = ["2xx", "3xx", "4xx", "507"] }
status_code_conformance.enabled = true
content_type_conformance.enabled = true
response_schema_conformance.enabled = true

[parameters]
wait = 0
"""
# Once with generated names, and once for each of these, so that slices and formats are reached.
EXISTING = {
    "tensor": np.arange(24.0).reshape(2, 3, 4),
    "bundle": {"0": np.ones(3), "": [1, {}], "1": tl.pickled({1})},
    "table": {"0": np.ones(3), "": tl.column(["a", None, "b"])},
}


def test_no_request_gives_a_server_error(serve, tmp_path):
    need("schemathesis")
    service = serve("--capacity", "16MiB", http=True)
    for name in (None, *EXISTING):
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{service.url}/openapi.json",
            *("--header", f"Authorization: Bearer {service.token}"),
            *("--exclude-path", "/v1/events"),  # it never ends
            *("--phases", "examples,coverage,fuzzing" if name is None else "fuzzing"),
            *("--max-examples", "50", "--seed", "1", "--generation-database", "none"),
        ]
        if name:
            service.connect().put(name, EXISTING[name])
            command += ["--include-method", "GET"]
        (tmp_path / "schemathesis.toml").write_text(CONFIG + (f'name = "{name}"' if name else ""))
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in service.log
