"""The fields change, and rows are curated, while a connection's rows wait in its ring."""

import threading

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed import RateLimit
from tests.distributed.share_support import FIELDS, assert_whole, failing, how_many, row, rows


def test_waiting_rows_get_the_defaults_of_fields_added_since():
    with rdb.Buffer(None, fields=FIELDS) as buf, buf.share().connect() as conn:
        conn.add(row(0))
        with failing(buf, MemoryError()):
            conn.add(row(1))
            buf.add_field("wide", np.arange(5000.0))
            conn.extend(rows([2, 3]))
            conn.add(row(4), wide=np.zeros(5000))
            buf.make_mutable("cloud")
            buf.add_field("flag", True)
            conn.add(row(5))
            assert len(buf) == 1
        batch = conn.get(conn.ids())
    assert_whole(batch)
    assert batch["step"].tolist() == [*range(6)] and batch["flag"].all()
    assert batch["wide"][:, -1].tolist() == [4999] * 4 + [0, 4999]


def test_waiting_rows_lack_an_agent_that_joins_and_have_one_that_leaves():
    def step(*agents):
        return {name: dict.fromkeys(agents, 1.0) for name in ("obs", "action", "reward")}

    with rdb.Buffer(None) as buf, buf.share().connect() as early, buf.share().connect() as late:
        early.add(step("a", "b"))
        with failing(buf, MemoryError()):
            early.add(step("a", "b"))
            late.add(step("a", "c"))
        assert early.get(early.ids()).alive.tolist() == [[True, True, False]] * 2 + [[True, False, True]]


def test_threads_write_and_read_while_fields_are_added():
    def write(conn, start):
        for step in range(start, start + 300):
            conn.add(row(step))
            if step % 10 == 0:
                assert_whole(conn.get(conn.ids()[-3:]))

    with rdb.Buffer(None, fields=FIELDS) as buf, buf.share().connect() as conn:
        conn.add(row(600))
        writers = [threading.Thread(target=write, args=(conn, start)) for start in (0, 300)]
        for writer in writers:
            writer.start()
        for k in range(30):
            conn.add_field(f"extra{k}", np.full(k + 1, k))
        for writer in writers:
            writer.join()
        batch = conn.get(conn.ids())
    assert_whole(batch)
    assert sorted(batch["step"]) == [*range(601)]
    assert all((batch[f"extra{k}"] == k).all() for k in range(30))


def test_calls_that_need_a_connections_rows_wait_for_them():
    with rdb.Buffer(None) as buf, buf.share().connect() as conn:
        conn.add(x=0)
        conn.end_episode()
        with failing(buf, MemoryError()):
            conn.add(x=1)
            for call in (conn.clear, lambda: conn.end_episode(attrs={"last": True})):
                with pytest.raises(MemoryError):
                    call()
        conn.end_episode(attrs={"last": True})
        assert [episode.attrs for episode in buf.episodes()] == [{}, {"last": True}]
        conn.add(x=2)
        assert (conn.clear(), len(buf)) == (3, 0)


def test_a_read_only_buffer_refuses_every_change(tmp_path):
    with rdb.Buffer(None, tmp_path) as buf:
        buf.add(x=0)
    with rdb.open(tmp_path, readonly=True) as buf, buf.share().connect() as conn:
        for call in (
            lambda: conn.remove([0]),
            lambda: conn.annotate(0, a=1),
            lambda: conn.end_episode(attrs={"a": 1}),
            lambda: conn.add_field("y", 0),
            lambda: conn.make_mutable("x"),
            conn.clear,
        ):
            with pytest.raises(rdb.StateError, match="read-only"):
                call()


def test_a_subset_draws_by_the_default_sampler_within_the_rate_limit():
    limit = RateLimit(samples_per_insert=1, tolerance=12, timeout=0)
    with rdb.Buffer(None, sampler=rdb.Recent(2)) as buf, buf.share(rate_limit=limit).connect() as conn:
        conn.extend(x=range(9))
        subset = conn.select([1, 2, 3])
        assert set(subset.sample(16)["x"]) == {2, 3}
        assert how_many(lambda: subset.sample(1)) == 12 + 8 - 16


def test_curation_goes_through_a_subclass():
    calls = []

    class Logged(rdb.Buffer):
        def remove(self, rows):
            calls.append(rows.tolist())
            return super().remove(rows)

        def clear(self):
            calls.append("clear")
            super().clear()

    with Logged(None) as buf, buf.share().connect() as conn:
        conn.extend(x=range(3))
        assert (conn.remove([1]), conn.clear(), len(conn), calls) == (1, None, 0, [[1], "clear"])
