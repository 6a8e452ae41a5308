"""Services that are forked from a process which has imported their code.

A sweep of crashes starts hundreds, and importing is most of the time that a start takes.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress


def fork_on_request():
    """For the script. It returns in each new process, with its arguments and its output set."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while (request := socket.recv_fds(requests, 1 << 16, 2))[0]:
        log, report = request[1]
        if is_child := not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if pid := os.fork():  # only a parent can learn the exit status
                os.write(report, b"%16d" % pid)
                os.write(report, b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os._exit(0)
            os.dup2(log, 1)
            os.dup2(log, 2)
        os.close(log)
        os.close(report)
        if is_child:
            requests.detach()
            sys.argv[1:] = json.loads(request[0])
            return
    sys.exit()


class Forks:
    """In place of a command. The script starts on first use, and ends with this process."""

    def __init__(self, script):
        self._script, self._requests, self._lock = script, None, threading.Lock()

    def start(self, arguments, log):
        with self._lock:
            if self._requests is None:
                self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    self._process = subprocess.Popen([sys.executable, self._script], stdin=theirs)
        ours, report = os.pipe()
        socket.send_fds(self._requests, [json.dumps(arguments).encode()], [log.fileno(), report])
        os.close(report)
        return Forked(ours)


class Forked:
    """As much of Popen as the tests use."""

    def __init__(self, report):
        self._report, self.pid, self.returncode = report, int(os.read(report, 16)), None

    def poll(self, timeout=0):
        ended = select.poll()
        ended.register(self._report, select.POLLIN)
        if self.returncode is None and ended.poll(1000 * timeout):
            self.returncode = int(os.read(self._report, 16))
            os.close(self._report)
        return self.returncode

    def wait(self, timeout):
        assert self.poll(timeout) is not None, f"still running after {timeout} s"
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
