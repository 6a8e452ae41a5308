"""Starts a Dask scheduler on the first node, and a service and a worker on each.

Its arguments are the nodes' network, and HOST=PID for each node. It forks them all, as starting
each anew would spend most of the tests' time on the same imports.
"""

import ctypes
import os
import sys

from distributed.cli import dask_scheduler, dask_worker

import tensorlib.dask  # noqa: F401
import tensorlib_service.api.app  # noqa: F401
from tensorlib_service.cli import main as command


def start(pid, main, *arguments):
    """It ends with the node."""
    if os.fork():
        return
    folder = os.getcwd()
    spaces = [f"/proc/{pid}/ns/{kind}" for kind in ("net", "pid_for_children", "mnt")]
    for fd in [os.open(space, os.O_RDONLY) for space in spaces]:
        if ctypes.CDLL(None).setns(fd, 0):
            sys.exit("cannot enter a node")
    os.chdir(folder)
    if os.fork():  # only a child is in the node's namespace of processes
        os.wait()
        os._exit(0)
    sys.argv[1:] = arguments
    sys.exit(main())


network, *nodes = sys.argv[1:]
first = nodes[0].partition("=")[0]
for host, pid in (node.split("=") for node in nodes):
    # Given no address, Dask would look for its own by way of an outside one.
    where = ("--host", host, "--dashboard-address", f"{host}:0", "--no-dashboard")
    if host == first:
        start(pid, dask_scheduler.main, *where, "--port=8786")
    small = ("--no-nanny", "--nthreads=1", "--memory-limit=0")
    start(pid, dask_worker.main, f"tcp://{first}:8786", *where, *small)
    peers = ("--host", host, "--advertise", f"http://{host}:8470", "--peer", network)
    start(pid, command, "serve", *peers, "--capacity=256MiB", "--stall-timeout=10")
for _ in range(2 * len(nodes) + 1):
    os.wait()
