"""A process that outlives the owner updates the rows that were kept, and no others."""

from contextlib import contextmanager

import numpy as np
import pytest

import replaydb as rdb


@pytest.fixture
def run(tmp_path):
    """Opens the store and connects. Nothing is saved without a checkpoint."""

    @contextmanager
    def run(new_rows=0, checkpoint=None, checkpoints_first=0):
        options = {"fields": {"x": rdb.Field(mutable=True)}, "sampler": rdb.Prioritized()}
        buf = rdb.open(tmp_path, checkpoint=checkpoint) if checkpoint else rdb.Buffer(99, tmp_path, **options)
        try:
            buf.extend(x=np.zeros(new_rows))
            for _ in range(checkpoints_first):
                buf.checkpoint()
            with buf.share().connect() as conn:
                yield buf, conn
        finally:
            buf.close(save=False)

    return run


def all_ids(conn):
    return conn.sample(len(conn), replace=False).ids


def updated(conn, ids):
    """The ids whose rows an update reaches."""
    conn.update(conn.ids(), x=0)
    count = conn.update(ids, x=1)
    reached = conn.ids()[conn.get(conn.ids())["x"] == 1].tolist()
    assert count == len(reached) == conn.update_priorities(ids, 2.0)
    return reached


def test_nothing_is_skipped_however_often_the_store_is_reopened(run):
    with run(4) as (buf, conn):
        old = all_ids(conn)
        buf.checkpoint()
    for new_rows in (0, 0, 2, 2, 0, 2):
        with run(new_rows) as (buf, conn):
            assert updated(conn, old) == updated(conn, old.tolist()) == [0, 1, 2, 3]
            if new_rows:
                buf.checkpoint()


@pytest.mark.parametrize(("checkpoint", "kept"), [(None, [0, 1, 2, 3]), (1, [0, 1])])
def test_checkpoints_before_sharing_do_not_hide_what_was_kept(run, checkpoint, kept):
    with run(2, checkpoints_first=1) as (buf, conn):
        buf.extend(x=[0, 0])
        buf.checkpoint()
        buf.extend(x=[0])
        old = all_ids(conn)
    with run(4, checkpoint, checkpoints_first=4) as (_, conn):  # More than the store keeps.
        assert updated(conn, old) == updated(conn, old.tolist()) == kept


def test_a_run_that_only_sampled_loses_nothing(run):
    with run(4) as (buf, _):
        buf.checkpoint()
    with run() as (_, conn):
        old = all_ids(conn)
    with run() as (_, conn):
        assert updated(conn, old) == [0, 1, 2, 3]


def test_only_the_lost_rows_are_skipped_and_they_stay_so(run):
    with run(2) as (buf, conn):
        buf.checkpoint()
        buf.extend(x=[0, 0])
        old, listed = all_ids(conn), conn.ids()
    for _ in range(2):
        with run(3) as (buf, conn):
            assert updated(conn, old) == updated(conn, old.tolist()) == updated(conn, listed) == [0, 1]
            assert updated(conn, conn.ids()[:4]) == [0, 1, 2, 3]
            buf.checkpoint()


def test_a_lost_rows_id_is_good_again_once_its_new_row_has_been_sampled(run):
    with run(2) as (_, conn):
        old = all_ids(conn)
    with run(2) as (buf, conn):
        all_ids(conn)
        buf.checkpoint()
    with run() as (_, conn):
        assert (updated(conn, old), updated(conn, [0, 1])) == ([], [0, 1])


def test_going_back_to_an_older_checkpoint_is_a_rollback(run):
    with run(2) as (buf, conn):
        buf.checkpoint()
        buf.extend(x=[0, 0])
        old = all_ids(conn)
        buf.checkpoint()
    with run(2, checkpoint=1) as (_, conn):
        assert updated(conn, old) == [0, 1]


def test_a_rollback_in_a_run_that_this_process_never_saw_is_guarded(run, tmp_path):
    with run(2) as (buf, conn):
        buf.checkpoint()
        buf.extend(x=[0, 0])
        old = all_ids(conn)
    with rdb.open(tmp_path) as buf:
        buf.extend(x=[0, 0])
    with run() as (_, conn):
        assert not {2, 3} & set(updated(conn, old))


def test_a_lost_rows_id_cut_to_32_bits_does_not_reach_another_partition(run):
    with run(8) as (buf, conn):
        buf.checkpoint()
        buf.extend(x=np.zeros(4), partition="online")
        old = conn.sample(4, partition="online").ids.astype(np.int32)
    with run() as (_, conn), pytest.raises(ValueError, match="fewer than 64 bits"):
        conn.update_priorities(old, 5.0)


def test_the_steps_that_get_has_found_are_skipped_like_a_samples(run):
    with run(2) as (buf, conn):
        buf.checkpoint()
        buf.extend(x=[0, 0])
        old = conn.get([0], view=rdb.Window(4)).step_ids[0]
    with run(3) as (_, conn):
        assert updated(conn, old) == [0, 1]
        conn.get(old[2:], view=rdb.Window(2))  # They are other rows now, and the caller cannot know.
        assert updated(conn, old) == [0, 1]
        assert updated(conn, conn.get([4], view=rdb.Window(1, before=2)).step_ids) == [2, 3, 4]


def test_ids_are_remembered_though_the_caller_changes_its_array(run):
    with run(2) as (buf, conn):
        buf.checkpoint()
        buf.extend(x=[0, 0])
        ids = all_ids(conn)
        old, ids[:] = ids.copy(), -1
    with run(2) as (_, conn):
        assert updated(conn, old) == [0, 1]


def test_a_lost_rows_successor_is_removed_only_by_ids_from_this_run(run):
    with run(2, checkpoints_first=1) as (buf, conn):
        buf.extend(x=np.zeros(8))
        old = all_ids(conn)
    with run(8) as (buf, conn):
        with pytest.raises(KeyError):
            conn.annotate(old[old > 1], stale=True)
        assert conn.remove(old) == 2 and conn.episodes()[0].attrs == {}
        assert conn.remove(conn.where(lambda batch: batch.ids == 2)) == 1
        assert conn.remove(conn.episode_table()["first_id"]) == 1
        assert conn.remove(conn.select([4, 5])) == 2
        assert conn.remove(conn.episodes()) == 4
