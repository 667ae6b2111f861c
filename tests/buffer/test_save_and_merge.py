"""Copies, subsets and joins of buffers."""

import shutil

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, column, contents, disk_bytes, files, refused, steps, whole


def varied(path=None, capacity=60):
    fields = {"tag": rdb.Field(dtype=object), "value": rdb.Field(mutable=True)}
    buf = rdb.Buffer(capacity, path, fields=fields, sampler=rdb.Prioritized(), seed=0)
    for episode in range(8):
        rows = steps(100 * episode, 100 * episode + 10, terminated=episode % 3 == 0)
        options = {"stream": episode % 2, "partition": ["a", 1, 1][episode % 3], "priority": episode + 1.0}
        buf.extend(rows, tag=[f"e{episode}"] * 10, value=np.zeros(10), **options)
    return buf


def episode_steps(buf):
    return sorted((str(e.partition), buf.get(e.ids)["obs"].tolist(), e.terminated) for e in buf.episodes())


def unpaired(start, stop):
    """A buffer whose rows do not show where steps are missing."""
    buf = rdb.Buffer(None, seed=0)
    buf.extend(obs=np.arange(start, stop))
    return buf


def assert_windows_are_consecutive(buf):
    for cross_episodes in (False, True):
        batch = buf.sample(
            len(buf), replace=False, view=rdb.Window(2, pad=True, cross_episodes=cross_episodes)
        )
        assert set(np.diff(batch["obs"][batch.mask.all(axis=1)]).ravel()) == {1}


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_copy_is_complete_and_self_contained(on_disk, tmp_path, any_chunks):
    with varied(tmp_path / "source" if on_disk else None) as buf:
        assert buf.save(tmp_path / "copy", meta={"step": 3}).rows == 60
        expected = contents(buf), whole(buf.sample(16))
    shutil.rmtree(tmp_path / "source", ignore_errors=True)
    with rdb.open(tmp_path / "copy") as copy:
        assert_same((contents(copy), whole(copy.sample(16))), expected)
        assert copy.meta == {"step": 3}


def test_saving_elsewhere_does_not_count_as_a_checkpoint(tmp_path, any_chunks):
    with varied(tmp_path / "source") as buf:
        buf.checkpoint()
        buf.update(buf.ids(), value=np.ones(60))
        buf.save(tmp_path / "copy")
        assert len(buf.checkpoints) == 1
    for name in ("source", "copy"):
        with rdb.open(tmp_path / name) as buf:
            assert column(buf, "value") == [1] * 60


def test_a_reader_can_save(tmp_path):
    varied(tmp_path / "source").close()
    with rdb.open(tmp_path / "source", readonly=True) as reader:
        reader.save(tmp_path / "copy")
    with rdb.open(tmp_path / "copy") as copy:
        assert_same(contents(copy), contents(varied()))


@pytest.mark.parametrize("on_disk", [False, True])
def test_saving_again_writes_only_what_is_new(on_disk, tmp_path):
    rows = np.random.default_rng(0).integers(256, size=(3000, 1000), dtype=np.uint8)
    with rdb.Buffer(None, tmp_path / "source" if on_disk else None) as buf:
        buf.extend(x=rows)
        buf.save(tmp_path / "copy")
        before = files(tmp_path / "copy")
        buf.extend(x=rows[:10])
        assert buf.save(tmp_path / "copy").number == 2
    assert sum(len(data) for name, data in files(tmp_path / "copy").items() if name not in before) < 300_000
    with rdb.open(tmp_path / "copy") as copy:
        assert_same(copy.get(copy.ids())["x"], np.concatenate([rows, rows[:10]]))


def test_saving_again_after_the_copy_was_deleted_starts_afresh(tmp_path):
    buf = varied()
    buf.save(tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy")
    buf.save(tmp_path / "copy")
    with rdb.open(tmp_path / "copy") as copy:
        assert_same(contents(copy), contents(buf))


def test_saving_after_a_rollback_does_not_keep_the_abandoned_rows(tmp_path, any_chunks):
    with rdb.Buffer(None, tmp_path / "source") as buf:
        buf.extend(x=np.zeros(50))
        buf.checkpoint()
        buf.extend(x=np.ones(50))
        buf.save(tmp_path / "copy")
    with rdb.open(tmp_path / "source", checkpoint=1) as buf:
        buf.extend(x=np.full(60, 2.0))
        buf.save(tmp_path / "copy")
    with rdb.open(tmp_path / "copy") as copy:
        assert column(copy, "x") == [0] * 50 + [2] * 60


def test_another_buffers_store_is_replaced_only_when_asked(tmp_path):
    unpaired(0, 5).save(tmp_path)
    before, other = files(tmp_path), varied()
    with pytest.raises(rdb.StoreError, match="overwrite=True"):
        other.save(tmp_path)
    assert files(tmp_path) == before
    other.save(tmp_path, overwrite=True)
    with rdb.open(tmp_path) as copy:
        assert_same(contents(copy), contents(other))


def test_save_respects_foreign_folders_and_live_writers(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(rdb.StoreError, match=tmp_path.name):
        varied().save(tmp_path, overwrite=True)
    assert files(tmp_path) == {"thesis.tex": b"mine"}
    with rdb.Buffer(5, tmp_path / "busy"), pytest.raises(rdb.LockedError):
        varied().save(tmp_path / "busy", overwrite=True)


def test_a_subset_holds_distinct_rows_with_their_partitions_and_priorities(tmp_path):
    def described(buf):
        batch = buf.get(buf.ids())
        return set(zip(batch["obs"], batch["tag"], batch.partitions, buf.priorities(batch.ids), strict=True))

    buf = varied()
    buf.save(tmp_path, rows=25)
    with rdb.open(tmp_path) as subset:
        assert len(subset) == len(described(subset)) == 25
        assert described(subset) < described(buf)


def test_a_subset_is_spread_out_and_joins_no_steps_across_a_hole(tmp_path):
    unpaired(0, 10_000).save(tmp_path / "subset", rows=1000)
    unpaired(0, 10_000).save(tmp_path / "whole")
    assert disk_bytes(tmp_path / "subset") < disk_bytes(tmp_path / "whole") / 3
    with rdb.open(tmp_path / "subset") as subset:
        assert np.histogram(column(subset, "obs"), bins=5, range=(0, 10_000))[0].min() > 140
        assert_windows_are_consecutive(subset)


@pytest.mark.parametrize("rows", [-1, 2.5])
def test_a_bad_subset_size_leaves_no_store(rows, tmp_path):
    with pytest.raises((ValueError, TypeError), match="rows"):
        varied().save(tmp_path / "copy", rows=rows)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("source", ["buffer", "path", "str"])
def test_merge_keeps_partitions_episodes_and_priorities(source, tmp_path, any_chunks):
    other, buf = varied(), varied(capacity=None)
    other.save(tmp_path)
    expected = sorted(episode_steps(buf) + episode_steps(other))
    buf.merge({"buffer": other, "path": tmp_path, "str": str(tmp_path)}[source])
    assert episode_steps(buf) == expected
    assert_same(buf.priorities(buf.ids()), np.array(column(buf, "obs")) // 100 + 1.0)
    assert_same(contents(other), contents(varied()))


def test_an_empty_buffer_takes_the_declarations_of_what_it_merges():
    buf = rdb.Buffer(None)
    buf.merge(varied())
    assert buf.fields == varied().fields
    assert buf.get(buf.ids())["tag"] == varied().get(varied().ids())["tag"]


def test_merged_rows_join_neither_earlier_nor_later_ones():
    buf = unpaired(0, 5)
    buf.merge(unpaired(100, 105))
    buf.merge(unpaired(200, 205))
    buf.extend(obs=[5, 6])
    assert len(buf) == 17
    assert_windows_are_consecutive(buf)


def test_merge_carries_gaps_over():
    other, buf = unpaired(0, 5), rdb.Buffer(None)
    other.end_episode(gap=True)
    other.extend(obs=[50, 51])
    buf.merge(other)
    assert_windows_are_consecutive(buf)


def test_merge_evicts_like_any_other_write():
    buf = rdb.Buffer(4)
    buf.merge(unpaired(0, 10))
    buf.merge(rdb.Buffer(3))
    assert column(buf, "obs") == [6, 7, 8, 9]


def test_a_merge_that_cannot_finish_adds_nothing():
    buf, other = rdb.Buffer(3, partition_capacity={"demo": 3}), rdb.Buffer(None)
    buf.add(obs=np.int8(0), partition="demo")
    with refused(buf, rdb.SchemaError, "reward|tag"):
        buf.merge(varied())
    other.extend(obs=[1, 2, 300], partition=["demo", "demo", "online"])
    with refused(buf, (rdb.SchemaError, rdb.CapacityError), "obs|online"):
        buf.merge(other)
    other = rdb.Buffer(None)
    other.extend(obs=np.int8([1, 2, 3]), partition=["demo", "demo", "online"])
    with refused(buf, rdb.CapacityError, "online"):
        buf.merge(other)


def test_a_first_merge_obeys_the_declarations_or_adds_nothing():
    other = rdb.Buffer(None, fields={"points": rdb.Field(shape=(None,))})
    other.extend(label=[1, 300], points=[[0.5], [1.5, 2.5]], partition=["a", "b"])
    narrow = rdb.Buffer(9, fields={"label": rdb.Field(dtype=np.int8)})
    with refused(narrow, rdb.SchemaError, "label"):
        narrow.merge(other)
    buf = rdb.Buffer(9, fields={"points": rdb.Field(mutable=True)})
    buf.merge(other)
    assert buf.fields["points"] == rdb.Field(shape=(None,), dtype=np.float64, mutable=True)
    assert_same(contents(buf)["rows"], contents(other)["rows"])


def test_saving_over_a_copy_that_went_its_own_way_mixes_nothing(tmp_path, any_chunks):
    buf = rdb.Buffer(None, sampler=rdb.Prioritized())
    buf.extend(x=np.zeros(500))
    buf.save(tmp_path)
    with rdb.open(tmp_path) as copy:
        copy.extend(x=np.ones(500))
        copy.update_priorities([0], [5])
    for step in (2.0, 3.0):
        buf.extend(x=np.full(700, step), priority=step)
        buf.save(tmp_path)
        with rdb.open(tmp_path) as copy:
            assert_same(contents(copy), contents(buf))
        buf.save(tmp_path, rows=100)


def test_merge_checks_an_unverified_source_and_its_priorities_before_it_starts(tmp_path):
    with rdb.Buffer(None, tmp_path, sampler=rdb.Prioritized(alpha=1)) as source:
        source.extend(x=np.arange(70_000), priority=np.r_[np.ones(69_999), 1e200])
    target = rdb.Buffer(10, sampler=rdb.Prioritized(alpha=2))
    with pytest.raises(ValueError, match="too large"):
        target.merge(tmp_path)
    (path,) = tmp_path.glob("segments/*")
    path.write_bytes(path.read_bytes().replace(np.int64([69_990, 69_991]).tobytes(), bytes(16)))
    plain = rdb.Buffer(10)
    with pytest.raises(rdb.CorruptionError):
        plain.merge(rdb.open(tmp_path, readonly=True, verify=False))
    assert len(target) == len(plain) == 0


@pytest.mark.parametrize("capacity", [None, 24, 9])
def test_a_copied_episode_that_lost_its_first_rows_keeps_its_step_numbers(tmp_path, capacity):
    source, step = rdb.Buffer(30), np.arange(40) // 2 % 10
    source.extend(step=step, terminated=step == 9, stream=np.arange(40) % 2)
    merged, again = rdb.Buffer(capacity), rdb.Buffer(None)
    merged.merge(source)
    again.merge(merged)
    source.save(tmp_path, rows=30)
    with rdb.open(tmp_path) as subset:
        for copy in (merged, again, subset):
            steps = copy.get(copy.ids())["step"]
            assert copy.step_numbers(copy.ids()).tolist() == steps.tolist()
            assert copy.count(rdb.Episodes()) == np.count_nonzero(steps == 0)
