"""The commands' way to a store: the Python client, so that they need no HTTP."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.control import Connection, Lost
from tensorlib._core.directory import Directory, check_default_owner, read_description, resolve_path
from tensorlib._core.info import describe
from tensorlib._core.manifest import Manifest
from tensorlib._core.mapped import MappedObject
from tensorlib._core.selection import Part, choose
from tensorlib._core.text import quoted

from .output import note

_TIMEOUT = 3.0  # long enough for a restart, and short for someone at a prompt


def connect(path: str | None) -> tl.Store:
    check_default_owner(path := resolve_path(path))
    if read_description(path) is None:
        raise tl.ServiceUnavailable(
            f"there is no store at {quoted(path)}; run `tensorlib serve`, or name another with "
            "--store. In a container, mount the service's volume and set TENSORLIB_STORE to it"
        )
    return tl.connect(path, timeout=_TIMEOUT)


def missing(store: tl.Store, names: list[str]) -> tl.NotFound:
    return tl.NotFound(
        f"no tensor is named {' or '.join(map(quoted, names))} in {quoted(store.path)}; "
        "`tensorlib ls` lists the names"
    )


def described(
    store: tl.Store, names: Iterable[str], skip_damaged: bool = False
) -> Iterator[tuple[tl.Info, Manifest]]:
    """Each name that still exists. A service that does not answer is asked only once."""
    directory = Directory(store.path)
    origin, service = directory.origin(), None
    with suppress(Lost):
        service = Connection(store.path)  # which closes when it is dropped
    for name in names:
        try:
            if (header := directory.current(name)) is None:
                continue
            manifest = header.decode()
        except tl.Damaged as error:
            if not skip_damaged:
                raise
            note(f"warning: {quoted(name)} is left out: {error}")
            continue
        held = None
        try:
            if service:
                held = service.call(protocol.IsHeld(header.id), deadline=time.monotonic())
        except tl.NotFound:  # replaced just now, and freed
            held = False
        except (Lost, tl.ServiceUnavailable):
            service = None
        yield describe(store.path, header, origin, held), manifest


def chosen(
    store: tl.Store, name: str, member: str | None, index: str | None, take: str | None, wait: float
) -> tuple[MappedObject, Part]:
    try:
        value = store.get(name, timeout=wait)
    except tl.NotFound:
        if wait:
            raise
        raise missing(store, [name]) from None
    stored: Any = value.__tensorlib_part__()[0]
    return stored, choose(stored.manifest, name, member, index, take, "--member")
