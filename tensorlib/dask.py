"""Dask: a store on each node, and stored tensors as Dask arrays. Needs the ``dask`` extra."""

import asyncio
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._client.launch import connect, start_service
from ._client.store import Store
from ._core.control import is_served
from ._core.directory import Directory, check_default_owner, resolve_path
from ._core.errors import InvalidInput, UnsupportedType
from ._core.objectfile import MUTABLE
from ._core.text import parse_size, quoted
from ._stored import Stored
from ._tensor import Tensor

try:
    import dask.array
    from dask.base import tokenize
    from distributed import WorkerPlugin
except ImportError as error:
    raise ImportError(
        f"tensorlib.dask needs Dask ({error}); install tensorlib with its 'dask' extra"
    ) from error

__all__ = ["NodeStore", "from_tensor"]

_TOKEN = "TENSORLIB_READ_TOKEN"


class NodeStore(WorkerPlugin):  # type: ignore[misc]
    """A worker plugin that gives each node one store, which `tensorlib.connect()` then finds.

    Register it with `client.register_plugin(NodeStore(...))`. A service that already runs is used
    as it is. One that the plugin starts outlives the workers, and runs until `tensorlib stop`.

    Args:
        peers: The networks or URLs of the nodes, as for `--peer`. One machine needs none.
        token: The read-only secret that the nodes share. The default is `$TENSORLIB_READ_TOKEN`.
        path: The store's directory on each node, with the same default as for `connect`.
        port: The port on which the nodes' services reach each other.
        capacity: The most memory that each store may use, in bytes or as text such as `"8GiB"`.
    """

    name = "tensorlib"

    def __init__(
        self,
        peers: str | Iterable[str] = (),
        *,
        token: str | None = None,
        path: str | os.PathLike[str] | None = None,
        port: int = 8470,
        capacity: int | str | None = None,
    ) -> None:
        self._peers = (peers,) if isinstance(peers, str) else tuple(map(str, peers))
        self._token = token or os.environ.get(_TOKEN)
        self._path = None if path is None else os.path.abspath(path)
        self._port = port
        self._capacity = None if capacity is None else parse_size(capacity)

    def connect(self, host: str) -> Store:
        """Connect to this machine's store, first starting its service if none runs.

        Workers do this by themselves. Call it in a client that puts or reads tensors too.

        Args:
            host: This machine's address, as the other nodes reach it.

        Raises:
            InvalidInput: There are peers but no token, or the service that already runs here
                cannot be reached by other nodes.
            ServiceUnavailable: The service did not start.
        """
        path = resolve_path(self._path)
        check_default_owner(path)
        token = self._token or os.environ.get(_TOKEN)
        options = [] if self._capacity is None else ["--capacity", str(self._capacity)]
        if not self._peers:
            start_service(path, "--no-http", *options)
            return connect(path)
        if not (token or os.environ.get("TENSORLIB_TOKEN") or is_served(path)):
            raise InvalidInput(
                f"the nodes need a secret in common; pass token= to NodeStore, or set {_TOKEN}"
            )
        url = f"http://[{host}]:{self._port}" if ":" in host else f"http://{host}:{self._port}"
        options += ["--host", host, "--port", str(self._port), "--advertise", url]
        options += [f"--peer={peer}" for peer in self._peers]
        # In the environment, as any user can read a command line.
        start_service(path, *options, env=os.environ | ({_TOKEN: token} if token else {}))
        if Directory(path).origin() is None:
            raise InvalidInput(
                f"the service of {quoted(path)} runs without --advertise, so other nodes cannot "
                "fetch from it; end it with `tensorlib stop`, or give NodeStore another path="
            )
        return connect(path)

    async def setup(self, worker: Any) -> None:
        """Connect a worker to its node's store. Dask calls this when the worker starts.

        Args:
            worker: The Dask worker.
        """
        with await asyncio.to_thread(self.connect, worker.ip) as store:
            os.environ["TENSORLIB_STORE"] = store.path


def from_tensor(tensor: Tensor, chunks: Any = "auto") -> Any:
    """Make a Dask array whose chunks are read-only views of a stored tensor.

    Args:
        tensor: A tensor from a store, or a view of one.
        chunks: How to cut it, as for `dask.array.from_array`.

    Returns:
        A `dask.array.Array`. Its graph carries handles and no data, and it holds the tensor as any
            view does.

    Raises:
        UnsupportedType: The value is not a `Tensor`.

    Example:
        >>> from tensorlib.dask import from_tensor
        >>> array = from_tensor(store.share(np.ones((100, 10))), chunks=(25, 10))
        >>> array.numblocks, float(array.sum().compute())
        ((4, 1), 1000.0)
    """
    if not isinstance(tensor, Tensor):
        raise UnsupportedType(
            f"from_tensor takes a Tensor, not {type(tensor).__name__}; "
            "get one from a store, or take one member of a bundle. Pass a table, a column or "
            "slices of their rows to tasks as they are"
        )
    handle, source = tensor.handle, tensor.__tensorlib_part__()[0]
    # Dask takes equal names for equal values, which only a sealed, immutable version promises.
    fixed = handle.version and isinstance(source, Stored) and not source.header.flags & MUTABLE
    return dask.array.from_array(
        tensor,
        chunks,
        name=f"tensorlib-{tokenize(str(handle) if fixed else os.urandom(16), chunks)}",
        asarray=True,
        fancy=False,
        meta=np.empty((0,) * tensor.ndim, tensor.dtype),
        inline_array=True,  # as one shared task, it would draw every chunk to its worker
    )
