"""Sharded safetensors: an index, and the files that it names."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from .._core.dtype import Array
from .._core.errors import InvalidInput
from .._core.text import quoted
from .structure import NOTE

T = TypeVar("T")

SUFFIX = ".safetensors.index.json"


class Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def is_index(document: object) -> bool:
    return isinstance(document, dict) and "weight_map" in document


def weights_among(names: list[str]) -> list[str]:
    """The files in a model's folder that could stand for its weights: an index comes first."""
    indexes = [name for name in names if name.endswith(SUFFIX)]
    return indexes or [name for name in names if name.endswith(".safetensors")]


def missing(shard: str) -> InvalidInput:
    return InvalidInput(f"its shard {quoted(shard)} is missing; put it beside the index")


def is_plain_name(name: str) -> bool:
    """Whether it can only be that of a file in the same folder."""
    is_short = name.isprintable() and len(name.encode()) <= 255
    return is_short and "/" not in name and name not in ("", ".", "..")


def parse_index(document: object) -> Index:
    try:
        index = msgspec.convert(document, Index)
    except (msgspec.ValidationError, ValueError) as error:
        raise InvalidInput(f"the safetensors index is malformed: {quoted(str(error))}") from None
    for shard in set(index.weight_map.values()):
        if not is_plain_name(shard):
            raise InvalidInput(f"the index names {quoted(shard)}, which is not a file beside it")
    return index


def gather(
    document: object, read: Callable[[str], tuple[dict[str, T], dict[str, str]]]
) -> tuple[dict[str, T], dict[str, str]]:
    """The tensors and metadata of all shards, checked against the index and in its order."""
    index = parse_index(document)
    found: dict[str, T] = {}
    texts: dict[str, str] = {}
    for shard in dict.fromkeys(index.weight_map.values()):
        tensors, more = read(shard)
        for name in tensors:
            if index.weight_map.get(name) != shard:
                raise InvalidInput(
                    f"the index is inconsistent: {quoted(shard)} has {quoted(name)}, which the "
                    "index does not put there"
                )
        found.update(tensors)
        texts.update(more)
    for name, shard in index.weight_map.items():
        if name not in found:
            raise InvalidInput(f"the index is inconsistent: {quoted(shard)} lacks {quoted(name)}")
    if isinstance(note := (index.metadata or {}).get(NOTE), str):
        texts[NOTE] = note
    return {name: found[name] for name in index.weight_map}, texts


def encode_index(shards: dict[str, dict[str, Array]], note: str | None) -> bytes:
    total = sum(array.nbytes for arrays in shards.values() for array in arrays.values())
    metadata = {"total_size": total} | ({NOTE: note} if note else {})
    weight_map = {name: shard for shard, arrays in shards.items() for name in arrays}
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=1).encode()
