"""A TypeScript client, generated from the OpenAPI document, compiled strictly and run in Node."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
from support import ROOT, unavailable

FOLDER = Path(__file__).with_name("typescript")
RUN = """
import { main } from "./client.js";
import { embeddings } from "./guide.js";
const service = process.argv.slice(1);
const guide = [...(await embeddings(...service, [2, 0]))];
console.log(JSON.stringify({ ...(await main(...service)), guide }));
"""


def values(data, dtype="int64"):
    return {"dtype": dtype, "shape": list(np.shape(data)), "data": data}


def test_a_generated_client_compiles_and_works(http, store, shared_service, tmp_path):
    if not (shutil.which("node") and (FOLDER / "node_modules").exists()):
        unavailable(f"it needs Node.js, and `npm install` in {FOLDER}")

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    (tmp_path / "node_modules").symlink_to(FOLDER / "node_modules")
    for name in ("client.ts", "package.json"):
        shutil.copy(FOLDER / name, tmp_path)
    guide = (ROOT / "docs/guides/http.md").read_text()
    (tmp_path / "guide.ts").write_text(guide.partition("```ts\n")[2].partition("```")[0])
    (tmp_path / "openapi.json").write_text(http.get("/openapi.json").text)
    run("node_modules/.bin/openapi-typescript", "openapi.json", "--output", "api.d.ts")
    options = "--strict --skipLibCheck --target es2022 --module nodenext"
    run("node_modules/.bin/tsc", *options.split(), "client.ts", "guide.ts")

    store.put("embeddings", np.arange(6, dtype="f4").reshape(3, 2))
    store.put("table", {"x": np.arange(3), "y": np.arange(3) * 10, "z": np.ones(3)})
    service = shared_service.url, shared_service.token
    assert json.loads(run("node", "--input-type=module", "--eval", RUN, "--", *service)) == {
        "metadata": {"epoch": 3},
        "strides": [-2],
        "rows": ["2,2", [5, 6, 1, 2]],
        "range": [206, [3, 1]],
        "members": {"y": values([10]), "x": values([1])},
        "queried": {"ts/é": values([[3, 4]], "uint8"), "x": values([2, 2])},
        "notNewer": 304,
        "missing": "urn:tensorlib:NotFound",
        "names": ["ts/é"],
        "message": values([4, 2]),
        "item": [[7], 0],
        "event": ["delete", "table"],
        "guide": [4, 5, 0, 1],
    }
    assert store.get("draft")["w"].tolist() == [[7, 0], [8, 9]]
    column = store.get("column")
    assert (column.tolist(), column.metadata) == ([2, 4, 6], {"of": "ts/é"}) and "view" not in store
