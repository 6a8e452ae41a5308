"""The public surface, the import layers, the dependencies, and installing outside the checkout."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.util import resolve_name

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from support import ROOT, run_python, unavailable
from test_docs import readme_example

import tensorlib as tl

# Imports point down this list.
LAYERS = [
    "service.__main__",
    "service.cli",
    "service.main",
    "service.api",
    "service.control",
    "service.peers",
    "service.store",
    "service.work",
    "service.failures service.logs service.settings service.tally service.tokens",
    "tensorlib.dask tensorlib.plasma",
    "tensorlib._plasma",
    "tensorlib tensorlib._released",
    "tensorlib._client",
    "tensorlib._formats",
    "tensorlib._collate tensorlib._ingest tensorlib._value",
    "tensorlib._members",
    "tensorlib._from_frame tensorlib._from_table",
    "tensorlib._convert tensorlib._from_rows",
    "tensorlib._stored tensorlib._bundle",
    "tensorlib._lists tensorlib._rows",
    "tensorlib._column tensorlib._pickled",
    "tensorlib._tensor",
    "tensorlib._elements tensorlib._exports tensorlib._operators tensorlib._source tensorlib._view",
    "tensorlib._interop",
    "tensorlib._core",
]
DEPTH = {module: depth for depth, layer in enumerate(LAYERS) for module in layer.split()}


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def layer_of(module):
    top = ".".join(module.split(".")[:2])
    return DEPTH[top if top in DEPTH or top.startswith("service") else "tensorlib"]


def test_imports_point_down():
    checked = 0
    for path in [
        *ROOT.glob("tensorlib/**/*.py"),
        *ROOT.glob("service/*/**/*.py"),
        *ROOT.glob("service/[a-z]*.py"),
    ]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts[:2]).removesuffix(
            ".__init__"
        )
        for imported in imports_of(path):
            top = imported.partition(".")[0]
            assert top != "tensorlib_service", f"{path} must import its own package relatively"
            if top in ("tensorlib", "service"):
                assert layer_of(imported) >= DEPTH[module], f"{path} imports {imported}"
                checked += 1
            if module == "service.store" and path.name != "bells.py":
                assert top not in ("fastapi", "starlette", "uvicorn", "httpx", "socket"), path
    assert checked > 100


def imports_in(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {(path.relative_to(ROOT), name) for path in paths for name in imports_of(path)}


def test_the_service_uses_only_the_core_the_formats_and_public_names():
    allowed = {"_core", "_formats", "__version__", *tl.__all__}
    used = {(path, name) for path, name in imports_in("service") if name.startswith("tensorlib.")}
    assert len(used) > 100
    assert {(path, name) for path, name in used if name.split(".")[1] not in allowed} == set()


def test_the_plasma_layer_uses_only_public_names():
    paths = [ROOT / "tensorlib/plasma.py", *ROOT.glob("tensorlib/_plasma/*.py")]
    imported = {name for path in paths for name in imports_of(path) if name.startswith("tensorlib")}
    assert {name for name in imported if not name.startswith("tensorlib._plasma.")} == {"tensorlib"}
    # Ruff refuses private attributes, but not those between double underscores.
    text = "".join(path.read_text() for path in paths)
    assert "__tensorlib" not in text and "SLF001" not in text


def test_transports_reach_the_store_only_through_the_engine():
    imports = imports_in("service/api", "service/control", "service/peers")
    used = {name for _, name in imports if name.startswith("service.store")}
    assert {name.rpartition(".")[0] for name in used} == {"service.store.engine"}
    # The command asks the kernel about its limits, and does nothing else to a store.
    used = {name for _, name in imports_in("service/cli") if name.startswith("service.store")}
    assert {name.split(".")[2] for name in used} == {"linux"}


def requirements(extra=None):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return {canonicalize_name(each.name): each.specifier for each in map(Requirement, lines)}


def test_what_is_imported_is_declared_and_nothing_else():
    paths = [*ROOT.glob("tensorlib/**/*.py"), *ROOT.glob("service/**/*.py")]
    modules = {name.partition(".")[0] for path in paths for name in imports_of(path)}
    modules -= {*sys.stdlib_module_names, "tensorlib", "service"}
    # Imported only for a user who has handed over one of their values, or asked for one.
    modules -= {"jax", "pandas", "tensorflow", "torch"}
    modules -= {"distributed"}  # an extra of dask
    modules -= {"typing_extensions"}  # only for type checkers, which bring their own
    assert set(map(canonicalize_name, modules)) == {
        *requirements(),
        *requirements("dask"),
        *requirements("urls"),
    }


def test_the_lowest_constraints_are_the_declared_floors():
    floors = {}
    for name, (floor,) in (requirements() | requirements("dask") | requirements("urls")).items():
        assert floor.operator == ">=", name
        floors[name] = Version(floor.version)
    lines = (ROOT / "constraints-lowest.txt").read_text().partition("\n\n")[0].splitlines()
    pins = [line.split("==") for line in lines if not line.startswith("#")]
    assert {canonicalize_name(name): Version(version) for name, version in pins} == floors


def test_importing_loads_no_web_arrow_or_framework_code():
    loaded = set(run_python("print(*sys.modules)").split())
    heavy = "asyncio dask fastapi httpx jax ml_dtypes pyarrow pydantic tensorflow torch uvicorn"
    assert "tensorlib._client.store" in loaded
    assert not loaded & {*heavy.split(), "tensorlib_service"}


def test_the_public_surface():
    errors = """AccessDenied AlreadyExists Busy CopyRequired Damaged InvalidInput LimitExceeded
        NotFound QueueEmpty QueueFull ServiceUnavailable StoreFull UnsupportedType
        VersionConflict EndOfStream"""
    others = """Bundle Column Pickled PutOptions Rows column pickled Channel Claim Loan Subscription
        Draft Event Handle Info Layout Queue Stats Store Tensor TensorlibError
        Value Watch attach connect from_buffer from_dlpack parse_index temporary_store
        get_include ChannelInfo Holder Owner QueueInfo SubscriptionInfo Totals Usage UsagePart
        Restored Snapshot"""
    assert sorted(tl.__all__) == sorted([*errors.split(), *others.split()])
    layers = {"dask", "plasma"}
    assert {name for name in vars(tl) if not name.startswith("_")} - layers == set(tl.__all__)
    for name in errors.split():
        bases = getattr(tl, name).__mro__
        assert tl.TensorlibError in bases
        assert any(base.__module__ == "builtins" for base in bases[: bases.index(Exception)]), name


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    if not os.environ.get("TESTS_REQUIRE_ALL"):
        pytest.skip("installs packages; set TESTS_REQUIRE_ALL=1 to run it")
    if not shutil.which("git"):
        unavailable("git is not installed")

    # The wheel is built from the source distribution. The other install has no compiler.
    env = os.environ | {"TENSORLIB_PURE": "0"} | ({} if source == "wheel" else {"CC": "/missing"})

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=env)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    python, pip = tmp_path / "venv/bin/python", (sys.executable, "-m", "pip")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", ".", "clone")
        shutil.rmtree(tmp_path / "clone")
        (wanted,) = tmp_path.glob("*.whl")
    run(*pip, "--python", python, "install", "--no-compile", "-c", ROOT / "constraints.txt", wanted)
    code, output = readme_example()
    (tmp_path / "service.py").write_text("raise SystemExit('a module of the user')")
    (tmp_path / "example.py").write_text(code)
    assert run(python, "example.py") == output
    assert tl.__version__ in run(tmp_path / "venv/bin/tensorlib", "--version")
    report = run(tmp_path / "venv/bin/tensorlib", "doctor", "--json", "--store", "/dev/shm/none")
    assert ("extension is in use" if source == "wheel" else "extension was not built") in report
    assert "-m BYTES -s SOCKET" in run(tmp_path / "venv/bin/plasma_store", "--help")
    include = run(python, "-c", "import tensorlib; print(tensorlib.get_include())").strip()
    assert include.startswith(str(tmp_path)) and os.listdir(include) == ["tensorlib.h"]
    assert list(tmp_path.glob("venv/lib/*/site-packages/tensorlib_service/api/console/*.html"))
