"""The code of release 1, and the interfaces of any release in a form that can be compared.

An interface is a tree of dicts. Whatever the older tree has, the newer must have too, with the
same value; it may have more. The keys of ``RULES`` are limits on the caller, which may only loosen.
"""

import enum
import inspect
import shutil
import subprocess
import typing

import numpy as np
import pytest
import typer.main

import tensorlib as tl
from support import ROOT, unavailable

COMMIT = "aaf2f95"
DATA = ROOT / "tests/data/release-1"
# The store that the frozen pickles name. It is wherever the process that loads them stands.
PICKLED_STORE = "/proc/self/cwd/store"

needs_its_numpy = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="release 1 needs NumPy 2.2.5"
)


def export(folder):
    """Put the released packages in a folder, for PYTHONPATH."""
    command = ["git", "-C", ROOT, "archive", COMMIT, "tensorlib", "service"]
    if not shutil.which("git") or (git := subprocess.run(command, capture_output=True)).returncode:
        unavailable(f"commit {COMMIT} is not in this checkout's history")
    subprocess.run(["tar", "-xo", "-C", folder], input=git.stdout, check=True)
    (folder / "service").rename(folder / "tensorlib_service")
    return folder


def _no_more(old, new):
    return set(new or ()) <= set(old or ())


def _no_higher(old, new):
    return new is None or (old is not None and new <= old)


def _no_lower(old, new):
    return new is None or (old is not None and new >= old)


RULES = {
    "$order": lambda old, new: (new or [])[: len(old or [])] == (old or []),
    "$required": _no_more,
    "$types": lambda old, new: old is None or (new is not None and _no_more(old, new)),
    "$enum": lambda old, new: new is None or (old is not None and _no_more(new, old)),
    "$pattern": lambda old, new: new in (None, old),
    **dict.fromkeys(["$minimum", "$exclusiveMinimum", "$minLength", "$minItems"], _no_higher),
    **dict.fromkeys(["$maximum", "$exclusiveMaximum", "$maxLength", "$maxItems"], _no_lower),
}


def breaks(old, new, where=""):
    """The ways in which a program written for the old interface could fail with the new."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{where}: {old!r} became {new!r}"]
    found = []
    for key in {**old, **new}:
        if key in RULES:
            if not RULES[key](old.get(key), new.get(key)):
                found.append(f"{where} > {key}: {old.get(key)!r} became {new.get(key)!r}")
        elif key not in new:
            found.append(f"{where} > {key} is gone")
        elif key in old:
            found += breaks(old[key], new[key], f"{where} > {key}")
    return found


def _literal(value):
    value = value.value if isinstance(value, enum.Enum) else value
    return repr(float(value) if type(value) is int else value)


# Python

# What `**options` stands for.
_OPTIONS = inspect.signature(
    lambda *, replace=True, if_version=None, ttl=None, evictable=False, mutable=False: None
).parameters


def signature(function, *, has_self=False):
    parameters = list(inspect.signature(function).parameters.values())[has_self:]
    if parameters and str(parameters[-1]).startswith("**options"):
        named = {parameter.name for parameter in parameters}
        parameters[-1:] = [option for name, option in _OPTIONS.items() if name not in named]
    found = {"$order": [], "$required": [], "async": inspect.iscoroutinefunction(function)}
    for at, parameter in enumerate(parameters):
        unnamed = {
            parameter.POSITIONAL_ONLY: f"#{at}",
            parameter.VAR_POSITIONAL: "*",
            parameter.VAR_KEYWORD: "**",
        }
        name = unnamed.get(parameter.kind, parameter.name)
        if parameter.kind < parameter.KEYWORD_ONLY:
            found["$order"].append(name)
        found[f"({name})"] = {}
        if parameter.default is not parameter.empty:
            found[f"({name})"]["default"] = _literal(parameter.default)
        elif not name.startswith("*"):
            found["$required"].append(name)
    return found


def _member(kind, name):
    value = getattr(kind, name)
    if not callable(value):
        return "attribute"
    if name.startswith("__") and name != "__dlpack__":  # Python calls these, by position
        return "method"
    is_plain = inspect.isfunction(inspect.getattr_static(kind, name))
    return signature(value, has_self=is_plain) | {"needs an instance": is_plain}


def class_interface(kind, *, constructor=False):
    """What a class inherits from other packages is theirs to keep, so its bases stand for it."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tensorlib")]
    ours = ours or [kind]
    found = {"bases": {}}
    for base in kind.__mro__[1:]:
        if base in ours and base.__name__ in tl.__all__:
            found["bases"][base.__name__] = True
        elif base not in ours and not base.__name__.startswith("_"):
            found["bases"][f"{base.__module__.strip('_')}.{base.__name__}"] = True
    for name, value in (item for base in ours for item in vars(base).items()):
        is_special = name.endswith("__") and inspect.isfunction(value)
        if not name.startswith("_") or (is_special and name not in ("__init__", "__reduce__")):
            found[f".{name}"] = _member(kind, name)
    if constructor:
        found["()"] = signature(kind)
    return found


def python_interface(store):
    # The other classes are made by the library alone.
    constructed = ("Event", "Handle", "Info", "Layout", "Stats")
    found = {"__version__": type(tl.__version__).__name__}
    for name in tl.__all__:
        value = getattr(tl, name)
        if not callable(value):  # a type alias
            continue
        is_class = inspect.isclass(value)
        found[name] = (
            class_interface(value, constructor=name in constructed)
            if is_class
            else signature(value)
        )
    with store.watch() as watch:
        return found | {"Store.watch()": class_interface(type(watch))}


def dask_interface():
    from tensorlib.dask import NodeStore, from_tensor

    return {
        "NodeStore": class_interface(NodeStore, constructor=True),
        "from_tensor": signature(from_tensor),
    }


# The command


def _cli_parameter(parameter, hint):
    # typer has moved the range between releases.
    ranged = parameter if hasattr(parameter, "min") else getattr(parameter, "type", None)
    kinds = [hint, *typing.get_args(hint)]
    choices = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, enum.Enum)]
    variables = parameter.envvar or []
    found = {
        "takes a value": not getattr(parameter, "is_flag", False),
        "$minimum": getattr(ranged, "min", None),
        "$maximum": getattr(ranged, "max", None),
        "$enum": [choice.value for choice in choices[0]] if choices else None,
        "$required": ["number"] * (int in kinds or float in kinds) + ["whole"] * (int in kinds),
        "variables": dict.fromkeys([variables] if isinstance(variables, str) else variables, True),
        "default": None if parameter.required else _literal(parameter.default),
        "repeats": parameter.multiple or parameter.nargs == -1 or None,
    }
    return {key: value for key, value in found.items() if value not in (None, [], {})}


def _cli_command(command):
    hints = typing.get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    found = {"$order": [], "$required": []}
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            names = [f"#{len(found['$order'])}"]
            found["$order"].append((parameter.metavar or parameter.name).strip("[].").upper())
        if parameter.required:
            found["$required"].append(names[0])
        found |= dict.fromkeys(names, _cli_parameter(parameter, hints.get(parameter.name)))
    return found


def cli_interface(app):
    top = typer.main.get_command(app)
    helps = dict.fromkeys(top.context_settings.get("help_option_names", ["--help"]), True)
    commands = {name: _cli_command(command) for name, command in top.commands.items()}
    return _cli_command(top) | helps | commands


# HTTP


def _alternatives(schema, document):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        yield from _alternatives(document["components"]["schemas"][name], document)
    elif options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        for option in options:
            yield from _alternatives(option, document)
    else:
        yield schema


def _choices(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _parts(schema, convert, document):
    parts = {f".{name}": part for name, part in schema.get("properties", {}).items()}
    parts |= {"[]": schema["items"]} if "items" in schema else {}
    return {name: convert(part, document) for name, part in parts.items()}


def _accepted(schema, document):
    found = {"default": _literal(schema["default"])} if "default" in schema else {}
    for one in _alternatives(schema, document):
        if one.get("type") != "null":  # which only says that a parameter may be left out
            limits = {f"${key}": value for key, value in one.items() if f"${key}" in RULES}
            limits["$enum"] = _choices(one)
            found[one.get("type", "any")] = limits | _parts(one, _accepted, document)
    return found


def _returned(schema, document):
    alternatives = list(_alternatives(schema, document))
    types = [one.get("type") for one in alternatives]
    found = {"$types": None if None in types else types}
    for one in alternatives:
        found |= _parts(one, _returned, document)
        found |= {f"always has {name}": True for name in one.get("required", ())}
        found |= {f"may be {value}": True for value in _choices(one) or ()}
    return found


def _content(body, convert, document):
    content = body.get("content", {})
    return {kind: convert(media.get("schema", {}), document) for kind, media in content.items()}


def _operation(operation, document):
    body = operation.get("requestBody", {})
    found = {"body": _content(body, _accepted, document)}
    found["$required"] = ["body"] * body.get("required", False)
    found["$required"] += ["token"] * bool(operation.get("security", document.get("security")))
    for parameter in operation.get("parameters", ()):
        name = f"{parameter['in']} {parameter['name']}"
        name = name.lower() if parameter["in"] == "header" else name
        found[name] = _accepted(parameter["schema"], document)
        found["$required"] += [name] * parameter.get("required", False)
    for status, response in operation["responses"].items():
        found[status] = _content(response, _returned, document)
    return found


def http_interface(document):
    return {
        f"{method.upper()} {path}": _operation(operation, document)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
