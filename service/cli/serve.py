"""The serve and token commands."""

import inspect
import os
import signal
from collections.abc import Callable
from dataclasses import Field, fields
from enum import StrEnum
from typing import Annotated, Any

import typer

from ..settings import Settings
from .options import StorePath


class LogFormat(StrEnum):
    plain = "plain"
    json = "json"


def _option(flag: str, **option: Any) -> Any:
    variable = "TENSORLIB_" + flag.upper().replace("-", "_")
    return typer.Option(f"--{flag}", **{"envvar": variable, **option})


def _size(text: str) -> int:
    from tensorlib._core.text import parse_size

    return parse_size(text)


def _group(name: str) -> int:
    import grp

    try:
        return int(name) if name.isascii() and name.isdigit() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise typer.BadParameter(
            f"there is no group {name!r}; create it, or give its number"
        ) from None


# By metavar: how to read the settings whose text typer does not convert.
_READERS: dict[str, Callable[[str], object]] = {
    "SIZE": _size,
    "GROUP": _group,
    "DIR": lambda path: os.path.abspath(path) if path else None,
}
_SETTINGS = [setting for setting in fields(Settings) if setting.metadata]


def _parameter(setting: Field[Any]) -> inspect.Parameter:
    """A setting as a parameter of `serve`, from which typer makes its flag."""
    flag, default = setting.name.replace("_", "-"), setting.default
    kind: Any = str | None if setting.metadata["metavar"] in _READERS else setting.type
    if default is True:
        flag, default = f"no-{flag}", False
    elif default == ():  # the flag is repeated, and so is singular
        flag, default, kind = flag.removesuffix("s"), None, list[str] | None
    hint = Annotated[kind, _option(flag, **setting.metadata)]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint
    )


def _value(setting: Field[Any], given: Any) -> Any:
    if setting.default is True:
        return not given
    if setting.default == ():
        return tuple(one for text in given or () for one in text.split(",") if one)
    read = _READERS.get(setting.metadata["metavar"])
    return read(given) if read and given is not None else given


def serve(
    *,
    store: StorePath = None,
    log_format: Annotated[
        LogFormat, _option("log-format", help="The form of log lines.")
    ] = LogFormat.plain,
    detach: Annotated[
        bool,
        _option("detach", help="Go on in the background, logging to service.log in the store."),
    ] = False,
    **given: Any,
) -> None:
    """Run the service. Tensors stay in the store when it stops."""
    from .detach import detached

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # process 1 has no default for it

    on_ready = detached() if detach else None  # forks, so before any thread exists

    from tensorlib._core.directory import resolve_path

    from .. import logs
    from ..main import run

    logs.configure(log_format is LogFormat.json)
    values = {setting.name: _value(setting, given[setting.name]) for setting in _SETTINGS}
    run(Settings(resolve_path(store), **values), log_format is LogFormat.plain, on_ready)


# typer reads a command's flags from its signature, so there the settings replace **given.
_store, *_others, _ = inspect.signature(serve).parameters.values()
_parameters = [_store, *map(_parameter, _SETTINGS), *_others]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}


def token(
    store: StorePath = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="The token that cannot write.")
    ] = False,
) -> None:
    """Print the token for the HTTP interface."""
    from tensorlib._core.directory import check_default_owner, resolve_path

    from ..tokens import find_token

    check_default_owner(path := resolve_path(store))
    print(find_token(path, read_only))
