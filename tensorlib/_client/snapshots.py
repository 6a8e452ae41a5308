"""The part of Store that writes the store to disk, and brings it back."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from .._core.arguments import plain_text
from .._core.control import Connection
from .._core.errors import InvalidInput, UnsupportedType
from .._core.text import warn
from .._formats.snapshots import Restored, Snapshot
from .connection import Link
from .linking import _Links

T = TypeVar("T")


def _folder(path: str | os.PathLike[str]) -> str:
    text = plain_text(os.fspath(path) if isinstance(path, os.PathLike) else path, "a folder")
    if not text or "\0" in text or "://" in text:
        raise InvalidInput("a snapshot goes in a folder of this machine; give that folder's path")
    return os.path.abspath(text)


class _Snapshots(_Links):
    def snapshot(
        self, dir: str | os.PathLike[str], prefix: str = "", *, overwrite: bool = False
    ) -> Snapshot:
        """Write the names, as they are at one moment, to a folder on disk.

        The store goes on working meanwhile. This process writes the files, so the service needs no
        access to the folder, and a member of the read group may take a snapshot. On return it is
        synced, and has replaced the one that was there. Until then that one stays whole, whatever
        fails. Only what has changed since that one is written.

        A mutable tensor is copied as it is when its turn comes, so writes to it during the call
        may be in the snapshot in part. Queues, channels and nameless objects are left out, with a
        `RuntimeWarning` if there are any.

        Args:
            dir: The folder, which is made if it is missing. The call waits while another snapshot
                or a restore uses it.
            prefix: Take only the names that start with this.
            overwrite: Replace the folder's snapshot even if it is of another store or prefix.

        Returns:
            A `Snapshot`, with the counts.

        Raises:
            OSError: The disk is full, or has failed.
            InvalidInput: The folder has a snapshot of names that `prefix` leaves out, or one that
                this store has neither written nor restored.
            Busy: A write needed the room of old versions that were kept for this snapshot, and
                the snapshot did not get to them within the service's `--stall-timeout`.
            Damaged: A value in the store is damaged, and the snapshot has all the others. Or the
                folder's index is damaged or newer than this release, and nothing was changed.

        Example:
            >>> _ = store.put("model/weights", np.ones(1000))
            >>> store.snapshot("backup", "model/").names
            1
            >>> store.snapshot("backup", "model/").written
            0
        """
        from .._formats.snapshots.writing import take_snapshot

        how = self._link.directory, _folder(dir), plain_text(prefix, "a prefix"), bool(overwrite)
        taken = self._alone(lambda connection: take_snapshot(connection, *how))
        if taken.left_out:
            warn(f"a snapshot has only names, so it leaves out the {', '.join(taken.left_out)}")
        return taken

    def restore(
        self, dir: str | os.PathLike[str], prefix: str = "", *, replace: bool = True
    ) -> Restored:
        """Bring back the names of a snapshot, each as it was. This process reads the files.

        The names appear one by one, in the order of their puts, and each is checked first. Names
        that are not in the snapshot stay, and those whose time of expiry has passed are left out.
        A name has the version that it had if the store's counter is still below that, as in a new
        store, and else the next one. Handles and pickles from before do not lead to it.

        Args:
            dir: The snapshot's folder.
            prefix: Restore only the names that start with this.
            replace: With `False`, a name that the store has stays as it is.

        Returns:
            A `Restored`, with the counts.

        Raises:
            NotFound: There is no snapshot in the folder.
            Damaged: Some files are damaged. The message names them and what they held, and all
                else is restored. Or the snapshot is newer than this release.
            StoreFull: A value does not fit, even after evicting and spilling. Those before it stay.

        Example:
            >>> _ = store.put("model/weights", np.arange(3), metadata={"epoch": 7})
            >>> _ = store.snapshot("backup", "model/")
            >>> store.delete("model/weights")
            >>> store.restore("backup").names, store.get("model/weights").metadata
            (1, {'epoch': 7})
        """
        from .._formats.snapshots.reading import restore_snapshot

        how = _folder(dir), plain_text(prefix, "a prefix"), bool(replace)
        return self._alone(lambda connection: restore_snapshot(connection, *how))

    def _alone(self, work: Callable[[Connection], T]) -> T:
        """What the service keeps for the work ends with its connection. After a restart of the
        service, the work begins again."""
        try:
            with closing(Link(self.path, self._link.timeout)) as link:
                return link.run(work)
        except InvalidInput as error:
            if not str(error).startswith("the request is malformed"):
                raise
            raise UnsupportedType(
                "the service is too old for snapshots; upgrade it and restart it, which keeps its "
                "tensors"
            ) from error
