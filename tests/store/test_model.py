"""Random sequences of operations, checked against a dict."""

import pickle
import shutil
import tempfile
import warnings
from collections import deque
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import KIB, Service, pattern
from support.inventory import checked, without_holders
from support.kinds import KINDS, array_in, as_kind, draft_for, fill_draft, kind_of

import tensorlib as tl

names = st.sampled_from(["a", "a/b", "c", "d", "e", "f"])
arrays = st.builds(
    pattern, st.sampled_from([0, 100, 120 * KIB, 120 * KIB, 300 * KIB]), st.integers(0, 99)
)
values = st.tuples(arrays, st.sampled_from(KINDS))


def is_same(found, value):
    return kind_of(found) == value[1] and np.array_equal(array_in(found), value[0])


class StoreAgainstDict(RuleBasedStateMachine):
    """The store is small, so that reuse and spilling happen all the time."""

    def __init__(self):
        super().__init__()
        self.disk = tempfile.mkdtemp()
        self.service = Service("--capacity", "2MiB", "--spill-dir", self.disk).start()
        self.store = self.service.connect()
        self.model, self.born = {}, {}
        self.queued = deque()
        self.held = deque(maxlen=2)
        self.copies = deque(maxlen=2)
        self.past = []
        self.newest = 0
        self.restarts = 0
        self.folder, self.saved, self.saved_links = f"{self.disk}/snapshot", {}, set()

    def teardown(self):
        log = self.service.log
        self.service.close()
        shutil.rmtree(self.disk)
        assert "Traceback" not in log

    def note(self, name, handle, value):
        assert handle.version > self.newest
        self.newest = handle.version
        self.model[name], self.born[name] = (handle, value), handle.version
        self.past.append((handle, value))

    @rule(name=names, value=values, replace=st.booleans())
    def put(self, name, value, replace):
        if name in self.model and not replace:
            with pytest.raises(tl.AlreadyExists):
                self.store.put(name, as_kind(*value), replace=False)
        else:
            self.note(name, self.store.put(name, as_kind(*value), replace=replace), value)

    @rule(name=names, value=values, off_by=st.integers(0, 1))
    def put_if(self, name, value, off_by):
        version = self.model[name][0].version if name in self.model else 0
        if off_by:
            with pytest.raises(tl.VersionConflict):
                self.store.put(name, as_kind(*value), if_version=version + 1)
        else:
            self.note(name, self.store.put(name, as_kind(*value), if_version=version), value)

    @rule(name=names, value=arrays, as_dict=st.booleans(), note=st.none() | st.integers(0, 2000))
    def draft(self, name, value, as_dict, note):
        draft = draft_for(self.store, name, value, as_dict)
        assert not fill_draft(draft.tensor, value)
        if note is not None:
            metadata = {"note": "x" * note} if note else {}
            self.note(name, draft.seal(metadata), (value, "table" if as_dict else "tensor"))
            assert draft.tensor.metadata == self.store.info(name).metadata == metadata
        else:
            draft.abort()

    def source(self, data):
        """A name to link to, or None. Bases cannot be spilled, so only so many fit."""
        infos = [self.store.info(name) for name in sorted(self.model)]
        room = 450 * KIB - sum(info.keeps for info in infos)
        fitting = [info.name for info in infos if info.link or info.nbytes < room]
        return data.draw(st.sampled_from(fitting)) if fitting else None

    @rule(name=names, data=st.data(), index=st.slices(100))
    def link(self, name, data, index):
        if (source := self.source(data)) is None:
            return
        value, (array, kind) = self.store.get(source), self.model[source][1]
        if kind == "tensor":
            value, array = value[index], array[index]
        elif kind == "table":
            value = {"row": value["row"], "size": value["size"].numpy()}
        self.note(name, self.store.link(name, value), (array, kind))

    @rule(data=st.data(), label=st.integers(0, 9), off_by=st.integers(0, 1))
    def update(self, data, label, off_by):
        if (name := self.source(data)) is None:
            return
        (handle, value), metadata = self.model[name], {"label": label}
        with pytest.raises(tl.VersionConflict) if off_by else nullcontext():
            made = self.store.update(name, metadata=metadata, if_version=handle.version + off_by)
            self.note(name, made, value)
        assert off_by or self.store.info(name).metadata == metadata

    @rule(to=names, data=st.data(), replace=st.booleans())
    def rename(self, to, data, replace):
        if (name := self.source(data)) is None:
            return
        metadata = self.store.info(name).metadata
        if to in self.model and to != name and not replace:
            with pytest.raises(tl.AlreadyExists):
                self.store.rename(name, to)
        else:
            self.note(to, self.store.rename(name, to, replace=replace), self.model.pop(name)[1])
            assert self.store.info(to).metadata == metadata

    @rule(name=names)
    def delete(self, name):
        if self.model.pop(name, None):
            self.store.delete(name)
        else:
            with pytest.raises(tl.NotFound):
                self.store.delete(name)

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def get(self, data):
        name = data.draw(st.sampled_from(sorted(self.model)))
        self.held.append((self.store.get(name), self.model[name][1]))

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def get_copy(self, data):
        name = data.draw(st.sampled_from(sorted(self.model)))
        copy = self.store.get(name, copy=True)
        assert (copy.name, copy.version) == (name, self.model[name][0].version)
        self.copies.append((copy, self.model[name][1]))

    @rule(value=values)
    def share(self, value):
        value = value[0][: 20 * KIB], value[1]
        self.held.append((self.store.share(as_kind(*value)), value))

    @precondition(lambda self: self.past)
    @rule(data=st.data())
    def attach(self, data):
        handle, value = data.draw(st.sampled_from(self.past))
        try:
            assert is_same(self.store.attach(handle), value)
        except tl.NotFound:
            assert handle not in [current for current, _ in self.model.values()]
            assert handle not in [tensor.handle for tensor, _ in self.held]

    @rule(value=values)
    def enqueue(self, value):
        queue = self.store.queue("q", maxsize=2)
        if len(self.queued) == 2:
            with pytest.raises(tl.QueueFull):
                queue.put(as_kind(*value), timeout=0)
        else:
            queue.put(as_kind(*value))
            self.queued.append(value)

    @rule()
    def dequeue(self):
        if self.queued:
            self.held.append((self.store.queue("q").get(), self.queued.popleft()))
        else:
            with pytest.raises(tl.QueueEmpty):
                self.store.queue("q").get(timeout=0)

    @rule()
    def snapshot(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "a snapshot has only names")
            assert self.store.snapshot(self.folder).names == len(self.model)
        self.saved = {name: (*self.model[name], self.born[name]) for name in self.model}
        self.saved_links = {name for name in self.model if self.store.info(name).link}

    @precondition(lambda self: self.saved)
    @rule(data=st.data())
    def restore(self, data):
        prefix = data.draw(st.sampled_from(sorted(self.saved)))
        chosen = [name for name in self.saved if name.startswith(prefix)]
        if self.saved_links.intersection(chosen):  # make room for the bases, as `source` does
            for name in [name for name in self.model if self.store.info(name).link]:
                self.delete(name)
        assert self.store.restore(self.folder, prefix).names == len(chosen)
        for name in sorted(chosen, key=lambda name: self.saved[name][0].version):
            _, value, born = self.saved[name]
            self.note(name, self.store.info(name).handle, value)
            self.born[name] = born

    @precondition(lambda self: self.restarts < 3)
    @rule(killed=st.booleans())
    def restart(self, killed):
        self.restarts += 1
        self.service.kill() if killed else self.service.stop()
        self.service.start()

    @invariant()
    def agrees(self):
        assert self.store.list() == sorted(self.model)
        for name, (handle, value) in self.model.items():
            info = self.store.info(name)
            assert info.handle == handle
            assert info.spilled or is_same(self.store.get(name), value)
        for tensor, value in (*self.held, *self.copies):
            assert is_same(pickle.loads(pickle.dumps(tensor)), value)
        stats = self.store.stats()
        assert (stats.queue_items, stats.drafts) == (len(self.queued), 0)
        assert stats.used <= stats.capacity
        usage = checked(self.store._link.run(without_holders))
        assert {each.name for each in usage.names.largest} == set(self.model)
        assert sum(each.queue.length for each in usage.queues.largest) == len(self.queued)
        by_age = sorted(self.model, key=self.born.get)
        assert self.store.list(sort="age") == by_age


TestStoreAgainstDict = StoreAgainstDict.TestCase
TestStoreAgainstDict.settings = settings(max_examples=12, stateful_step_count=100)
