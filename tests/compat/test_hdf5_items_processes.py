"""`hdf5_items` across processes: copies, pickles, forks and signals."""

import contextlib
import copy
import os
import pickle
import signal
import sys
import threading

import pytest

import replaydb as rdb
from replaydb._engine.reader import Reader
from replaydb.compat._item_store import ItemStore
from tests.compat.support import in_forked_child
from tests.compat.test_hdf5_items import by_slot, filled, loaded, write_old
from tests.formats.legacy_writers import item
from tests.systems import needs_signals


@pytest.mark.parametrize("twin_of", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_changes_no_dump(twin_of, tmp_path):
    write_old(tmp_path, range(3))
    buffer = loaded(tmp_path)
    buffer.save_data(item(3))
    buffer.save_data(item(4))
    buffer.note = "mine"
    twin = twin_of(buffer)
    twin.save_data(item(5))
    assert (by_slot(twin), twin.note, by_slot(buffer)) == ([4, 5, 2, 3], "mine", [4, 1, 2, 3])
    buffer.update_data("score", [1], [-1.0])
    assert (twin_of(buffer).scalar_data["score"], twin.scalar_data["score"]) == ([4, -1, 2, 3], [4, 5, 2, 3])
    assert by_slot(loaded(tmp_path)) == [0, 1, 2]


def test_a_pickle_outlives_its_buffer_until_later_ones_displace_it(tmp_path):
    buffer, pickles = filled(tmp_path, []), []
    for counter in range(6):
        buffer.save_data(item(counter))
        first, *_ = (pickle.dumps(buffer) for _worker in range(3))
        pickles.append(first)
        if counter == 2:
            assert by_slot(pickle.loads(pickles[0])) == [0]
    del buffer
    assert [by_slot(pickle.loads(data)) for data in pickles[-2:]] == [[4, 1, 2, 3], [4, 5, 2, 3]]
    with pytest.raises(rdb.StoreError, match="no longer in"):
        pickle.loads(pickles[-3])


def test_a_forked_child_reads_but_cannot_write(tmp_path):
    write_old(tmp_path, range(2))
    buffer = loaded(tmp_path)
    buffer.save_data(item(2))

    def child():
        for write in (buffer.dump, lambda: buffer.save_data(item(9))):
            with pytest.raises(rdb.StateError, match="forked child"):
                write()
        return by_slot(buffer)

    assert in_forked_child(child) == [0, 1, 2]
    buffer.save_data(item(3))
    buffer.dump()
    assert by_slot(loaded(tmp_path)) == [0, 1, 2, 3]


@needs_signals
@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize("during", ["save_data", "fetch_data", "dump", "load"])
def test_a_signal_handler_can_dump_in_the_middle_of_any_call(during, exits, tmp_path, monkeypatch):
    filled(tmp_path / "other", [4, 1, 2, 9]).dump()
    buffer = filled(tmp_path / "own", range(5))
    owner, step, arguments, wanted = {
        "save_data": (ItemStore, "_counts", [item(5)], [4, 5, 2, 3]),
        "fetch_data": (Reader, "read", [[0]], [4, 1, 2, 3]),
        "dump": (os, "link", [], [4, 1, 2, 3]),
        "load": (ItemStore, "close", [tmp_path / "other"], [4, 1, 2, 9]),
    }[during]
    real, handling = getattr(owner, step), threading.Event()

    def interrupted(*args):
        monkeypatch.undo()
        while not handling.is_set():  # One that comes just before the caller starts to wait does not wake it.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            handling.wait(0.5)
        return real(*args)

    def handler(*_):
        handling.set()
        buffer.dump()
        if exits:
            sys.exit()

    monkeypatch.setattr(owner, step, interrupted)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit) if exits else contextlib.nullcontext():
            getattr(buffer, during)(*arguments)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert by_slot(loaded(tmp_path / "own")) == by_slot(buffer) == wanted
