"""Nodes on one machine, with a Dask cluster over them. Needs root, iproute2 and util-linux.

Each node has its own network, processes and /dev/shm. A cable joins two of them, and a switch
joins more. None has a route to anywhere else.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

NETWORK = "10.244.0.0/24"
HOSTS = ("10.244.0.1", "10.244.0.2")
SCHEDULER = f"tcp://{HOSTS[0]}:8786"
CABLE = "cable"
PROGRAMS = ("ip", "nsenter", "tc", "unshare")

_FIRST_PROCESS = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo ready && exec cat"


class Node:
    """All its processes and memory end with its first process, which ends with this one."""

    def __init__(self, host: str) -> None:
        self.host = host
        self._started: list[subprocess.Popen[bytes]] = []
        namespaces = ("--net", "--mount", "--pid", "--fork", "--mount-proc")
        self._first = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", _FIRST_PROCESS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._first.pid
        if not self._first.stdout.readline():
            self.close()
            raise OSError("cannot make namespaces here; that takes root")

    def command(self, *command: str) -> list[str]:
        at = f"/proc/{self.pid}/ns"
        inside = (f"--net={at}/net", f"--mount={at}/mnt", f"--pid={at}/pid_for_children")
        return ["nsenter", *inside, f"--wdns={Path(__file__).parent.parent}", *command]

    def run(self, *command: str) -> None:
        subprocess.run(self.command(*command), check=True)

    def start(self, *command: str, **options: object) -> None:
        self._started.append(subprocess.Popen(self.command(*command), **options))

    def sent(self) -> int:
        """The bytes that have left by its cable, packet headers included."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().replace(":", " ").splitlines()
        return next(int(words[9]) for words in map(str.split, lines) if words[0] == CABLE)

    def close(self) -> None:
        if self._first.returncode is None:
            self._first.communicate()
        for process in self._started:
            process.wait()


@contextmanager
def two_nodes() -> Iterator[list[Node]]:
    with ExitStack() as stack:
        nodes = []
        for host in HOSTS:
            nodes.append(Node(host))
            stack.callback(nodes[-1].close)
        near, far = (("name", CABLE, "netns", str(node.pid)) for node in nodes)
        subprocess.run(["ip", "link", "add", *near, "type", "veth", "peer", *far], check=True)
        for node in nodes:
            node.run("ip", "address", "add", f"{node.host}/24", "dev", CABLE)
            node.run("ip", "link", "set", CABLE, "up")
        yield nodes


@contextmanager
def many_nodes(count: int) -> Iterator[list[Node]]:
    """The switch has a namespace of its own, so each node's cable carries only its own traffic."""
    with ExitStack() as stack:
        switch, nodes = stack.enter_context(closing(Node(""))), []
        switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
        for number in range(1, count + 1):
            nodes.append(node := stack.enter_context(closing(Node(f"10.244.0.{number}"))))
            near = ("name", CABLE, "netns", str(node.pid))
            far = ("name", f"port{number}", "netns", str(switch.pid))
            subprocess.run(["ip", "link", "add", *near, "type", "veth", "peer", *far], check=True)
            switch.run("ip", "link", "set", f"port{number}", "master", "switch", "up")
            node.run("ip", "address", "add", f"{node.host}/24", "dev", CABLE)
            node.run("ip", "link", "set", CABLE, "up")
        yield nodes


@contextmanager
def dask_cluster(workers: int) -> Iterator[list[Node]]:
    """A scheduler on the first node, and so many workers on each. They may still be starting."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        settings = {key: os.environ[key] for key in os.environ if not key.startswith("TENSORLIB_")}
        settings["DASK_TEMPORARY_DIRECTORY"] = folder

        def start(node: Node, role: str, *options: str) -> None:
            # Given no address, Dask would look for its own by way of an outside one.
            where = ("--host", node.host, "--dashboard-address", f"{node.host}:0", "--no-dashboard")
            command = (sys.executable, "-m", f"distributed.cli.dask_{role}", *where, *options)
            node.start(*command, env=settings, stdout=log, stderr=log)

        try:
            with two_nodes() as nodes:
                start(nodes[0], "scheduler", "--port", "8786")
                for node in nodes * workers:
                    start(
                        node, "worker", SCHEDULER, "--no-nanny", "--nthreads=1", "--memory-limit=0"
                    )
                yield nodes
        except Exception:
            print(Path(log.name).read_text()[-4000:], file=sys.stderr)
            raise


def bytes_on_cable() -> int:
    """All that has crossed between the nodes, both ways, packet headers included. On a node."""
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counts = line.partition(":")
        if name.strip() == CABLE:
            return int(counts.split()[0]) + int(counts.split()[8])
    raise OSError("this process is not on a node")
