"""Bookkeeping follows the files, and not kept checkpoints times files or partitions."""

import gc
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.format import manifest
from replaydb._store.local.directory import Directory
from replaydb._store.local.needed import NeededFiles
from replaydb._store.remote.remote_store import RemoteStore
from tests.store.support import grow

NAMES = st.sampled_from([f"{token}-{n}" for token in "ab" for n in range(1, 6)])


@given(st.lists(st.tuples(st.integers(1, 6), st.none() | st.sets(NAMES), st.none() | NAMES)), st.sets(NAMES))
def test_needed_files_agree_with_plain_sets(changes, asked):
    needed, model = NeededFiles(), {}
    for number, names, meta in changes:
        if names is None:
            needed.remove(number)
            model.pop(number, None)
        else:
            needed.add(SimpleNamespace(number=number, segments=manifest.listed(names), meta=meta))
            model[number] = (names | {meta}) - {None}
        assert needed.names == set().union(*model.values())
        assert needed.files_of({2, 5}) == model.get(2, set()) | model.get(5, set())
        needing = needed.needing(asked)
        assert needing.keys() == {number for number, own in model.items() if own & asked}
        assert all(name in model[number] & asked for number, name in needing.items())


@pytest.fixture
def root(ram):
    yield ram / "test"
    shutil.rmtree(ram / "test")


def test_one_more_checkpoint_looks_into_as_few_manifests_however_many_are_kept(root, monkeypatch):
    def counted(function):
        return lambda *arguments: looks.append(function) or function(*arguments)

    looks, counts = [], []
    monkeypatch.setattr(manifest, "decode", counted(manifest.decode))
    monkeypatch.setattr(manifest.Manifest, "segment_names", counted(manifest.Manifest.segment_names))
    with rdb.Buffer(None, root / "a", keep=None, mirror=root / "m") as buf:
        for _ in range(20):
            looks.clear()
            buf.add(x=1)
            buf.checkpoint({"step": len(counts)})
            buf.wait_for_mirror()
            assert buf.stats()["checkpoints"] == len(counts) + 1
            counts.append(len(looks))
    assert counts[-1] == counts[9]
    assert maintenance.verify(root / "m").checkpoints == dict.fromkeys(range(1, 21))


def test_catching_up_with_many_checkpoints_takes_a_few_listings(root, flaky):
    with rdb.Buffer(None, root, keep=None) as buf:
        for _ in range(12):
            grow(buf, 1)
    listed = []
    flaky.hook(lambda operation, path: operation == "ls" and listed.append(path))
    rdb.open(root, mirror=flaky.url).close()
    assert listed.count(str(flaky.folder / "segments")) <= 3
    assert maintenance.verify(flaky.folder).checkpoints == dict.fromkeys(range(1, 13))


def memory_held_by(make):
    tracemalloc.start()
    try:
        made = make()
        gc.collect()
        return made and tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_kept_checkpoint_takes_no_memory_for_its_partitions(root):
    def listed():
        return (store := RemoteStore(root)), store.listing(every_text=False)

    held = []
    with rdb.Buffer(None, root, keep=None) as buf:
        buf.extend(x=np.arange(200), partition=np.arange(200))
        for _ in range(2):
            for _ in range(10):
                buf.checkpoint()
            held.append([memory_held_by(lambda: Directory(root, writable=False)), memory_held_by(listed)])
    assert (np.diff(held, axis=0) / 10 < 2000).all()
    with rdb.open(root, checkpoint=2) as buf:
        assert [found.rows for found in buf.checkpoints] == [200] * 20
