"""The service's helper processes."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from support import eventually, python

import tensorlib as tl
from tensorlib._core.text import parse_size
from tensorlib_service.store.linux.files import lease
from tensorlib_service.work import workers


@pytest.fixture
def run():
    workers._worker.cache_clear()  # their locks belong to one event loop
    yield asyncio.run
    for brief in (False, True):
        workers._worker(brief).stop()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_held(path):
    with open(path, "rb") as file:
        return not lease(file.fileno())


def test_a_job_gives_its_result_or_its_error_and_lets_go_of_its_files(run, shm_path):
    (path := shm_path / "file").write_bytes(b"abc")

    async def main():
        with open(path, "rb") as file:
            os.set_inheritable(file.fileno(), True)
            assert await workers.run(os.pread, 2, 1, fds=[file.fileno()]) == b"bc"
            with pytest.raises(OSError, match="Bad file"):
                await workers.run(os.write, b"x", fds=[file.fileno()])
        assert not is_held(path)
        with pytest.raises(tl.InvalidInput, match="not a size"):
            await workers.run(parse_size, "much")
        with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
            await workers.run(int, "much")
        assert await workers.run(os.nice, 0) == min(19, os.nice(0) + 5)

    run(main())


def test_a_crash_fails_one_job_and_idle_helpers_go(run, monkeypatch):
    async def main():
        crashed, first, second = await asyncio.gather(
            workers.run(signal.raise_signal, signal.SIGKILL),
            workers.run(os.getpid),
            workers.run(os.getpid),
            return_exceptions=True,
        )
        assert isinstance(crashed, tl.ServiceUnavailable) and "signal 9" in str(crashed)
        assert first == second != os.getpid()
        monkeypatch.setattr(workers, "IDLE_SECONDS", 0)
        await workers.run(int)
        await asyncio.to_thread(eventually, lambda: not os.path.exists(f"/proc/{first}"))
        assert await workers.run(os.getpid) != first

    run(main())


def test_cancelling_stops_a_job_and_brief_ones_pass_it(run):
    async def main():
        pid = await workers.run(os.getpid)
        reader, writer = os.pipe()
        endless = asyncio.create_task(workers.run(os.read, 1, fds=[reader]))
        queued = asyncio.create_task(workers.run(int, "2"))
        await workers.wanted(False)
        assert await workers.run(int, "1", brief=True) == 1
        for _ in range(2):
            endless.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([endless])
        assert not is_alive(pid)
        assert await queued == 2  # first, as a helper that is starting has every descriptor
        os.close(reader)
        with pytest.raises(BrokenPipeError):
            os.write(writer, b"x")
        os.close(writer)

    run(main())


def test_a_helper_dies_with_the_service_in_the_middle_of_a_job():
    code = """
        import asyncio
        from tensorlib_service.work import workers

        async def main():
            busy = "import os, time; os.write(2, b'%d\\\\n' % os.getpid()); time.sleep(100)"
            await workers.run(exec, busy)

        os.dup2(1, 2)
        asyncio.run(main())
    """
    with python(code) as parent:
        helper = int(parent.stdout.readline())
        assert is_alive(helper)
        parent.kill()
    eventually(lambda: not is_alive(helper))
