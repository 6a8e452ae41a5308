"""Keeping other clients from the identifier of an unsealed object, as a draft has no name yet.

A claim is a name that counts only while it is held. The kernel knows who holds it, so the claim
of a client that has died is void at once.
"""

import os
from contextlib import suppress
from typing import Any

import tensorlib as tl

from .names import CLAIMED, ObjectID, is_held, name_of


def claim(store: tl.Store, object_id: ObjectID, facts: dict[str, Any]) -> tl.Value:
    """The claim, for the caller to hold. Raises AlreadyExists if another holds it."""
    name, own = name_of(object_id, CLAIMED), os.urandom(16).hex()
    while True:
        # Unlike a put and a get, this leaves no moment at which a new claim is not held.
        found = store.get_or_put(name, int, metadata={**facts, "by": own}, evictable=True)
        if found.metadata["by"] == own:
            return found
        version = found.version
        del found
        if is_held(store, name):
            raise tl.AlreadyExists(name)
        with suppress(tl.VersionConflict):
            store.delete(name, if_version=version, missing_ok=True)


def give_up(store: tl.Store, object_id: ObjectID) -> None:
    """Letting go is not enough, since a traceback or a forked child may hold the claim too."""
    store.delete(name_of(object_id, CLAIMED), missing_ok=True)
