"""A signal handler may save `ReplayMemory` or `MultiEnvReplayBuffer`, whatever call it interrupts."""

import signal

import pytest

from replaydb.compat._row_layout import Layout
from replaydb.compat.multi_env import MultiEnvReplayBuffer
from replaydb.compat.replay_memory import ReplayMemory
from tests.formats.legacy_writers import transition
from tests.systems import needs_signals


class Memory:
    def __init__(self):
        self.buffer = ReplayMemory("agent", 9)
        self.save, self.load = self.buffer.save, self.buffer.restore

    def add(self, counter):
        self.buffer.extend([transition(counter)])

    def counters(self):
        return [int(row[2]) for row in self.buffer.get_buffer()]


class Environments:
    def __init__(self):
        self.buffer = MultiEnvReplayBuffer(9)
        self.save, self.load = self.buffer.write_buffer, self.buffer.read_buffers

    def add(self, counter):
        self.buffer.add(*transition(counter), 0)

    def counters(self):
        return [int(row[2]) for row in self.buffer.buffers[0]]


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda work: signal.signal(signal.SIGUSR1, lambda *_: work())
    signal.signal(signal.SIGUSR1, before)


@needs_signals
@pytest.mark.timeout(30)
@pytest.mark.parametrize("interrupted", ["save", "load"])
@pytest.mark.parametrize("kind", [Memory, Environments])
def test_a_handler_saves_during_a_save_or_a_load(kind, interrupted, on_signal, tmp_path, monkeypatch):
    first = kind()
    first.add(1)
    first.save(tmp_path)
    buffer = first if interrupted == "save" else kind()
    on_signal(lambda: (buffer.add(2), buffer.save(tmp_path)))
    handler, fields = signal.getsignal(signal.SIGUSR1), Layout.fields

    def signal_once(layout):  # Both calls come here with the store open.
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return fields(layout)

    monkeypatch.setattr(Layout, "fields", signal_once)
    getattr(buffer, interrupted)(tmp_path)
    resumed = kind()
    resumed.load(tmp_path)
    assert (resumed.counters(), signal.getsignal(signal.SIGUSR1)) == ([1, 2], handler)


@needs_signals
def test_a_handler_that_saves_during_extend_sees_none_of_its_rows(on_signal, tmp_path):
    memory, resumed = Memory(), Memory()
    memory.add(1)
    on_signal(lambda: memory.save(tmp_path))
    memory.buffer.extend(signal.raise_signal(signal.SIGUSR1) or transition(counter) for counter in (2, 3))
    resumed.load(tmp_path)
    assert (memory.counters(), resumed.counters()) == ([1, 2, 3], [1])
