"""Jobs checkpoint from a SIGTERM handler, which can run in the middle of any call."""

import subprocess
import sys

import numpy as np
import pytest

import replaydb as rdb
from replaydb._engine import draws
from replaydb._store.format import objects
from tests.systems import needs_signals

WAITING_FOR_THE_LOCK = """
import signal, threading, numpy as np, replaydb as rdb
buf = rdb.Buffer(100)
buf.extend(x=np.zeros((100, 50_000)))
handled = []
def sample():
    while len(handled) < 60:
        buf.sample(64)
def handler(*_):
    handled.append(buf.stats()["rows"])
    if len(handled) < 60:
        signal.setitimer(signal.ITIMER_REAL, 0.013)
thread = threading.Thread(target=sample)
thread.start()
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.013)
while len(handled) < 60:
    buf.ids()
thread.join()
print(set(handled))
"""


@needs_signals
def test_a_handler_can_take_the_lock_that_its_thread_is_waiting_for():
    assert (
        subprocess.check_output([sys.executable, "-c", WAITING_FOR_THE_LOCK], text=True, timeout=60)
        == "{100}\n"
    )


@pytest.fixture
def interrupted_read(tmp_path, monkeypatch):
    """Reads every row, calling `handler(buf)` where a signal could: between two objects' decoding."""
    handlers, decode = [], objects.decode
    monkeypatch.setattr(objects, "decode", lambda data: (handlers and handlers.pop()(buf), decode(data))[1])
    buf = rdb.Buffer(50, tmp_path, fields={"info": rdb.Field(dtype=object), "score": rdb.Field(mutable=True)})
    buf.extend(info=[{"i": i} for i in range(50)], score=np.arange(50))

    def read(handler):
        handlers.append(handler)
        batch = buf.get(np.arange(50))
        return [info["i"] for info in batch["info"]] + batch["score"].tolist()

    yield read
    buf.close()


@pytest.mark.parametrize("handler", [rdb.Buffer.checkpoint, rdb.Buffer.close])
def test_a_handler_can_save_during_a_read(interrupted_read, handler, tmp_path):
    assert interrupted_read(handler) == 2 * list(range(50))
    assert len(rdb.open(tmp_path, readonly=True)) == 50


@pytest.mark.parametrize(
    "handler", [rdb.Buffer.clear, lambda buf: buf.resize(1), lambda buf: buf.add(info=1, score=1)]
)
def test_a_handler_cannot_evict_what_is_being_read(interrupted_read, handler):
    with pytest.raises(rdb.StateError, match="signal handler"):
        interrupted_read(handler)
    assert interrupted_read(len) == 2 * list(range(50))


def test_a_handler_may_resize_the_trees_just_before_a_draw(monkeypatch):
    buf, all_pools = rdb.Buffer(None, sampler=rdb.Prioritized(), seed=0), draws.all_pools
    buf.extend(x=np.arange(300_000))
    buf.sample(1)
    monkeypatch.setattr(draws, "all_pools", lambda *args: (all_pools(*args), buf.resize(10))[0])
    assert set(buf.sample(500)["x"]) == set(range(299_990, 300_000))
