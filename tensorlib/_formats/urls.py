"""Files and folders at URLs, through fsspec. Only the client reads them, never the service."""

import errno
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import IO, Any
from urllib.parse import quote, unquote, urlsplit

from .._core.errors import AccessDenied, InvalidInput, ServiceUnavailable, UnsupportedType
from .._core.text import format_size, quoted
from .feeds import Feed, Progress, Read, changed
from .structure import CHUNK

_URL = re.compile(r"([a-z]\w*::)*[a-z][\w+.-]*://", re.IGNORECASE | re.ASCII)
# Also with a space before it, or with one slash, as `pathlib` leaves it.
_LIKE_URL = re.compile(r"\s*([a-z]\w*::)*[a-z][\w+.-]+:/", re.IGNORECASE | re.ASCII)
# A password may hold any character, so after a colon that no port follows, it ends at the last @.
_USER = re.compile(r"(?<=://)(?:[^/?#\[]*:(?!\d+(?:[/?#]|\Z)).*|[^/?#]*)@", re.DOTALL)
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "hf": "huggingface_hub", "gs": "gcsfs", "gcs": "gcsfs"}
_EXTRA = "install tensorlib with its 'urls' extra"
# What the file systems call the facts that change with a file's content.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "modify")
_CONNECT_SECONDS, _SILENT_SECONDS = 30, 60


def is_url(path: object) -> bool:
    """`s3://a/b` is also a way to write the relative path `s3:/a/b`, which wins if it exists."""
    return isinstance(path, str) and bool(_URL.match(path)) and not os.path.lexists(path)


def shown(url: str) -> str:
    """Without the user, the password and the query, any of which may be a secret."""
    return _QUERY.sub("", _USER.sub("", url)) if _URL.match(url) else url


def mistyped(path: str) -> FileNotFoundError | None:
    """The error for a path that is not there, if it was probably meant as a URL."""
    if not _LIKE_URL.match(path) or os.path.lexists(path):
        return None
    reason = "No such file; give a URL as a str that begins like https://"
    return FileNotFoundError(errno.ENOENT, reason, shown(re.sub(":/+", "://", path.strip())))


def _texts(option: Any) -> Iterator[str]:
    """Any of which may be a secret."""
    if isinstance(option, Mapping | list | tuple):
        for each in option.values() if isinstance(option, Mapping) else option:
            yield from _texts(each)
    elif isinstance(option, str | bytes):
        yield from os.fsdecode(option).split()


class Site:
    """The file system of one load, and what that has downloaded."""

    def __init__(
        self, url: str, options: Mapping[str, Any], progress: Progress | None, stack: ExitStack
    ) -> None:
        self._url, self._progress, self._stack = url, progress, stack
        self._feeds: dict[str, Feed] = {}
        self._copies: dict[str, str] = {}
        self._downloaded, self._secrets = 0, {*_texts(options)}
        self.is_http = url.lower().startswith(("http://", "https://"))
        try:
            import fsspec
        except ImportError:
            raise UnsupportedType(f"a URL needs fsspec; {_EXTRA}") from None
        protocols = ["http"] if self.is_http else re.findall(r"(?:\A|::)([\w+.-]+)(?=:[:/])", url)
        for protocol in protocols:
            _require(fsspec, protocol)
        # An instance of our own, as a shared one would answer from the listings that it has cached.
        options = {**options, "skip_instance_cache": True}
        if self.is_http:
            with self.explained():
                self.fs, path = fsspec.filesystem("http", **_for_http(url, options)), url
                run = partial(fsspec.asyn.sync, self.fs.loop)
                stack.callback(run, run(self.fs.set_session).close)  # and with it each connection
        elif shown(url) != url and {"http", "https"} & {*protocols}:  # fsspec would log it
            raise InvalidInput("a chain of URLs takes no user or query; pass the open file instead")
        else:
            with self.explained():
                self.fs, path = fsspec.core.url_to_fs(url, **options)
            if (user := _USER.search(url)) and ":" in user[0] and user[0] in path:
                raise InvalidInput("this protocol takes no password in a URL; use storage_options=")
        with self.explained():
            self.root = Remote(self, path)

    @contextmanager
    def explained(self, done: int | None = None) -> Iterator[None]:
        """Each file system raises errors of its own, whose text may hold the URL."""
        try:
            yield
        except Exception as error:
            url, reason = shown(self._url), self._reason(error)
            status = getattr(error, "status", None) or getattr(
                getattr(error, "response", None), "status_code", None
            )
            if status == 412 or type(error).__name__ == "FileExpired":
                raise changed() from None
            if isinstance(error, FileNotFoundError) and done is None:
                is_folder = self.is_http and url.endswith("/")
                hint = "; HTTP cannot list a folder, so name a file or an index" * is_folder
                raise FileNotFoundError(errno.ENOENT, f"No such file{hint}", url) from None
            if status in (401, 403) or isinstance(error, PermissionError):
                raise AccessDenied(
                    f"{quoted(url)} was refused ({reason}); check the credentials"
                ) from None
            what = "failed" if done is None else f"was cut after {format_size(done)}"
            raise ServiceUnavailable(
                f"the transfer of {quoted(url)} {what} ({reason}), and nothing was stored; "
                "check the URL and its options, or try again"
            ) from None

    def _reason(self, error: Exception) -> str:
        if isinstance(status := getattr(error, "status", None), int):
            return f"status {status}" if status else type(error).__name__
        # After a redirect, the text may hold another URL, with secrets of its own.
        text = re.sub(r"\w+://\S+", "the URL", str(error))
        hidden = "".join(_USER.findall(self._url) + _QUERY.findall(self._url))
        words = {*re.split(r"[:@/?#&;=]", hidden), *re.split(r"[:@/?#&;=]", unquote(hidden))}
        for word in sorted(filter(None, words | self._secrets), key=len, reverse=True):
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", "***", text)
        return type(error).__name__ + (f": {quoted(text)}" if text else "")

    def feed(self, remote: "Remote") -> Feed:
        if remote.path not in self._feeds:
            self._feeds[remote.path] = feed = Feed(partial(self._open, remote.path), remote.name)
            self._stack.callback(feed.close)
        return self._feeds[remote.path]

    @cached_property
    def _folder(self) -> str:
        return self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorlib-"))

    def download(self, remote: "Remote") -> str:
        """The path of a copy. It has a name, as a folder may have more shards than can be open."""
        if remote.path not in self._copies:
            path = os.path.join(self._folder, str(len(self._copies)))
            with open(path, "wb") as file:
                self.feed(remote).copy_to(file, self._advance)
            self._copies[remote.path] = path
        return self._copies[remote.path]

    def _advance(self, nbytes: int) -> None:
        self._downloaded += nbytes
        if self._progress:
            self._progress(self._downloaded, 0)

    @contextmanager
    def _open(self, path: str) -> Iterator[tuple[Read, int | None]]:
        with self.explained():
            if self.is_http:
                file = self._get(path)
                size, version = _size_and_version(file.r.headers)
            else:
                size, *_ = version = self._version(path)
                # To the Hub, 0 means one request for all of it. Most others need a real size.
                block = 0 if self.fs.protocol == "hf" else 2 * CHUNK
                file = self.fs.open(path, "rb", block_size=block)
        done = 0

        def read(count: int) -> bytes:
            nonlocal done
            with self.explained(done):
                data: bytes = file.read(count)
            done += len(data)
            with self.explained(done):
                is_mixed = not data and version and self._has_changed(path, version)
                if not is_mixed and size is not None and (done > size if data else done < size):
                    raise EOFError(f"it was said to have {size} bytes")
            if is_mixed:
                raise changed()
            return data

        try:
            yield read, size
        finally:
            with suppress(Exception):
                file.close()

    def _get(self, url: str, **headers: str) -> Any:
        """One request for all of it, which needs neither HEAD nor ranges of the server."""
        headers = {"Accept-Encoding": "identity", **self.fs.kwargs.get("headers", {}), **headers}
        # With no size, fsspec would ask for it first, and log the URL as it does so.
        return self.fs.open(url, "rb", block_size=0, size=-1, headers=headers)

    def _version(self, path: str) -> Any:
        self.fs.invalidate_cache()
        return tuple(map(self.fs.info(path).get, _VERSION_KEYS))

    def _has_changed(self, path: str, version: Any) -> bool:
        """A file that is written in place, or read in ranges, may come from two versions."""
        if not self.is_http:
            return bool(self._version(path) != version)
        # A link may be good for one request, or have expired, which says nothing of the bytes.
        with suppress(Exception), self._get(path, Range="bytes=0-0") as again:
            return bool(again.r.headers.get(version[0], version[1]) != version[1])
        return False


def _require(fsspec: Any, protocol: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise UnsupportedType(
            f"there is no such file, and fsspec knows no protocol {quoted(protocol)}; use one such "
            "as https, s3, gs or hf"
        ) from None
    except ImportError as error:
        remedy = f"run `pip install {_PACKAGES[protocol]}`" if protocol in _PACKAGES else error
        remedy = _EXTRA if protocol in ("http", "https") else remedy
        raise UnsupportedType(f"{protocol}:// needs a package that is missing; {remedy}") from None


def _for_http(url: str, options: dict[str, Any]) -> dict[str, Any]:
    from aiohttp import ClientTimeout
    from fsspec.config import conf

    options = conf.get("http", {}) | conf.get("https", {}) | options
    # By default aiohttp ends any download after five minutes, ignores $HTTPS_PROXY, and spells a
    # URL in its own way, which breaks a signature.
    timeout = ClientTimeout(None, sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
    session = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    is_encoded = bool(re.fullmatch(r"https?://[!-~]+", url))
    session |= options.get("client_kwargs", {})
    return {"encoded": is_encoded, **options, "client_kwargs": session}


def _size_and_version(headers: Any) -> tuple[int | None, Any]:
    """The version is a header's name and its value, or None."""
    is_plain = headers.get("Content-Encoding", "identity") == "identity"
    size = int(headers["Content-Length"]) if is_plain and "Content-Length" in headers else None
    key = "ETag" if is_plain and "ETag" in headers else "Last-Modified"
    # A server that makes each reply anew gives the present time, which tells nothing.
    return size, None if headers.get(key) in (None, headers.get("Date")) else (key, headers[key])


class Remote:
    """As much of a `pathlib.Path` as reading a folder takes."""

    def __init__(self, site: Site, path: str, kind: str | None = None) -> None:
        self._site, self.path = site, path
        last = unquote(urlsplit(shown(path)).path) if site.is_http else path
        self.name = posixpath.basename(last.rstrip("/"))
        self.suffix = posixpath.splitext(self.name)[1]
        self._kind = "file" if site.is_http else kind

    def __str__(self) -> str:
        return shown(self._site.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self._site, posixpath.join(self.path, name))

    def with_name(self, name: str) -> "Remote":
        if not self._site.is_http:
            return Remote(self._site, posixpath.join(posixpath.dirname(self.path), name))
        url = urlsplit(self.path)  # its query stays, as one token may be for the whole folder
        path = posixpath.join(posixpath.dirname(url.path), quote(name))
        return Remote(self._site, url._replace(path=path).geturl())

    def _is(self, kind: str) -> bool:
        if self._kind is None:
            with suppress(FileNotFoundError), self._site.explained():
                self._kind = self._site.fs.info(self.path)["type"]
        return self._kind is not None and (self._kind == "directory") == (kind == "directory")

    def is_dir(self) -> bool:
        return self._is("directory")

    def is_file(self) -> bool:
        return self._is("file")

    def iterdir(self) -> Iterator["Remote"]:
        with self._site.explained():
            found = self._site.fs.ls(self.path, detail=True)
        for each in found:
            if each["name"].strip("/") != self.path.strip("/"):  # S3 may list the folder itself
                yield Remote(self._site, each["name"].rstrip("/"), each["type"])

    def feed(self) -> Feed:
        return self._site.feed(self)

    def open(self, mode: str) -> IO[bytes]:
        return open(self._site.download(self), mode)
