"""The table of an object's states, and the ledger that applies it."""

import ast
from collections import Counter
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from tensorlib_service.store.lifecycle import TRANSITIONS, Event, Ledger, Record, State


def reachable(state):
    found, ahead = set(), [state]
    while ahead:
        if (state := ahead.pop()) not in found:
            found.add(state)
            ahead += TRANSITIONS[state].values()
    return found


def test_every_state_is_reached_from_a_draft_and_ends_in_being_freed():
    assert reachable("writing") == set(TRANSITIONS) == set(get_args(State))
    assert all("freed" in reachable(state) for state in TRANSITIONS)
    assert {event for events in TRANSITIONS.values() for event in events} == set(get_args(Event))


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(get_args(Event))), max_size=60))
def test_the_ledger_counts_the_bytes_of_each_state_and_refuses_other_transitions(steps):
    ledger = Ledger()
    records = [ledger.add(Record(str(i), 10**i, 1)) for i in range(3)]
    for i, event in steps:
        if event in TRANSITIONS[records[i].state]:
            ledger.apply(records[i], event)
        else:
            with pytest.raises(RuntimeError, match=f"cannot {event}"):
                ledger.apply(records[i], event)
        live = [record for record in records if record.state != "freed"]
        assert list(ledger.records.values()) == live
        assert ledger.used == sum(record.size for record in live)
        by_state = sum((Counter({r.state: r.size}) for r in live), Counter())
        assert Counter(ledger.bytes) == by_state
        ranked = [record for each in ledger.rankings().values() for record in each.largest(3)]
        assert Counter(ranked) == Counter(r for r in live if r.state not in ("queued", "channel"))


def test_only_the_ledger_writes_to_records():
    def writers():
        for path in (ROOT / "service").rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if (
                    isinstance(node, ast.Attribute)
                    and isinstance(node.ctx, ast.Store)
                    and node.attr in Record.__struct_fields__
                    and ast.unparse(node.value).split(".")[-1] not in ("self", "header", "target")
                    and (path.name, ast.unparse(node)) != ("drafts.py", "draft.name")  # no record
                ):
                    yield path.name

    assert set(writers()) == {"lifecycle.py"}
