"""Holes, attrs, added fields, roles and the agent outlast checkpoints, and the death of actors."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from tests.distributed.sharded.support import before_each, copy_of, inside, kill
from tests.distributed.sharded.support import held as observed
from tests.distributed.twins import VIEWS, Twins, held, ids_of, resumable, steps


def curated(both):
    for k in range(6):
        both.extend(resumable(60 * k, 60 * k + 60, k < 3), stream=k % 2)
    both.add_field("score", 1.0)
    both.make_mutable("reward")
    both.each(lambda buf: buf.update(ids_of(buf, [1, 61]), score=5.0, reward=-1.0))
    both.each(lambda buf: buf.annotate(buf.episodes()[:2], task="lift"))
    both.each(lambda buf: buf.remove(ids_of(buf, [*range(10, 50), *range(125, 175), 70, 359])))  # A sweep.
    return both


def test_reopening_keeps_what_was_curated(sharded, tmp_path):
    with sharded(None, tmp_path, shards=3, roles={"truncated": None}) as buf:
        plain = curated(Twins(buf, rdb.Buffer(None, roles={"truncated": None}))).plain
        ids = buf.ids()
    both = Twins(sharded(None, tmp_path, shards=3), plain)
    assert both.remote.ids().tolist() == ids.tolist() and both.remote.stats()["added"] == 360
    both.extend(resumable(360, 366), stream=[0, 1, 2] * 2)
    both.resize(200)
    both.check(*VIEWS)


def test_a_shard_that_comes_back_catches_up_with_the_fields(sharded, tmp_path):
    buf = sharded(None, tmp_path, shards=2)
    buf.extend(steps(0, 4), stream=[0, 1] * 2)
    buf.checkpoint()
    buf.extend(steps(4, 6), stream=[0, 1])
    lost = ids_of(buf, [5])
    buf.add_field("score", 1.0)
    buf.make_mutable("reward")
    buf.update(buf.ids(), score=2.0)
    kill(buf._link.address.shards[1])
    kill(buf._link.address.coordinator)
    buf.extend(steps(6, 8), stream=[0, 1], score=[3, 3])
    assert buf.remove(lost) == 0
    batch = buf.get(buf.ids())
    assert (batch["n"].tolist(), batch["score"].tolist()) == ([0, 1, 2, 3, 4, 6, 7], [2, 1, 2, 1, 2, 3, 3])
    assert buf.update(batch.ids, reward=0) == 7


def test_a_field_that_one_shard_had_no_room_for_reaches_it_later(sharded):
    def fail_once(shard):
        def change(plan):
            del shard._engine.layouts.change
            raise MemoryError

        shard._engine.layouts.change = change

    buf = sharded(None, shards=2)
    buf.extend(steps(0, 4), stream=[0, 1] * 2)
    inside(buf._link.address.shards[1], fail_once)
    with pytest.raises(MemoryError):
        buf.add_field("score", 1.0)
    assert buf.get(buf.ids())["score"].tolist() == [1] * 4


@pytest.mark.parametrize("method", ["read", "draw"])
def test_a_field_is_added_in_the_middle_of_a_read(sharded, monkeypatch, method):
    buf = sharded(None, shards=2)
    buf.extend(steps(0, 4), stream=[0, 1] * 2)
    ids, other = buf.ids(), copy_of(buf)
    before_each(monkeypatch, method, lambda: other.add_field("score", 1.0))
    assert (buf.get(ids) if method == "read" else buf.sample(4))["score"].tolist() == [1] * 4


def test_two_handles_add_fields_at_once(sharded, monkeypatch):
    buf = sharded(None, shards=2)
    buf.extend(steps(0, 4), stream=[0, 1] * 2)
    other = copy_of(buf)
    before_each(monkeypatch, "change_fields", lambda: other.add_field("theirs", 1))
    buf.add_field("ours", 2)
    assert list(other.fields) == list(buf.sample(1)) == ["n", "reward", "terminated", "theirs", "ours"]


def test_the_time_stays_hidden(sharded):
    buf = sharded(None, shards=2)
    for _ in range(2):
        with pytest.raises(rdb.SchemaError, match="for itself"):
            buf.add_field("replaydb:time", 0)
        buf.extend(steps(0, 2))
    with pytest.raises(rdb.SchemaError, match="unknown field"):
        buf.sample(1, fields=["replaydb:time"])
    assert list(buf.field_stats()) == list(buf.get([])) == ["n", "reward", "terminated"]


def test_roles_given_on_reopening_are_checked_and_kept(sharded, tmp_path):
    with sharded(None, tmp_path, shards=2) as buf:
        buf.extend(n=range(4), r=np.ones(4), dead=[False, False, True, True], stream=[0, 1] * 2)
    with pytest.raises(rdb.SchemaError, match="'gone'"):
        sharded(None, tmp_path, shards=2, roles={"terminated": "gone"})
    roles = {"reward": "r", "terminated": "dead"}
    with sharded(None, tmp_path, shards=2, roles=roles) as buf:
        buf.extend(n=[4, 5], r=np.ones(2), dead=[True, True], stream=[0, 1])
    buf = sharded(None, tmp_path, shards=2)
    batch = buf.get(buf.ids(), view=rdb.NStep(3, 0.5))
    assert roles.items() <= buf.roles.items()
    assert (batch["r"].tolist(), batch.discount.tolist()) == ([1.5, 1.5, 1, 1, 1, 1], [0] * 6)


def test_a_released_store_takes_removals_attrs_a_field_and_another_eviction(sharded, tmp_path):
    shutil.copytree(Path(__file__).with_name("golden-1.0.0"), tmp_path / "store")
    with sharded(100, tmp_path / "store", shards=2, keep=3, evict="lowest_priority") as buf:
        assert buf.remove(buf.ids()[[1, 4]]) == 2
        buf.add_field("score", 7)
        buf.annotate(buf.ids()[-1], task="lift")
        buf.resize(7)
        buf.checkpoint()
    with sharded(7, tmp_path / "store", shards=2) as buf:
        batch = buf.get(buf.ids())
        assert sorted(observed(buf)) == [11, 12, 20, 22, 30, 31, 32] and (batch["score"] == 7).all()
        assert batch["obs"][batch.attrs["task"] == "lift"].tolist() == [30, 31, 32]
    assert len(sharded(100, tmp_path / "store", shards=2, checkpoint=1)) == 12


def test_a_tracked_agent_resumes_exactly(sharded, tmp_path):
    def run(path, until):
        agent, rng = {"weights": np.zeros(3), "step": 0}, np.random.default_rng(0)
        with sharded(20, path, shards=2, seed=0) as buf:
            assert buf.track(agent=agent, rng=rng) == (agent["step"] > 0)
            while agent["step"] < until:
                buf.extend(x=rng.random((2, 3)), stream=[0, 1])
                agent["weights"] += buf.sample(4)["x"].sum(axis=0)
                agent["step"] += 1
                if agent["step"] % 5 == 0:
                    assert buf.checkpoint({"at": agent["step"]}).tracked == ["agent", "rng"]
            return agent["weights"].tolist(), buf.meta

    run(tmp_path / "stopped", 13)
    assert run(tmp_path / "stopped", 22) == run(tmp_path / "whole", 22)


def test_closing_saves_tracked_objects_only_when_told_to(sharded, tmp_path, caplog):
    for save, expected in ((None, 0), (True, 0), (True, 1), (None, 2), (None, 2)):
        buf, progress = sharded(None, tmp_path, shards=2), {"runs": 0}
        buf.track(progress=progress)
        assert (progress["runs"], len(buf)) == (expected, min(expected, 1))
        progress["runs"] += 1
        if not expected:
            buf.add(n=0)
        buf.close(save=save)
    assert "objects that it tracks" in caplog.text


def test_an_object_that_no_longer_fits_changes_nothing_and_others_are_carried(sharded, tmp_path):
    with sharded(None, tmp_path, shards=2) as buf:
        learner = copy_of(buf)
        learner.track(net={"w": np.ones(2)}, progress={"step": 5})
        learner.checkpoint()
    buf, progress = sharded(None, tmp_path, shards=2), {"step": 0}
    with pytest.raises(rdb.SchemaError, match="net"):
        buf.track(progress=progress, net={"w": np.zeros(3)})
    assert progress == {"step": 0} and buf.track(progress=progress) and progress == {"step": 5}
    buf.extend(steps(0, 2))
    with pytest.warns(UserWarning, match="'net', which this run does not track"):
        assert sorted(buf.checkpoint().tracked) == ["net", "progress"]
    buf.untrack("net")
    assert buf.checkpoint().tracked == ["progress"] and held(buf) == [0, 1]


def test_restore_gives_tensors_back(sharded, tmp_path):
    torch = pytest.importorskip("torch")
    template = {"w": torch.zeros(2, dtype=torch.bfloat16)}
    with sharded(None, tmp_path, shards=2) as buf:
        assert buf.restore(template) is template
        buf.checkpoint({"w": template["w"] + 3})
    buf = sharded(None, tmp_path, shards=2)
    restored = buf.restore(template)["w"]
    assert (restored.dtype, restored.tolist(), buf.meta["w"].tolist()) == (torch.bfloat16, [3, 3], [3, 3])
