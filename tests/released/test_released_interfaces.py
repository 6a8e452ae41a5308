"""A program written against release 1 still runs. The frozen files are never made again."""

import copy
import enum
import json
import os
from typing import Annotated

import httpx
import pytest
import typer
from support import need, released
from support.released import breaks, class_interface, cli_interface, http_interface, signature

from tensorlib_service.cli import app


def frozen(name):
    return json.loads((released.DATA / f"{name}.json").read_text())


def test_python(store):
    assert breaks(frozen("python"), released.python_interface(store)) == []


def test_dask():
    need("distributed")
    assert breaks(frozen("dask"), released.dask_interface()) == []


def test_the_command():
    assert breaks(frozen("cli"), cli_interface(app)) == []


def test_http(http):
    document = http.get("/openapi.json").json()
    assert breaks(http_interface(frozen("openapi")), http_interface(document)) == []


def test_the_variables_that_have_no_flag(serve):
    tokens = {"TENSORLIB_TOKEN": "w" * 32, "TENSORLIB_READ_TOKEN": "r" * 32}
    service = serve(http=True, env=os.environ | tokens)
    for token, status in (("w", 404), ("r", 403), ("x", 401)):
        headers = {"Authorization": f"Bearer {token * 32}"}
        reply = httpx.delete(f"{service.url}/v1/tensors/a", headers=headers, trust_env=False)
        assert reply.status_code == status


# The comparisons tell additions from breaks.

OPTIONS = "replace=True, if_version=None, ttl=None, evictable=False, mutable=False"


@pytest.mark.parametrize(
    ("parameters", "is_break"),
    [
        ("name, size=1, *, wait=0, **options", False),
        ("name=None, size=1.0, wait=0, more=2, *, extra=None, **options", False),
        (f"name, size=1, *, wait=0, {OPTIONS}", False),
        (f"name, size=1, *, wait=0, {OPTIONS.replace('ttl=None, ', '')}", True),
        (f"name, size=1, *, wait=0, {OPTIONS.replace('True', 'False')}", True),
        ("name, size=1, **options", True),
        ("key, size=1, *, wait=0, **options", True),
        ("name, more=2, size=1, *, wait=0, **options", True),
        ("name, *, size=1, wait=0, **options", True),
        ("name, /, size=1, *, wait=0, **options", True),
        ("name, size=2, *, wait=0, **options", True),
        ("name, size=1, *, wait=False, **options", True),
        ("name, size, *, wait=0, **options", True),
        ("name, size=1, *, wait=0, extra, **options", True),
    ],
)
def test_comparing_signatures(parameters, is_break):
    old = signature(lambda name, size=1, *, wait=0, **options: None)
    assert bool(breaks(old, signature(eval(f"lambda {parameters}: None")))) == is_break


def test_comparing_classes():
    members = {"size": property(len), "get": lambda self: 0, "__len__": lambda self: 0}

    async def get(self): ...

    def broken_by(bases=(KeyError,), **changes):
        changed = {name: value for name, value in (members | changes).items() if value}
        old, new = type("Old", (KeyError,), members), type("New", bases, changed)
        return bool(breaks(class_interface(old), class_interface(new)))

    assert not broken_by((KeyError, ValueError), more=property(len))
    assert broken_by((LookupError,))
    assert broken_by(size=None)
    assert broken_by(__len__=None)
    assert broken_by(size=lambda self: 0)
    assert broken_by(get=lambda self, name: 0)
    assert broken_by(get=get)


def command(
    name="put",
    arguments="name: str, file: str",
    kind="float",
    option="'--wait', envvar='WAIT', min=0",
    default="= 0",
    styles="plain json",
    more="",
):
    scope = {"Annotated": Annotated, "typer": typer, "Style": enum.StrEnum("Style", styles)}
    wait = f"wait: Annotated[{kind}, typer.Option({option})] {default}"
    exec(f"def run({arguments}, *, {wait}, style: Style = 'plain', {more}): ...", scope)
    made = typer.Typer(add_completion=False)
    made.callback()(lambda: None)
    made.command(name)(scope["run"])
    return cli_interface(made)


@pytest.mark.parametrize(
    ("change", "is_break"),
    [
        ({"more": "quiet: bool = False"}, False),
        ({"arguments": "name: str, file: Annotated[str, typer.Argument()] = '-'"}, False),
        ({"option": "'--wait', '-w', envvar=['WAIT', 'PATIENCE']"}, False),
        ({"styles": "plain json table"}, False),
        ({"name": "add"}, True),
        ({"arguments": "file: str, name: str"}, True),
        ({"arguments": "name: str, file: str, format: str"}, True),
        ({"option": "'--timeout', envvar='WAIT', min=0"}, True),
        ({"option": "'--wait', min=0"}, True),
        ({"option": "'--wait', envvar='WAIT', min=1"}, True),
        ({"option": "'--wait', envvar='WAIT', min=0, max=9"}, True),
        ({"kind": "int"}, True),
        ({"default": "= 1"}, True),
        ({"default": ""}, True),
        ({"styles": "plain"}, True),
        ({"more": "user: Annotated[str, typer.Option()]"}, True),
    ],
)
def test_comparing_commands(change, is_break):
    assert bool(breaks(command(), command(**change))) == is_break


LIST = ("paths", "/v1/tensors", "get")
LIMIT = (*LIST, "parameters", 2)
BODY = ("paths", "/v1/tensors/{name}", "put", "requestBody", "content")
LISTED = ("components", "schemas", "Listed")
NEW = {"name": "sort", "in": "query", "schema": {"type": "string"}}


@pytest.mark.parametrize(
    ("path", "value", "is_break"),
    [
        (("paths", "/v1/more"), {"get": {"responses": {}}}, False),
        ((*LIST, "parameters", slice(0, 0)), [NEW], False),
        ((*LIST, "responses", "503"), {}, False),
        ((*LIMIT, "schema", "maximum"), 2000, False),
        ((*LISTED, "properties", "owner"), {"type": "string"}, False),
        (LIST, None, True),
        ((*LIST, "parameters", slice(0, 0)), [NEW | {"required": True}], True),
        ((*LIST, "responses", "200"), None, True),
        ((*LIMIT, "name"), "count", True),
        ((*LIMIT, "required"), True, True),
        ((*LIMIT, "schema", "default"), 50, True),
        ((*LIMIT, "schema", "maximum"), 500, True),
        ((*LIMIT, "schema", "enum"), [100], True),
        ((*BODY, "application/json"), None, True),
        ((*BODY, "application/json", "schema", "required"), ["data", "dtype"], True),
        ((*LISTED, "properties", "held"), None, True),
        ((*LISTED, "properties", "version", "type"), "string", True),
        ((*LISTED, "required"), ["name"], True),
        (("paths", "/healthz", "get", "security"), None, True),
    ],
)
def test_comparing_routes(path, value, is_break):
    old = frozen("openapi")
    node = new = copy.deepcopy(old)
    for key in path[:-1]:
        node = node[key]
    if value is None:
        del node[path[-1]]
    else:
        node[path[-1]] = value
    assert bool(breaks(http_interface(old), http_interface(new))) == is_break
