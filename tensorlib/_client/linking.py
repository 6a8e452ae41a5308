"""The part of Store that gives stored bytes new names and versions, with no copy."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, Unpack

from .._core import protocol
from .._core.arguments import PutOptions, make_target, plain_name
from .._core.directory import is_at
from .._core.errors import InvalidInput, UnsupportedType
from .._core.handle import Handle, Path
from .._core.linking import Linker, Piece
from .._core.manifest import decode_manifest, encode_metadata
from .._core.nodes import root
from .._core.objectfile import SMALL, Header
from .._core.payload import Payload
from .._core.protocol import Sealed, Target
from .._ingest import plan
from .._source import Sourced
from .opening import Attached, from_reply
from .put import Progress, store_payload
from .reader import _Reader

# How a service that has no links refuses their manifests and requests.
_TOO_OLD = "the manifest", "a tensor of shape", "the request is malformed", "the service is too old"


@contextmanager
def _needing_links() -> Iterator[None]:
    try:
        yield
    except (InvalidInput, UnsupportedType) as error:
        if not str(error).startswith(_TOO_OLD):
            raise
        raise UnsupportedType(
            "the service is too old for link, update and rename; upgrade it and restart it, "
            "which keeps its tensors"
        ) from error


class _Links(_Reader):
    def link(
        self,
        name: str,
        value: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        **options: Unpack[PutOptions],
    ) -> Handle:
        """Store a value as `put` does, but point to the parts that this store already has.

        Those parts are each `Tensor`, `Bundle`, `Column` and `Pickled` that came from this store,
        and views of them. All else is copied, and that includes NumPy arrays and torch tensors
        that were made from stored ones. If nothing is left to point to, this is a plain `put`.

        A link keeps the whole of each object that it points into, even after that object's own
        name is gone. A link to a link points to the same objects, and not to the link.
        Clients of the first release cannot read links, so upgrade readers first.

        Args:
            name: The name, under the same rules as for `put`.
            value: A stored value or a view of one, or a nested dict of these and of anything else
                that `put` takes.
            metadata: JSON values to keep with this version. The source's are not taken over.
            **options: The options of `put`. A link to mutable tensors shows their changes, so
                `mutable=True` is needed for those, and refused for any others.

        Returns:
            The `Handle` of the new version.

        Raises:
            AlreadyExists: `replace` is `False`, and the name is taken.
            VersionConflict: The name is not at `if_version`.
            StoreFull: There is no room for the parts that are copied.
            InvalidInput: `mutable` does not match a stored part.
            LimitExceeded: The stored parts are in more than 64 objects.

        Example:
            >>> _ = store.put("data", np.arange(10))
            >>> _ = store.link("val", store.get("data")[8:])
            >>> _ = store.link("both", {"x": store.get("data"), "y": np.ones(10)})
            >>> store.get("val").tolist(), store.info("val").link
            ([8, 9], True)
        """
        target, encoded = make_target(name, **options), encode_metadata(metadata)
        # The sources are held until the link is stored, even if `value` makes its members anew.
        pieces, sources = dict[Path, Piece](), list[Attached]()

        def is_stored(member: Any, path: Path) -> bool:
            if not isinstance(member, Sourced):
                return False
            source, place = member.__tensorlib_part__()
            if not isinstance(source, Attached) or not self._has(source):
                return False
            pieces[path] = Piece(source.header, source.node_at(place))
            sources.append(source)
            return True

        if is_stored(value, ()):
            top = pieces.pop(())
        else:
            rest = plan(value, metadata, is_stored)
            if not pieces:
                return self._put(rest, target)
            manifest = decode_manifest(rest.manifest, rest.data_size)
            header = Header("", 0, b"", b"", 0, 0)  # plain values need no base
            if manifest.entries:
                sources.append(self._share(rest, target.mutable))
                header = sources[-1].header
            top = Piece(header, root(manifest))
        target.link = True
        with _needing_links():
            return self._put(Payload(Linker(pieces).manifest(top, encoded), 0, []), target)

    def update(
        self,
        name: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        ttl: float | EllipsisType | None = ...,
        if_version: int | None = None,
    ) -> Handle:
        """Give a name a new version that has the same bytes, and other metadata or expiry.

        No data is copied. The new version is a link, so what `link` says of those applies. It is
        evictable or mutable if the old one was. A spilled value is first brought back.

        Args:
            name: The name to update.
            metadata: JSON values that replace all of the old ones. `None` keeps those.
            ttl: Remove the name this many seconds from now; with `None`, never. If it is left out,
                the time of expiry stays as it is.
            if_version: Fail unless the name is at this version.

        Returns:
            The `Handle` of the new version.

        Raises:
            NotFound: There is no such name.
            VersionConflict: The name is not at `if_version`.
            StoreFull: There is no room for the link, which usually takes one page.

        Example:
            >>> first = store.put("emb", np.ones(3), metadata={"stage": "test"}, ttl=60)
            >>> _ = store.update("emb", metadata={"stage": "live"}, ttl=None)
            >>> store.info("emb").metadata, store.info("emb").expires
            ({'stage': 'live'}, None)
        """
        checked = make_target(name, if_version=if_version, ttl=None if ttl is ... else ttl)
        seconds = 0 if ttl is None else checked.ttl
        request = protocol.Update(os.urandom(16), plain_name(name), None, False, checked.if_version)
        request.ttl = seconds
        return self._handle(self._derive(request, metadata), checked)

    def rename(
        self, name: str, to: str, *, replace: bool = False, if_version: int | None = None
    ) -> Handle:
        """Move a value to another name, with its metadata and its expiry, as a new version.

        The new name appears before the old one goes, so a reader that tries the old and then the
        new always finds the value. No data is copied. The new version is a link, so what `link`
        says of those applies. A spilled value is first brought back.

        Args:
            name: The name that it has.
            to: The name that it gets.
            replace: Take the place of a value that is named `to`, in one step.
            if_version: Fail unless `name` is at this version.

        Returns:
            The `Handle` of the new version.

        Raises:
            NotFound: There is no such name.
            AlreadyExists: `to` is taken, and `replace` is `False`.
            VersionConflict: `name` is not at `if_version`.
            StoreFull: There is no room for the link, which usually takes one page.

        Example:
            >>> _ = store.put("staging", [1, 2])
            >>> _ = store.rename("staging", "live", replace=True)
            >>> store.get("live").tolist(), "staging" in store
            ([1, 2], False)
        """
        checked = make_target(to, replace, if_version)
        how = checked.name, checked.replace, checked.if_version
        request = protocol.Update(os.urandom(16), plain_name(name), *how)
        return self._handle(self._derive(request, None), checked)

    def _link_part(
        self,
        target: Target,
        name: str,
        member: str | None = None,
        index: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Handle:
        """For the command, which chooses in text. Some rows of a table are a table here."""
        request = protocol.LinkPart(os.urandom(16), target, plain_name(name), member, index)
        return self._handle(self._derive(request, metadata), target)

    def _derive(
        self, request: protocol.Update | protocol.LinkPart, metadata: Mapping[str, Any] | None
    ) -> Sealed:
        """Have the service make a link. Metadata too large for a message goes in an object."""
        if metadata is not None and len(encoded := encode_metadata(metadata)) > SMALL:
            held = self._share(plan({}, metadata), False)
            request.metadata_of = held.header.id
        elif metadata is not None:
            request.metadata = encoded
        with _needing_links():
            return self._link.call(request)

    def _has(self, source: Attached) -> bool:
        """Whether it holds a sealed object of this store, perhaps by another mount."""
        directory = self._link.directory
        if not source.header.version or source.mapping is None:
            return False
        path = directory.objects + source.header.id.encode()
        return source.directory.path == directory.path or is_at(source.inode, path)

    def _share(self, payload: Payload, mutable: bool) -> Attached:
        link, target = self._link, Target(mutable=mutable, hold=True)
        return store_payload(link, payload, target, lambda c, _: from_reply(link, c))

    def _handle(self, sealed: Sealed, target: Target) -> Handle:
        return Handle(self.path, sealed.id, target.name, sealed.version, sealed.origin)

    def _put(self, payload: Payload, target: Target, progress: Progress | None = None) -> Handle:
        sealed = store_payload(self._link, payload, target, lambda _, done: done, None, progress)
        return self._handle(sealed, target)
