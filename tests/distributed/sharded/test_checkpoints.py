"""One commit over all shards, resuming from it, and rolling back to it."""

import shutil
from contextlib import suppress

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed._ray import actors, commits
from replaydb.distributed._ray import sharded as _sharded
from tests.distributed.sharded.support import copy_of, held, inside, kill, steps


def train(buf, start, stop):
    seen = []
    for step in range(start, stop):
        obs = step + 100.0 * np.arange(3)
        ids = buf.extend(obs=obs, next_obs=obs + 1, reward=obs, stream=np.arange(3), partition=[0, 0, "b"])
        batch = buf.sample(8, view=rdb.NStep(3, 0.9), replace=step % 2 or step < 4)
        buf.update_priorities(batch.ids, batch["obs"] % 7)
        seen.append((ids, batch.ids, dict(batch), batch.weights))
    return seen


def test_a_resumed_run_equals_the_uninterrupted_one(sharded, tmp_path):
    with sharded(40, tmp_path, shards=2, sampler=rdb.Prioritized(), seed=3) as buf:
        train(buf, 0, 20)
        written = buf.checkpoint({"step": 20, "weights": np.arange(3)})
        assert (written.number, written.rows, written.meta["step"]) == (1, 40, 20)
        expected = train(buf, 20, 30)
    buf = sharded(40, tmp_path, shards=2, seed=4)
    np.testing.assert_equal(buf.meta, {"step": 20, "weights": np.arange(3)})
    np.testing.assert_equal(train(buf, 20, 30), expected)


def test_closing_saves_unless_the_checkpoint_has_meta(sharded, tmp_path, caplog):
    with sharded(100, tmp_path, shards=2) as buf:
        buf.extend(steps(0, 4))
    with sharded(100, tmp_path, shards=2) as buf:
        assert (held(buf), buf.meta, len(buf.checkpoints)) == ([0, 1, 2, 3], {}, 1)
        buf.checkpoint({"step": 4})
        buf.extend(steps(4, 7), stream=1)
    assert "without the 3 rows" in caplog.text
    with sharded(100, tmp_path, shards=2, save_on_close=True) as buf:
        buf.extend(steps(8, 9), stream=1)
    buf = sharded(100, tmp_path, shards=2)
    assert (held(buf), buf.meta) == ([0, 1, 2, 3, 8], {"step": 4})


def test_a_run_that_only_samples_can_save_its_random_state(sharded, tmp_path):
    with sharded(100, tmp_path, shards=2, seed=0) as buf:
        buf.extend(steps(0, 50), stream=np.arange(50) % 2)
    drawn = []
    for save in (None, True, None):
        buf = sharded(100, tmp_path, shards=2)
        drawn.append(buf.sample(20).ids.tolist())
        buf.close(save=save)
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(("then", "kept"), [("samples", 0), ("is stopped", 0), ("ends", 3)])
def test_a_run_that_resumes_from_meta_leaves_no_rows_without_it(sharded, tmp_path, caplog, then, kept):
    with suppress(KeyboardInterrupt), sharded(100, tmp_path, shards=2) as buf:
        buf.extend(steps(buf.meta.get("step", 0), 3))
        if then == "samples":
            buf.sample(1)
        if then == "is stopped":
            raise KeyboardInterrupt
    assert len(sharded(100, tmp_path, shards=2)) == kept
    assert ("without the 3 rows" in caplog.text) == (not kept)
    assert ("was saved without meta" in caplog.text) == bool(kept)


def test_a_buffer_that_is_never_closed_is_saved_at_exit_or_reported(sharded, tmp_path, caplog):
    saved, unreachable = (sharded(100, tmp_path / name, shards=1) for name in ("saved", "unreachable"))
    for buf in (saved, unreachable):
        buf.extend(steps(0, 3))
    actors.stop([unreachable._link.address.coordinator])
    _sharded._save_unclosed()
    assert [found.rows for found in saved.checkpoints] == [3]
    assert caplog.text.count("was never closed") == caplog.text.count("unreachable was never closed") == 1


def test_keep_and_pins_apply_to_whole_checkpoints(sharded, tmp_path):
    with sharded(100, tmp_path, shards=2, keep=2) as buf:
        for step in range(1, 9):
            buf.extend(steps(2 * step, 2 * step + 2), stream=[0, 1])
            copy_of(buf).checkpoint({"step": step}, pin=step == 2)
        listed = [(found.number, found.rows, found.pinned, found.meta["step"]) for found in buf.checkpoints]
        assert listed == [(2, 4, True, 2), (7, 14, False, 7), (8, 16, False, 8)]
    with rdb.open(tmp_path / "shard-001", readonly=True) as part:
        assert [found.rows for found in part.checkpoints if found.pinned] == [2, 7, 8]
        assert len(part.checkpoints) == 4
    with pytest.raises(FileNotFoundError, match=r"keeps \[2, 7, 8\]"):
        sharded(100, tmp_path, shards=2, checkpoint=3)
    buf = sharded(100, tmp_path, shards=2, checkpoint=2)
    assert (held(buf), buf.meta) == ([2, 3, 4, 5], {"step": 2})
    kill(buf._link.address.coordinator)
    assert buf.meta == {"step": 2}
    buf.unpin(2)
    assert buf.checkpoint().number == 9
    assert [found.number for found in buf.checkpoints] == [8, 9]


def test_a_store_that_does_not_fit_is_refused_and_left_as_it_is(sharded, tmp_path):
    path = tmp_path / "store"
    sharded(100, path, shards=2).close()
    with pytest.raises(rdb.StoreError, match="made with shards=2"):
        sharded(100, path, shards=1)
    with sharded(100, path, shards=2) as buf:
        buf.extend(steps(0, 10))
        with pytest.raises(rdb.LockedError):
            sharded(100, path, shards=2)
    with pytest.raises(rdb.CapacityError, match="resize"):
        sharded(9, path, shards=2)
    with pytest.raises(rdb.SchemaError, match="declared"):
        sharded(100, path, shards=2, fields={"obs": rdb.Field(dtype=np.int8)})
    with sharded(10, path, shards=2) as buf:
        assert held(buf) == list(range(10))
    with pytest.raises(rdb.StoreError, match="not empty"):
        sharded(100, tmp_path, shards=1)
    with pytest.raises(rdb.StoreError, match="plain Buffer"):
        sharded(100, path / "shard-000", shards=1)
    shutil.rmtree(path / "commits")
    with pytest.raises(rdb.CorruptionError, match="commits"):
        sharded(100, path, shards=2)


def test_damage_in_one_shard_takes_all_back_to_an_older_checkpoint(sharded, tmp_path):
    segments = tmp_path / "shard-001" / "segments"
    with sharded(100, tmp_path, shards=2) as buf:
        buf.extend(steps(0, 2), stream=[0, 1])
        buf.checkpoint({"step": 1})
        older = set(segments.iterdir())
        buf.extend(steps(2, 4), stream=[0, 1])
        buf.checkpoint({"step": 2})
    for path in set(segments.iterdir()) - older:
        path.unlink()
    with pytest.warns(RuntimeWarning, match="older checkpoint 1"):
        buf = sharded(100, tmp_path, shards=2)
    assert (held(buf), buf.meta) == ([0, 1], {"step": 1})
    buf.close()
    shutil.rmtree(segments.parent)
    with pytest.raises(rdb.CorruptionError, match="no other is intact"):
        sharded(100, tmp_path, shards=2)


def test_shard_checkpoints_without_their_commit_do_not_count(sharded, tmp_path):
    def fill_disk(coordinator):
        def fail(*_):
            del coordinator._commits._checkpoints.write
            raise OSError("no space left")

        coordinator._commits._checkpoints.write = fail

    for expected in ([], [5, 6]):
        buf = sharded(100, tmp_path, shards=2)
        buf.extend(steps(0, 2), stream=[0, 1])
        inside(buf._link.address.coordinator, fill_disk)
        with pytest.raises(OSError, match="no space"):
            buf.checkpoint()
        buf.close(save=False)
        with sharded(100, tmp_path, shards=2) as buf:
            assert held(buf) == expected
            buf.extend(steps(5, 7), stream=[0, 1])


def test_updates_for_rows_sampled_before_a_rollback_are_dropped(sharded, tmp_path):
    buf = sharded(100, tmp_path, shards=2, sampler=rdb.Prioritized(), fields={"x": rdb.Field(mutable=True)})
    buf.extend(x=[0, 1], stream=[0, 1])
    buf.checkpoint()
    buf.extend(x=[2, 3], stream=[0, 1])
    before = buf.sample(4, replace=False)
    kill(buf._link.address.shards[1])
    new = buf.add(x=4, stream=1, priority=1)
    assert buf.update_priorities(before.ids, 50) == 2
    assert buf.update(before.ids, x=before["x"] + 10) == 2
    ids = buf.ids()
    assert (buf.get(ids)["x"].tolist(), buf.priorities(ids).tolist()) == ([10, 1, 12, 4], [50, 1, 50, 1])

    # Reading again, or passing the ids on, does not make a lost row's id name its successor.
    for handle in (buf, copy_of(buf)):
        assert handle.update_priorities(before.ids[before["x"] == 3], 50) == 0
    assert buf.update_priorities([new], 7) == 1
    buf.close()
    assert sharded(100, tmp_path, shards=2).ids().tolist() == ids.tolist()


def test_no_update_is_skipped_where_nothing_was_lost(sharded, tmp_path):
    with sharded(100, tmp_path, shards=2, sampler=rdb.Prioritized()) as buf:
        buf.extend(steps(0, 4), stream=[0, 0, 1, 1])
        ids = buf.sample(4, replace=False).ids
        buf.checkpoint()
        kill(buf._link.address.shards[1])
        assert buf.update_priorities(ids, 5) == 4
    assert sharded(100, tmp_path, shards=2).update_priorities(ids, 6) == 4


def test_no_window_spans_the_rows_lost_in_a_rollback(sharded, tmp_path):
    buf = sharded(100, tmp_path, shards=1, seed=0)
    buf.extend(steps(0, 3))
    buf.checkpoint()
    buf.extend(steps(3, 6))
    kill(buf._link.address.shards[0])
    buf.extend(steps(6, 9))
    assert set(buf.sample(100, view=rdb.Window(2, cross_episodes=True))["obs"][:, 0]) == {0, 1, 6, 7}


def test_without_a_path_a_dead_shard_comes_back_empty(sharded):
    buf = sharded(100, shards=2)
    buf.extend(steps(0, 4), stream=[0, 0, 1, 1])
    kill(buf._link.address.shards[0])
    assert set(buf.sample(50)["obs"]) == {2, 3}
    buf.add(obs=9, reward=1, next_obs=10, terminated=False)
    assert (held(buf), buf.stats()["restarts"]) == ([2, 3, 9], 1)


def test_lost_ids_are_not_given_again_when_the_coordinator_dies_with_the_shard(sharded):
    buf = sharded(100, shards=2, sampler=rdb.Prioritized())
    address = buf._link.address
    kill(address.shards[0])
    lost = buf.extend(steps(0, 2))
    kill(address.shards[0])
    kill(address.coordinator)
    new = buf.extend(steps(2, 4))
    assert buf.update_priorities(lost, 9) == 0
    assert (buf.priorities(new).tolist(), buf.stats()["restarts"]) == ([1, 1], 2)


def test_the_fields_outlast_the_death_of_every_actor(sharded):
    buf = sharded(100, shards=1)
    buf.extend(steps(0, 2))
    fields = buf.fields
    kill(buf._link.address.shards[0])
    kill(buf._link.address.coordinator)
    buf.extend(steps(2, 4))
    assert (buf.fields, set(buf.sample(50)["obs"])) == (fields, {2, 3})


def test_a_shard_that_cannot_see_the_store_says_so(sharded, tmp_path):
    buf = sharded(100, tmp_path / "store", shards=1)
    inside(
        buf._link.address.shards[0],
        lambda shard: setattr(shard, "_root", tmp_path / "elsewhere") or shard.close(),
    )
    with pytest.raises(rdb.StoreError, match="nodes share"):
        len(buf)
    assert not (tmp_path / "elsewhere" / commits.COMMITS).exists()
