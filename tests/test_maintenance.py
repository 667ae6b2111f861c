"""`verify` notices any damaged byte, and `repair` keeps the rest without inventing anything."""

import numpy as np
import pytest

import replaydb as rdb
from replaydb._store.format import logs
from replaydb._store.format.segment import Segment
from replaydb.maintenance import repair, verify

ROWS = 2000
OBS = np.random.default_rng(0).random((ROWS + 1, 100))


@pytest.fixture
def store(tmp_path):
    fields = {"score": rdb.Field(mutable=True)}
    with rdb.Buffer(None, tmp_path / "store", fields=fields, sampler=rdb.Prioritized()) as buf:
        i = np.arange(ROWS)
        buf.extend(i=i, obs=OBS[:-1], next_obs=OBS[1:], score=-i, priority=i + 2, stream="env")
        buf.checkpoint({"step": ROWS})
    return tmp_path / "store"


def flip_middle(store, kind):
    for path in store.glob("segments/*"):
        for piece in Segment.read(path).pieces:
            if piece.log == kind:
                data = bytearray(path.read_bytes())
                data[piece.offset + (piece.end - piece.start) // 2] ^= 1
                return path.write_bytes(data)
    raise AssertionError("no such piece")


def repaired(store):
    assert not verify(store).ok
    report = repair(store, store.with_name("new"))
    assert verify(store.with_name("new")).ok
    buf = rdb.open(store.with_name("new"), readonly=True)
    rows = buf.get(buf.ids())
    assert (report.rows_kept, report.rows_lost) == (len(buf), ROWS - len(buf))
    assert np.array_equal(rows["obs"], OBS[rows["i"]])
    assert np.array_equal(rows["next_obs"], OBS[rows["i"] + 1])
    assert np.array_equal(rows["score"], -rows["i"])
    windows = buf.sample(4000, view=rdb.Window(2, cross_episodes=True), fields=["i"])
    assert (np.diff(windows["i"]) == 1).all()
    return buf, " ".join(report.notes)


def test_an_intact_store_verifies_and_is_copied_whole(store):
    assert verify(store).checkpoints == {1: None}
    report = repair(store, store.with_name("new"))
    assert (report.rows_kept, report.rows_lost, report.notes) == (ROWS, 0, [])


@pytest.mark.parametrize("kind", [logs.ROWS, logs.HEAP, logs.MUTABLE])
def test_a_damaged_block_costs_only_its_rows(store, kind):
    flip_middle(store, kind)
    buf, notes = repaired(store)
    assert ROWS - 100 < len(buf) < ROWS
    assert f"lost {ROWS - len(buf)} of 2,000 rows" in notes
    assert buf.meta == {"step": ROWS}


@pytest.mark.parametrize(
    ("kind", "note"),
    [
        (logs.STEPS, "boundaries"),
        (logs.STREAMS, "names"),
        (logs.PRIORITIES, "priorities"),
        (logs.META, "meta"),
    ],
)
def test_damage_beside_the_rows_costs_none(store, kind, note):
    flip_middle(store, kind)
    buf, notes = repaired(store)
    assert len(buf) == ROWS
    assert note in notes
    wrong = buf.priorities(buf.ids()) != np.arange(ROWS) + 2
    assert wrong.sum() < 100 and wrong.any() == (kind == logs.PRIORITIES)
    assert (buf.priorities(buf.ids()[wrong]) == 1).all()


def test_a_file_cut_in_half_keeps_its_first_half(store):
    path = max(store.glob("segments/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    buf, _ = repaired(store)
    assert 0.4 * ROWS < len(buf) < 0.5 * ROWS


def test_repair_refuses_to_write_over_anything(store):
    for dest in (store, store / "inside", store.parent):
        with pytest.raises(rdb.StoreError):
            repair(store, dest)
    assert verify(store).ok
