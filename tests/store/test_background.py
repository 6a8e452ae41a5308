"""Work on threads, whose files must stay open until it has ended."""

import asyncio
import threading

import pytest

from tensorlib_service.work import background


@pytest.mark.parametrize("fails", [False, True])
def test_cancelling_stops_the_work_and_waits_for_its_end(fails):
    stopped, may_end, reports = threading.Event(), threading.Event(), []

    def work():
        assert may_end.wait(30)
        if fails:
            raise OSError

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report))
        task = asyncio.create_task(background.in_thread(work, stop=stopped.set))
        for _ in range(3):
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task], timeout=0.01)
        assert stopped.is_set() and not task.done()
        may_end.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert not reports
