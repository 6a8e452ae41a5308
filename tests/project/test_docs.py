"""The manual's examples run, its links lead somewhere, and what it draws and lists is complete."""

import os
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
from support import COMMAND, ROOT, unavailable
from support.frameworks import installed

import tensorlib as tl
from tensorlib_service.store.lifecycle import TRANSITIONS

PAGES = [
    str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
]
# On the other pages, shell blocks install or deploy, and have tests of their own.
WITH_SHELL = ("docs/tutorial.md", "docs/guides/c.md", "docs/guides/files.md", "docs/guides/http.md")
RUN_ELSEWHERE = ("README.md", "docs/guides/cluster.md")  # below, and in tests/peers

# Runs a page's shell blocks from within its Python program, and checks what they print.
SHELL = """
def _shell(script, *expected):
    import re, subprocess
    printed = subprocess.run(["sh", "-ec", script], stdout=-1, text=True, check=True).stdout
    for text in expected:
        pattern = ".*".join(map(re.escape, text.strip().split("...")))
        assert re.search(re.sub(r"(\\\\ )+", " +", pattern), printed), (text, printed)
"""


def read(page):
    return (ROOT / page).read_text()


def fenced(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", read(page), re.S | re.M)


def blocks(page, language):
    return [code for kind, code in fenced(page) if kind == language]


def readme_example():
    return blocks("README.md", "python")[0], blocks("README.md", "text")[0]


def program_of(page):
    """A page's blocks in order. A text block is the output of the shell blocks before it."""
    parts, script, expected = [SHELL], "", []
    for kind, code in [*fenced(page), ("python", "")]:
        if kind == "python":
            parts += [f"_shell({script!r}, *{expected!r})"] * bool(script) + [code]
            script, expected = "", []
        elif kind == "c" and page in WITH_SHELL:  # its first line is a comment with its name
            script += f"cat >{code.split()[1]} <<'END'\n{code}END\n"
        elif page in WITH_SHELL and kind == "text":
            expected.append(code)
        elif page in WITH_SHELL and kind == "sh" and not re.search("(pip|npm) install", code):
            script += code
    return "\n".join(parts)


def frameworks_of(page):
    code = "".join(blocks(page, "python"))
    optional = "datasets|jax|pandas|polars|scipy|sklearn|tensorflow|torch|transformers"
    return re.findall(rf"^(?:import|from) ({optional})", code, re.M)


@pytest.fixture
def run(shm_path, tmp_path):
    """Run code as a user would, but with a store and a port of the test's own."""
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TENSORLIB_STORE": str(shm_path / "store"),
        "TENSORLIB_PORT": "0",
        "no_proxy": "127.0.0.1",
    }

    def run(program, code, service=None):
        for tool in ("cc", "curl"):
            if f"{tool} -" in code and not shutil.which(tool):
                unavailable(f"{tool} is not installed")
        if service:
            code = code.replace("http://127.0.0.1:8470", service.url)
        assert ":8470" not in code
        result = subprocess.run(
            [*program.split(), code],
            cwd=tmp_path,
            env=env | ({"TENSORLIB_STORE": service.path} if service else {}),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 and "RuntimeWarning" not in result.stderr, result.stderr
        return result.stdout

    yield run
    subprocess.run([*COMMAND, "stop"], env=env, capture_output=True)


def test_the_readme_s_example_runs_before_anything_is_activated(tmp_path):
    code, output = readme_example()
    (command,) = re.findall(r"`(\.venv/bin/python (\S+))`", read("README.md"))
    assert read(command[1]) == code
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = os.environ | {"PATH": os.defpath}
    assert subprocess.check_output(command[0].split(), cwd=tmp_path, env=env, text=True) == output


def test_the_readme_s_shell_example(run, serve):
    script = blocks("README.md", "sh")[1].replace(". .venv/bin/activate\n", "")
    printed = run("sh -ec", script, serve(http=True))
    assert '"data":[[4,6],[8,10]]' in printed
    assert "[[ 4  6]\n [ 8 10]]" in printed


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, marks=[pytest.mark.slow] if frameworks_of(page) or blocks(page, "c") else []
        )
        for page in PAGES
        if blocks(page, "python") and page not in RUN_ELSEWHERE
    ],
)
def test_the_code_on_a_page_runs_and_prints_what_it_says(page, run, serve):
    for framework in frameworks_of(page):
        installed(framework)
    program = program_of(page)
    expected = re.findall(r"# prints: (.*)", program)
    service = None if "tensorlib serve" in program else serve(http=True)
    assert expected and run("python -c", program, service).splitlines() == expected


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        linked = (ROOT / page).parent / target if target else ROOT / page
        assert linked.exists(), target
        if anchor.startswith("tensorlib."):  # an entry that is generated; `make docs` checks it
            assert linked.name == "python.md"
        elif anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.slow
def test_the_built_manual_loads_nothing_from_other_hosts(tmp_path):
    installed("mkdocs")
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    html = "".join(page.read_text() for page in tmp_path.rglob("*.html"))
    loaded = set(re.findall(r'<(?:script|link|img)\b[^>]* (?:src|href)="([^"]*)"', html))
    assert "states.svg" in loaded
    assert [address for address in loaded if "//" in address] == []


def test_the_pages_that_the_source_names_exist():
    patterns = ("tensorlib/**/*.py", "service/**/*.py", "benchmarks/*.py", "docker/*/*", "Makefile")
    text = "".join(path.read_text(errors="replace") for p in patterns for path in ROOT.glob(p))
    named = set(re.findall(r"\bdocs/[\w/]+\.md", text))
    assert named and named <= set(PAGES)


def test_the_overview_leads_to_every_page():
    linked = set(re.findall(r"\]\(([\w/]+\.md)", read("docs/index.md")))
    assert {"index.md", *linked} == {page[5:] for page in PAGES if page.startswith("docs/")}


def test_the_reference_has_an_entry_for_every_public_name():
    entries = re.findall(r"^::: tensorlib\.(\w+)$", read("docs/reference/python.md"), re.M)
    assert sorted(entries) == sorted(tl.__all__)


def test_the_diagram_and_its_table_have_the_states_of_the_service():
    """If this fails, run docs/tools/states.py."""
    edges = ElementTree.parse(ROOT / "docs/states.svg").iterfind(".//*[@class='edge']")
    drawn = [(edge.findtext("{*}title"), edge.findtext("{*}text").strip()) for edge in edges]
    assert sorted(drawn) == sorted(
        (f"{state}->{after}", event)
        for state, events in TRANSITIONS.items()
        for event, after in events.items()
    )
    assert re.findall(r"^\| ([a-z]+) \|", read("docs/concepts.md"), re.M) == list(TRANSITIONS)
