"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, unavailable

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def readme_example():
    return blocks("README.md", "python")[0], blocks("README.md", "text")[0]


@pytest.fixture
def run(serve, tmp_path):
    """Run an example as a user would, but against a service on another store and port."""
    service = serve(http=True)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"TENSORLIB_STORE": service.path, "PATH": path, "no_proxy": "127.0.0.1"}

    def run(program, code):
        if "curl" in code and not shutil.which("curl"):
            unavailable("curl is not installed")
        code = code.replace("http://127.0.0.1:8470", service.url)
        (tmp_path / "example").write_text(code.replace(". .venv/bin/activate\n", ""))
        command = [*program.split(), "example"]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_readme(run):
    code, output = readme_example()
    assert run("python", code) == output
    printed = run("sh -e", blocks("README.md", "sh")[1])
    assert '"data":[[4,6],[8,10]]' in printed
    assert "[[ 4  6]\n [ 8 10]]" in printed


def test_python_page(run):
    assert (
        run("python", "\n".join([*blocks("docs/reference/python.md", "python"), "print('end')"]))
        == "end\n"
    )


def test_http_page(run):
    assert '"data":[2,4]' in run("sh -e", blocks("docs/reference/http.md", "sh")[0])
    run("python", blocks("docs/reference/http.md", "python")[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
