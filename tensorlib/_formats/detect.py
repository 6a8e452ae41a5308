"""Telling formats apart by their first bytes."""

import codecs

from .._core.errors import InvalidInput, UnsupportedType

HEAD_BYTES = 64

PICKLE_ADVICE = (
    "pickles are never loaded, as they can run code. If you trust this one, load it yourself "
    "(torch.load(path, weights_only=True)) and put the result, or convert it to safetensors"
)

_MAGIC = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PAR1": "parquet",
}
_KNOWN_OTHERS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"\x1f\x8b": "compressed with gzip; decompress it first",
    b"\x89HDF": "HDF5; read it with h5py and put the arrays",
    b"FEA1": "Feather version 1; write it again as version 2",
}


def detect(head: bytes) -> str:
    """One of npy, zip, arrow, parquet, safetensors and json."""
    if not head:
        raise InvalidInput("the file is empty")
    # First, as its length field can begin like any of the others.
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    for magic, name in _MAGIC.items():
        if head.startswith(magic):
            return name
    for magic, what in _KNOWN_OTHERS.items():
        if head.startswith(magic):
            raise UnsupportedType(f"the file is {what}")
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise UnsupportedType(f"the file is a pickle; {PICKLE_ADVICE}")
    marks = codecs.BOM_UTF8 + codecs.BOM_UTF16_LE
    if head.lstrip(marks + b" \t\r\n\0")[:1] in (b"{", b"[", b""):
        return "json"
    raise UnsupportedType(
        "the file is not .npy, .npz, safetensors, Arrow, Parquet or JSON, or its start is cut off: "
        f"it begins with {head[:16]!r}. Read it with NumPy and put the array, or send raw bytes "
        "over HTTP with a dtype and a shape"
    )


def check_length(what: str, needed: int, size: int | None) -> None:
    if size is not None and size < needed:
        raise InvalidInput(f"{what} is truncated: it needs {needed} bytes, and has {size}")
    if size is not None and size > needed:
        raise InvalidInput(
            f"{what} is inconsistent: its tensors end at byte {needed}, but it has {size} bytes"
        )
