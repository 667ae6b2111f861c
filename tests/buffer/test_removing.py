"""`remove` and `clear`: the rows are never read again, no view crosses them, and their room comes back."""

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from tests import every_field
from tests.buffer.support import assert_same, contents, disk_bytes, episode_ids, every_row, refused, steps


def three_episodes(capacity=100, path=None, **options):
    buf = rdb.Buffer(capacity, path, seed=0, **options)
    for start in (0, 10, 20):
        buf.extend(steps(start, start + 10, terminated=True))
    return buf


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized(), rdb.Ranked()])
def test_removed_rows_are_never_read_or_drawn(sampler):
    buf = three_episodes(sampler=sampler)
    assert buf.remove(buf.episodes()[1]) == 10
    assert buf.remove([3, 3, 25]) == 2
    live = [i for i in range(30) if i not in (3, 25, *range(10, 20))]
    assert (len(buf), buf.ids().tolist(), buf.partitions) == (18, live, {0: 18})
    batch = buf.sample(5000)
    assert sorted(set(batch.ids.tolist())) == live and (batch["obs"] == batch.ids).all()
    with pytest.raises(KeyError, match="25"):
        buf.get([24, 25])
    assert buf.remove([3, 10]) == 0


def test_no_view_crosses_a_removed_row():
    buf = three_episodes()
    buf.remove([3])
    returns = every_row(buf, view=rdb.NStep(3, 1.0))
    assert returns["reward"][:4].tolist() == [0 + 1 + 2, 1 + 2, 2, 4 + 5 + 6]
    assert returns["next_obs"][:4].tolist() == [3, 3, 3, 7]
    assert returns["discount"][:3].tolist() == [1, 1, 1]
    windows = buf.sample(2000, view=rdb.Window(3, cross_episodes=True))
    assert set(windows.ids.tolist()) == {0, *range(4, 28)}
    assert buf.steps([2, 4], [-1, 1]).tolist() == [[1, -1], [-1, 5]]
    assert set(buf.sample(100, view=rdb.Episodes()).ids.tolist()) == {10, 20}
    assert [(len(e), e.ended, e.complete) for e in buf.episodes()][:2] == [(9, True, False), (10, True, True)]


def test_a_new_row_does_not_join_the_one_before_a_removed_one():
    buf = rdb.Buffer(100)
    buf.extend(steps(0, 5))
    buf.remove([4])
    buf.extend(steps(5, 8))
    assert buf.steps([3, 5], [-1, 1]).tolist() == [[2, -1], [-1, 6]]
    assert episode_ids(buf) == [[0, 1, 2, 3, 5, 6, 7]]


def test_their_places_in_the_capacity_come_back():
    buf = three_episodes(30)
    buf.remove(range(10, 20))
    buf.extend(steps(30, 42))
    assert buf.ids().tolist() == [*range(2, 10), *range(20, 42)]


def test_a_late_update_skips_a_removed_row_and_finds_a_moved_one():
    buf = rdb.Buffer(None, sampler=rdb.Prioritized(), fields={"score": rdb.Field(mutable=True)})
    buf.extend(score=np.arange(1000.0))
    buf.remove(np.flatnonzero(np.arange(1000) % 10))
    assert buf.update([500, 501], score=[-1.0, -2.0]) == buf.update_priorities([500, 501], [7, 8]) == 1
    assert buf.get([490, 500, 510])["score"].tolist() == [490, -1, 510]
    assert buf.priorities([490, 500, 510]).tolist() == [1, 7, 1]


@pytest.mark.parametrize("share", [0.1, 0.7])
def test_every_kind_of_field_survives_the_removal_of_its_neighbours(tmp_path, share):
    with rdb.Buffer(None, tmp_path, fields=every_field.FIELDS) as buf:
        ids = np.array([buf.add(every_field.row(i), **every_field.placement(i)[0]) for i in range(300)])
        buf.checkpoint()
        goes = np.random.default_rng(0).random(300) < share
        assert buf.remove(ids[goes]) == goes.sum()
        expected = contents(buf)
        for i in np.flatnonzero(~goes):
            found, row = dict(buf.get(ids[i])), every_field.row(int(i))
            for name in ("obs", "next_obs", "cloud", "depth", "score", "note"):
                assert_same(found[name], row[name])
    assert maintenance.verify(tmp_path).ok
    with rdb.open(tmp_path) as buf:
        assert_same(contents(buf), expected)
    with rdb.open(tmp_path, checkpoint=1) as buf:
        assert len(buf) == 300


@pytest.mark.parametrize("width", [16, 4000])
def test_memory_and_disk_come_back(tmp_path, width):
    rows, rng = 4_000_000 // width, np.random.default_rng(0)
    with rdb.Buffer(None, tmp_path, keep=1) as stored, rdb.Buffer(None) as in_memory:
        values, goes = rng.random((rows, width), np.float32), rng.permutation(rows)[rows // 20 :]
        for buf in (stored, in_memory):
            buf.extend(x=values)
        stored.checkpoint()
        for buf in (stored, in_memory):
            buf.remove(goes)
            assert np.array_equal(buf.get(buf.ids())["x"], np.delete(values, goes, axis=0))
        stored.checkpoint()
        assert disk_bytes(tmp_path) < values.nbytes // 10
        assert in_memory.stats()["memory_bytes"] < values.nbytes // 10 + (4 << 20)


def test_a_checkpoint_after_a_few_removals_writes_little(tmp_path):
    with rdb.Buffer(None, tmp_path, keep=None) as buf:
        buf.extend(x=np.zeros((100_000, 16), np.float32))
        buf.remove([5])
        buf.checkpoint()
        before = disk_bytes(tmp_path)
        buf.remove([10, 50_000, 99_000])
        buf.checkpoint()
        assert disk_bytes(tmp_path) - before < 8192


def test_clear_empties_one_partition():
    buf = rdb.Buffer(100)
    ids = {name: buf.extend(steps(0, 5), partition=name) for name in "ab"}
    assert (buf.clear("a"), buf.clear("a"), buf.clear("unknown"), buf.partitions) == (5, 0, 0, {"b": 5})
    new = buf.extend(steps(5, 7), partition="a")
    assert new[0] == ids["a"][-1] + 1 and buf.steps(new[:1], [-1]).tolist() == [[-1]]
    assert (buf.clear(), len(buf)) == (7, 0)


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([1, 30], KeyError, "no row has ever had id 30"),
        ([1, -2], KeyError, "no row has ever had id -2"),
        ([1, 1 << 46], KeyError, "no row has ever had id"),
        ([1.5], ValueError, "must be integers"),
        (np.arange(30) < 2, ValueError, "must be integers"),
        ("1", ValueError, "must be integers"),
    ],
)
def test_bad_ids_remove_nothing(rows, error, message):
    buf = three_episodes()
    with refused(buf, error, message):
        buf.remove(rows)


def test_a_reader_cannot_remove(tmp_path):
    three_episodes(path=tmp_path).close()
    with rdb.open(tmp_path, readonly=True) as buf, refused(buf, rdb.StateError, "read-only"):
        buf.remove([1])
