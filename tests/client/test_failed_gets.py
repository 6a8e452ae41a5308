"""A queue's item is not lost when its consumer fails to receive it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

import tensorlib as tl
from tensorlib._client import queue as queues
from tensorlib._core import protocol
from tensorlib._core.control import Connection, Lost


@pytest.fixture
def filled(serve):
    service = serve()
    queue = service.connect(timeout=120).queue("q")
    queue.put(1)
    queue.put(2)
    return service, queue


def drain(queue):
    return [queue.get(timeout=0).item() for _ in range(queue.qsize())]


def test_the_item_goes_back_with_no_descriptor_for_another_connection(filled):
    service, queue = filled
    consumer = """
        import resource
        from tensorlib._client import queue as queues
        queue = tl.connect(sys.argv[1]).queue("q")
        queue.qsize()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 1024))
        queues.from_reply = lambda *_: 1 / 0
        try:
            queue.get()
        except ZeroDivisionError:
            print("failed")
    """
    assert run_python(consumer, service.path) == "failed"
    assert drain(queue) == [1, 2]


def test_the_item_goes_back_after_a_restart_at_that_moment(filled, monkeypatch):
    service, queue = filled

    def fail(*_):
        service.kill()
        threads.submit(service.start)
        raise ZeroDivisionError

    with ThreadPoolExecutor() as threads, monkeypatch.context() as patch:
        patch.setattr(queues, "from_reply", fail)
        with pytest.raises(ZeroDivisionError):
            queue.get(timeout=0)
    other = "queue = tl.connect(sys.argv[1]).queue('q'); print(queue.get().item(), queue.qsize())"
    assert run_python(other, service.path) == "1 1"


def test_the_next_get_has_the_item_whose_reply_was_lost_with_the_service(filled, monkeypatch):
    service, queue = filled
    call = Connection.call

    def lose_reply(connection, request, **options):
        assert isinstance(request, protocol.Take)
        call(connection, request, **options)
        service.kill()
        raise Lost

    with monkeypatch.context() as patch, pytest.raises(tl.ServiceUnavailable):
        patch.setattr(Connection, "call", lose_reply)
        queue.get(timeout=0)
    service.start()
    assert [queue.get(timeout=0).item() for _ in range(2)] == [1, 2]
    assert queue.qsize() == 0
