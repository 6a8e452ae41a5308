"""The docstrings are the reference: each public item has one, and their examples run."""

import doctest
import importlib.util
import inspect
import re

import numpy as np
import pytest

import tensorlib as tl
import tensorlib.plasma


def members(kind):
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if not name.startswith("_") and owner.__module__.startswith("tensorlib"):
            yield name, getattr(kind, name)


def public_items():
    modules = [tl, tensorlib.plasma]
    if importlib.util.find_spec("distributed"):
        modules.append(importlib.import_module("tensorlib.dask"))
    for module in modules:
        for name in module.__all__:
            if (item := getattr(module, name)) is tensorlib.plasma.PlasmaBuffer:  # pyarrow's
                continue
            if callable(item):
                yield name if module is tl or name not in tl.__all__ else f"plasma.{name}", item
            for member, value in members(item) if inspect.isclass(item) else ():
                if inspect.isroutine(value) or isinstance(value, property):
                    yield f"{name}.{member}", value


ITEMS = dict(public_items())
WITH_EXAMPLES = [name for name, item in ITEMS.items() if ">>>" in (item.__doc__ or "")]
CONSTRUCTED = (
    "Layout",
    "NodeStore",
)  # the library alone makes the other classes, or they are plain


def section(text, title):
    """The names that a Google-style section explains."""
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)*)", f"{text}\n", re.MULTILINE)
    return set(re.findall(r"^    \**(\w+):", found[1], re.MULTILINE)) if found else set()


def faults(name, item):
    text = inspect.cleandoc(item.__doc__ or "")
    if not text:
        yield f"{name} has no docstring"
    elif inspect.isroutine(item) or name in CONSTRUCTED:
        arguments = set(inspect.signature(item).parameters) - {"self"}
        if differing := arguments ^ section(text, "Args"):
            yield f"{name}: its signature and its Args differ in {sorted(differing)}"
    fields = {field for field in getattr(item, "__struct_fields__", ()) if field[0] != "_"}
    if missing := fields - section(text, "Attributes") - section(text, "Args"):
        yield f"{name}: its Attributes leave out {sorted(missing)}"
    for error in section(text, "Raises"):
        if not (error in ITEMS or error in __builtins__):
            yield f"{name} raises {error}, which is not a public name"


def test_every_public_item_and_argument_is_documented():
    assert {"connect", "Store.get", "Queue.name", "Stats.free", "Tensor.numpy"} <= set(ITEMS)
    found = [fault for name, item in ITEMS.items() for fault in faults(name, item)]
    assert not "\n".join(found)


def test_what_is_missing_is_noticed():
    def bare(): ...

    def partial(size, *more, **options):
        """Do it.

        Args:
            size: How much.
            **options: How.
        """

    assert [*faults("bare", bare), *faults("partial", partial)] == [
        "bare has no docstring",
        "partial: its signature and its Args differ in ['more']",
    ]


def test_the_main_items_have_examples():
    main = "connect temporary_store attach Store Store.put Store.get Store.create Draft Queue"
    assert set(main.split()) <= set(WITH_EXAMPLES)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_example(name, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A closing Markdown fence is not a part of the expected output.
    text = re.sub(r"^ *```.*$", "", ITEMS[name].__doc__, flags=re.MULTILINE)
    scope = {"np": np, "tl": tl, "store": store}
    example = doctest.DocTestParser().get_doctest(text, scope, name, None, 0)
    report = []
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert results.attempted and not results.failed, "".join(report)
