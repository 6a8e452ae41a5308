"""Polling in place of sleeping, which must stop where the cores are busy. The clocks are faked."""

import itertools
import os
from types import SimpleNamespace

from tensorlib._core import control
from tensorlib_service.control import linger


def test_the_service_sleeps_for_a_while_after_others_have_kept_its_core(monkeypatch):
    clock, pending = SimpleNamespace(now=1.0, turn=0.00001), []
    monkeypatch.setattr(linger, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(os, "sched_yield", lambda: setattr(clock, "now", clock.now + clock.turn))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    service = linger.Linger(SimpleNamespace(call_soon=pending.append))

    def stays_awake():
        began = clock.now
        service.served(began, began, 1 << 20)
        while pending:
            pending.pop()()
        return clock.now > began

    assert stays_awake() and stays_awake()
    clock.turn = 0.003
    assert stays_awake() and not stays_awake()
    clock.now += 1
    assert stays_awake()


def test_a_client_polls_ever_less_if_only_losing_its_core_brings_a_reply(serve, monkeypatch):
    connection = control.Connection(serve().path)
    ticks = itertools.count(step=0.0001)
    monkeypatch.setattr(control, "time", SimpleNamespace(perf_counter=ticks.__next__))

    def polls_in_1000(*cycle):
        """Each try gets its reply after the next of these numbers of polls."""
        waits, tries = itertools.cycle(cycle), 0
        for _ in range(1000):
            if not connection._spins_to_skip:
                answers, tries = iter([False] * next(waits) + [True]), tries + 1
                connection._poller = SimpleNamespace(poll=lambda _, left=answers: next(left))
            connection._spin()
        return tries

    assert polls_in_1000(2) == 1000
    assert polls_in_1000(0, 100) < 50
    assert polls_in_1000(2) > 900
    connection.close()
