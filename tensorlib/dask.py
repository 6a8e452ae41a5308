"""Dask: a store on each node, broadcasts, and tensors as Dask arrays. Needs the ``dask`` extra."""

import asyncio
import os
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from typing import Any

import numpy as np

from ._client import relays
from ._client.attach import as_handle
from ._client.launch import connect, start_service
from ._client.roll import Roll
from ._client.store import Store
from ._core.arguments import deadline_after, time_left
from ._core.control import is_served
from ._core.directory import Directory, check_default_owner, resolve_path
from ._core.errors import InvalidInput, NotFound, ServiceUnavailable, UnsupportedType
from ._core.handle import Handle, Place, narrow, place_of
from ._core.objectfile import MUTABLE
from ._core.text import parse_size, quoted, warn
from ._source import Sourced
from ._stored import Stored
from ._tensor import Tensor
from ._value import Value

try:
    import dask.array
    from dask.base import tokenize
    from distributed import WorkerPlugin, wait
    from distributed.comm import get_address_host
except ImportError as error:
    raise ImportError(
        f"tensorlib.dask needs Dask ({error}); install tensorlib with its 'dask' extra"
    ) from error

__all__ = ["NodeStore", "broadcast", "from_tensor"]

_TOKEN = "TENSORLIB_READ_TOKEN"
_ROLL_CALL = 0.5  # seconds between looks at which workers are left
# The seconds of silence after which a node is set aside, and in a second pass given up on.
_PATIENCE = (5.0, 30.0)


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


def broadcast(
    client: Any,
    tensor: Value | Handle | str,
    *,
    workers: Iterable[str] | None = None,
    timeout: float | None = None,
) -> dict[str, BaseException]:
    """Copy a stored value to every node of a cluster, so that its handle attaches locally there.

    Each node that has the value passes it on, so the copies double in each round, and of `n` nodes
    the origin serves about log2(n). A node gets one copy, however many workers it has. The copies
    are evictable: each stays until its store needs the room and no process holds it.

    Args:
        client: A `distributed.Client` that is not asynchronous.
        tensor: A tensor, a view, a bundle, a column or a pickled object, or the handle of one.
        workers: The addresses of the workers whose nodes get it. The default is all present.
        timeout: How many seconds it may take, or `None` for no limit.

    Returns:
        The error of each worker whose node did not get a copy, by its address. If there are any,
            it also gives a `RuntimeWarning`. A node that fails or falls silent does not fail the
            others.

    Raises:
        InvalidInput: The value is mutable, a draft or in no store, or its service has no
            `--advertise` and other nodes need it.
        NotFound: The version is gone, and no node has a copy.
        UnsupportedType: The value is not of a kind that has a handle.
    """
    if not isinstance(tensor, Sourced | Handle | str):
        raise UnsupportedType(
            f"broadcast takes a stored value or its handle, not {type(tensor).__name__}; put or "
            "share it first, and for a table's rows give the table or a slice of a column"
        )
    if client.asynchronous:
        raise InvalidInput("broadcast blocks, so it needs a Client without asynchronous=True")
    deadline = deadline_after(timeout)
    workers = [workers] if isinstance(workers, str) else workers
    chosen = [*(client.nthreads() if workers is None else workers)]
    failed: dict[str, BaseException] = {}
    for handle in _handles_of(tensor):
        silent: set[str] = set()
        for patience in (min(_PATIENCE[0], time_left(deadline) / 4), _PATIENCE[1]):
            asked = [each for each in chosen if each not in failed or each in silent]
            with closing(Roll(client, patience, deadline)) as roll:
                found = _spread(client, handle, asked, roll, not silent)
            found = {each: found[each] for each in found if not silent or each in silent}
            failed = {each: failed[each] for each in failed if each not in silent} | found
            if not (silent := {each for each in found if isinstance(found[each], relays.Silent)}):
                break
    if failed:
        worker, error = next(iter(failed.items()))
        warn(f"the broadcast did not reach {len(failed)} of the workers, such as {worker}: {error}")
    return failed


def _handles_of(value: Sourced | Handle | str) -> list[Handle]:
    if not isinstance(value, Sourced):
        return [as_handle(value)]
    handle, (source, place) = value.handle, value.__tensorlib_part__()
    # A pickle names a link's strides, which the compact copy of the whole link does not have.
    if isinstance(source, Stored) and place.member is not None and place_of(handle) == Place():
        is_strided = source.manifest.entries[place.member].is_strided
        return [handle, narrow(handle, place)] if is_strided else [handle]
    return [handle]


def _spread(
    client: Any, handle: Handle, workers: list[str], roll: Roll, is_first: bool
) -> dict[str, BaseException]:
    present = client.nthreads()
    failed: dict[str, BaseException] = {each: _left() for each in workers if each not in present}
    if not (workers := [each for each in workers if each in present]):
        return failed
    found = roll.ask_all(workers, relays.survey, str(handle))
    paths = {}
    nodes: dict[relays.Node, list[str]] = {}
    holders = set()
    for worker, reply in sorted(found.items()):
        if isinstance(reply, BaseException):
            failed[worker] = reply
            continue
        url, path, has_it = reply
        paths[worker] = path
        # Pods that share their machine's store each have an address of their own.
        node = relays.Node(url, "" if url else f"{get_address_host(worker)}:{path}")
        nodes.setdefault(node, []).append(worker)
        if has_it:
            holders.add(node)
    rounds = relays.Rounds(handle.origin or "", [*nodes], holders, is_first)
    _run_rounds(client, str(handle), rounds, nodes, paths, roll)
    failed |= {worker: error for node, error in rounds.failed.items() for worker in nodes[node]}
    # If the value reached another node, the fault is not the value's.
    has_spread = any(node.url != handle.origin for node in rounds.holders)
    for error in failed.values():
        if isinstance(error, InvalidInput) and not has_spread:
            raise error
        if isinstance(error, NotFound) and not rounds.holders:
            raise error
    return failed


def _left() -> ServiceUnavailable:
    return ServiceUnavailable("the worker is not in the cluster, or has left it")


def _run_rounds(
    client: Any,
    handle: str,
    rounds: relays.Rounds,
    nodes: dict[relays.Node, list[str]],
    paths: dict[str, str],
    roll: Roll,
) -> None:
    """Each task is submitted when its source is ready.

    As one graph, the tasks would wait for ever behind one that is tied to a dead node.
    """
    tasks: dict[relays.Node, Any] = {}
    try:
        while True:
            for node, source in rounds.start():
                key = f"tensorlib-broadcast-{os.urandom(16).hex()}"
                how = {"key": key, "workers": nodes[node], "priority": 1000, "retries": 0}
                tasks[node] = client.submit(relays.receive, handle, source, **how)
            if not tasks:
                return
            if late := roll.too_late():
                rounds.give_up(late)
                return
            with suppress(TimeoutError, CancelledError, asyncio.CancelledError):
                wait([*tasks.values()], _ROLL_CALL, "FIRST_COMPLETED")
            present = client.nthreads()
            for node, task in [*tasks.items()]:
                if task.status == "finished":
                    rounds.finish(node)
                elif task.status == "error":  # the scheduler keeps errors, so no worker is asked
                    rounds.fail(node, task.exception())
                elif task.status == "cancelled" or not present.keys() & nodes[node]:
                    rounds.fail(node, _left())
                elif error := roll.silence({w: paths[w] for w in nodes[node] if w in present}):
                    rounds.fail(node, error)
                else:
                    continue
                tasks.pop(node).cancel()
    finally:
        client.cancel([*tasks.values()])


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
