"""The queue's position and the rows' step numbers go wherever a checkpoint does."""

import json

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store import journal
from replaydb._store.format import logs
from replaydb._store.format.segment import Segment

STREAMS, EPISODE, CAPACITY = ["a", 1, "c"], 50, 100
STRIDED = rdb.Window(1, stride=7)


def add(buf, count):
    """Rows `i` go to the streams in turn, and to one of two partitions by their stream."""
    i = np.arange(count) + buf.stats()["added"]
    time = i // 3
    buf.extend(
        i=i,
        step=time % EPISODE,
        obs=np.repeat(time[:, None], 40, 1),
        next_obs=np.repeat(time[:, None] + 1, 40, 1),
        terminated=time % EPISODE == EPISODE - 1,
        stream=[STREAMS[k] for k in i % 3],
        partition=i % 3 // 2,
    )


def column(buf, name):
    return buf.get(buf.ids(), fields=[name])[name]


def give(buf, count):
    return set(buf.sample(count, sampler=rdb.Queue())["i"].tolist())


def assert_waiting(buf, given):
    expected = set(column(buf, "i").tolist()) - given
    assert give(buf, len(expected)) == expected
    with pytest.raises(rdb.NotEnoughRows):
        give(buf, 1)


def assert_true_steps(buf):
    starts = np.concatenate([batch.ids for batch in buf.epoch(1000, view=STRIDED)])
    assert sorted(starts) == sorted(buf.ids()[column(buf, "step") % 7 == 0])


def start(path, **options):
    """Every stream has lost the first steps of its oldest episode, and the queue is part-way."""
    buf = rdb.Buffer(CAPACITY, path, seed=0, **options)
    add(buf, 260)
    assert all(buf.get(buf.ids(name)[0])["step"] % 7 for name in buf.partitions)
    return buf, give(buf, 41)


def reopened(root):
    buf, given = start(root / "store")
    buf.close()
    return rdb.open(root / "store"), given


def drawn_after_a_checkpoint(root):
    buf, given = start(root / "store")
    buf.checkpoint()
    given |= give(buf, 5)
    buf.checkpoint()
    buf.close()
    return rdb.open(root / "store", verify=False), given


def rolled_back(root):
    buf, given = start(root / "store")
    buf.checkpoint()
    give(buf, 30)
    add(buf, 17)
    buf.close()
    with rdb.open(root / "store", checkpoint=1) as buf:
        buf.checkpoint()
    return rdb.open(root / "store"), given


def saved(root, path=None):
    buf, given = start(path)
    buf.save(root / "copy")
    add(buf, 4)
    given |= give(buf, 5)
    buf.save(root / "copy")
    buf.close()
    return rdb.open(root / "copy"), given


def saved_from_a_store(root):
    buf, given = saved(root, root / "store")
    buf.close()
    return rdb.open(root / "store"), given


def mirrored(root):
    buf, given = start(root / "store", mirror=root / "mirror")
    buf.close()
    return rdb.open(root / "elsewhere", mirror=root / "mirror"), given


def shrunk(root):
    buf, given = start(root / "store")
    buf.close()
    with rdb.open(root / "store") as buf:
        buf.resize(CAPACITY - 11)
    return rdb.open(root / "store"), given


@pytest.mark.parametrize(
    "way", [reopened, drawn_after_a_checkpoint, rolled_back, saved, saved_from_a_store, mirrored, shrunk]
)
def test_both_survive(way, tmp_path, any_chunks):
    buf, given = way(tmp_path)
    with buf:
        assert_true_steps(buf)
        add(buf, 10)
        assert_true_steps(buf)
        assert_waiting(buf, given)


def flip(store, kind):
    (path,) = store.glob("segments/*")
    piece = next(piece for piece in Segment.read(path).pieces if piece.log == kind)
    data = bytearray(path.read_bytes())
    data[piece.offset + (piece.end - piece.start) // 4] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damaged", [None, logs.ROWS, logs.HEAP, logs.STREAMS])
def test_repair_keeps_the_queues_position_and_tells_of_the_steps(damaged, tmp_path):
    buf, given = start(tmp_path / "store")
    buf.close()
    if damaged is not None:
        flip(tmp_path / "store", damaged)
    report = maintenance.repair(tmp_path / "store", tmp_path / "new")
    notes = " ".join(report.notes)
    assert bool(report.rows_lost) == (damaged in (logs.ROWS, logs.HEAP))
    assert ("Queue starts over" in notes) == (damaged == logs.STREAMS)
    with rdb.open(tmp_path / "new") as buf:
        firsts = [episode.ids[0] for episode in buf.episodes()]
        renumbered = np.count_nonzero(buf.get(firsts)["step"] != buf.step_numbers(firsts))
        assert bool(renumbered) == ("may count its steps" in notes) == (damaged == logs.STREAMS)
        assert_waiting(buf, set() if damaged == logs.STREAMS else given)


VALID = [0, 1, 259, 1 << 31, 1 << 61]
INVALID = [-1, (1 << 61) + 1, (1 << 63) - 1, 1 << 63, 1.5, "7", None, [], True]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("item", [5, 6], ids=["evicted", "given"])
@pytest.mark.parametrize("value", VALID + INVALID, ids=repr)
def test_a_wrong_value_under_a_good_checksum_is_refused_or_harmless(item, value, tmp_path, monkeypatch):
    def encode(entries):
        return json.dumps([[*entry[:item], value, *entry[item + 1 :]] for entry in entries]).encode()

    buf, _ = start(tmp_path / "store")
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_encode_streams", encode)
        buf.close()
    assert maintenance.repair(tmp_path / "store", tmp_path / "new").rows_kept == CAPACITY
    if not any(value is valid for valid in VALID):
        with pytest.raises(rdb.CorruptionError, match="journal of streams is damaged"):
            rdb.open(tmp_path / "store")
        assert not maintenance.verify(tmp_path / "store").ok
        return
    views = [None, STRIDED, rdb.Window(3, before=2, stride=2), rdb.Episodes(), rdb.Offsets({"step": [-9, 9]})]
    for count in (0, 7, 200):
        with rdb.open(tmp_path / "store") as buf:
            add(buf, count)
            for view in views:
                for sampler in (rdb.ByEpisode(), rdb.Mixture({rdb.Queue(): 1, rdb.Uniform(): 1})):
                    if buf.count(view):
                        assert np.isin(buf.sample(16, view=view, sampler=sampler).ids, buf.ids()).all()


@pytest.mark.parametrize("prefix", ["", "é" * 200], ids=["short names", "long names"])
def test_the_journal_of_many_streams_stays_small_and_takes_only_changes(prefix, tmp_path):
    names, spans = [f"{prefix}{k}" for k in range(4096)], []
    with rdb.Buffer(2 * len(names), tmp_path, keep=1) as buf:
        for count in [len(names)] * 3 + [len(names) // 4] * 40:
            buf.extend(obs=np.zeros(count), next_obs=np.zeros(count), stream=names[:count])
            buf.sample(count, sampler=rdb.Queue())
            buf.checkpoint()
            newest = json.loads(max(tmp_path.glob("checkpoints/*.json")).read_bytes())
            spans.append(newest["body"]["state"]["journals"][0])
    starts, ends = np.array(spans).T
    whole = ends[2] - ends[1]
    assert whole < len(names) * (64 + len(prefix.encode()))
    assert (ends - starts).max() < 8 * whole
    assert starts[-1] > 0 and (ends[-1] - ends[10]) / 32 < 1.4 * whole / 4
