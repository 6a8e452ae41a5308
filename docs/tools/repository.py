"""MkDocs hooks that make a page of each file outside docs/ to which the manual links.

The Markdown links to the file itself, which is right on a repository's web page.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
OUTSIDE = re.compile(r"\]\(((?:\.\./)*)\.\./((?:docker|examples)/[^)#]+|CONTRIBUTING\.md)")


def page_name(path):
    return path.removesuffix(".md") + ".md"


def on_files(files, config):
    linked = {
        match[2]
        for page in files.documentation_pages()
        for match in OUTSIDE.finditer(page.content_string)
    }
    for path in sorted(linked):
        text = (ROOT / path).read_text()
        if path.endswith(".md"):
            text = text.replace("](docs/", "](")
        else:
            text = f"# {path}\n\n```{Path(path).suffix[1:]}\n{text}```\n"
        files.append(File.generated(config, page_name(path), content=text))
    return files


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(lambda match: f"]({match[1]}{page_name(match[2])}", markdown)
