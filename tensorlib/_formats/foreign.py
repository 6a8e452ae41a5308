"""Files that are recognised but not read, and what to do with each.

Loading CSV or HDF5 takes choices that are the user's, so the error gives a line of Python to edit.
"""

import re

from .structure import PICKLE_ADVICE

_GZIP = b"\x1f\x8b"
_CSV = re.compile(r"\.(csv|tsv)(\.gz)?\Z", re.IGNORECASE)
_HDF5 = re.compile(r"\.(h5|hdf5|he5)(\.gz)?\Z", re.IGNORECASE)
_JSON = re.compile(rb'[^\[{]*[\[{][\s\[]*([-0-9"\]}]|true|false|NaN|Infinity|\Z)')
_BY_MAGIC = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": (
        "a web page, such as a folder's listing or a login form; name the data's own file, or "
        "the index of its shards"
    ),
    rb"FEA1": "Feather version 1; write it again as version 2",
    rb"\x80[\x02-\x05]": f"a pickle; {PICKLE_ADVICE}",
}


def only_resembles_json(head: bytes, path: str | None) -> bool:
    """As CSV does that begins `[id],[name]`, and HDF5 that begins with a block of zeros."""
    is_named = _CSV.search(path or "") or _HDF5.search(path or "")
    return bool(is_named) and not _JSON.match(head.replace(b"\0", b""))


def explain(head: bytes, path: str | None, is_local: bool = True) -> str:
    for magic, what in _BY_MAGIC.items():
        if re.match(magic, head):
            return f"the file is {what}"
    # As a literal, any path is printable, and is one value in the line.
    source, is_gzip = "path" if path is None else repr(path), head.startswith(_GZIP)
    imports = "import gzip, " if is_gzip else "import "
    if csv := _CSV.search(path or ""):
        # pyarrow takes only paths that are UTF-8, and decompresses whatever ends in .gz.
        if is_gzip or csv[2] or not (path or "").isprintable():
            source = f"{'gzip.' * is_gzip}open({source}, 'rb')"
        options = _csv_options(b"" if is_gzip else head, csv[1].lower() == "tsv")
        what = f"{csv[1].upper()}, which does not record its types"
        line = f"{imports}pyarrow.csv as csv; store.put(name, csv.read_csv({source}{options}))"
    elif head.startswith(b"\x89HDF") or _HDF5.search(path or ""):
        what, source = "HDF5, which needs h5py", f"gzip.open({source})" if is_gzip else source
        line = (
            f"{imports}h5py; f = h5py.File({source}); keys = []; f.visit(keys.append); "
            "store.put(name, {k: f[k][()] for k in keys if isinstance(f[k], h5py.Dataset)})"
        )
    elif is_gzip:
        what = "compressed with gzip, so decompress it first"
        line = (
            f"{imports}shutil, tempfile; f = tempfile.NamedTemporaryFile(); shutil.copyfileobj("
            f"gzip.open({source}), f); f.flush(); store.load(name, f.name); f.close()"
        )
    else:
        return (
            "the file is not .npy, .npz, safetensors, Arrow, Parquet or JSON, or its start is cut "
            f"off: it begins with {head[:16]!r}. Read it with NumPy, or if it is CSV with "
            "pyarrow.csv.read_csv, and put the result, or send raw bytes over HTTP with a dtype "
            "and a shape"
        )
    where = "In Python" if is_local or path is None else "Once it is saved as a local file"
    return f"the file is {what}. {where}, this loads it: {line}"


def _csv_options(head: bytes, has_tabs: bool) -> str:
    """For what spreadsheets write under these names: semicolons, and UTF-16."""
    header = head.partition(b"\n")[0]
    delimiter = "\t" if has_tabs else max(",;\t", key=lambda mark: header.count(mark.encode()))
    options = "" if delimiter == "," else f", parse_options=csv.ParseOptions({delimiter=})"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        options += ", read_options=csv.ReadOptions(encoding='utf-16')"
    return options
