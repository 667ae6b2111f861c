"""On a Ray cluster of two nodes, in a network namespace. Only there is Ray imported."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb.distributed import ShardedBuffer
from tests.distributed.sharded.support import assert_drawn_with, held, inside, kill, steps
from tests.systems import SIGKILL, needs_signals, not_on_windows

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def running(cluster):
    with ShardedBuffer(1000, shards=2, sampler=rdb.Prioritized(0.7, 0.5, 0), seed=0) as buf:
        yield buf


@pytest.fixture
def buf(running):
    running.clear()
    return running


@not_on_windows("has one node")
def test_shards_are_spread_over_the_nodes(buf):
    import ray

    nodes = {
        inside(shard, lambda _: ray.get_runtime_context().get_node_id()) for shard in buf._link.address.shards
    }
    assert len(nodes) == 2


@pytest.mark.parametrize("priorities", [np.ones(500), np.r_[np.linspace(0.5, 2, 497), 40, 400, 900]])
def test_very_unequal_shards_give_the_global_distribution(buf, priorities):
    buf.extend(steps(0, 500), stream=np.repeat([0, 1], [497, 3]), priority=priorities)
    assert buf.stats()["shards"] == [497, 3]
    chances = priorities**0.7 / np.sum(priorities**0.7)
    batches = [buf.sample(1000) for _ in range(50)]
    assert_drawn_with([batch["obs"] for batch in batches], chances)
    for batch in batches:
        drawn = chances[batch["obs"].astype(int)]
        np.testing.assert_allclose(batch.probabilities, drawn)
        np.testing.assert_allclose(batch.weights, (drawn.min() / drawn) ** 0.5, rtol=1e-6)
        assert batch["obs"].flags.writeable


def test_tasks_write_their_own_streams_while_a_learner_samples(buf):
    import ray

    @ray.remote(num_cpus=1)
    def act(buf, start):
        with buf:
            for at in range(start, start + 750, 25):
                obs = np.arange(at, at + 25.0)
                buf.extend(obs=obs, next_obs=obs + 1, reward=np.ones(25), terminated=np.zeros(25, bool))

    buf.extend(steps(0, 10))
    cuts = buf.stats()["cuts"]
    tasks = [act.remote(buf, start) for start in (10_000, 20_000)]
    while ray.wait(tasks, num_returns=2, timeout=0.05)[1]:
        for replace in (True, False):
            batch = buf.sample(6, view=rdb.Window(4), replace=replace)
            assert (np.diff(batch["obs"]) == 1).all()
            assert (batch["next_obs"] == batch["obs"] + 1).all()
            buf.update_priorities(batch.ids, 2.0)
    ray.get(tasks)
    assert (len(buf), buf.stats()["cuts"]) == (1000, cuts)


def test_handles_share_the_queue_while_others_write(buf):
    import ray

    @ray.remote(num_cpus=1)
    def consume(buf):
        return [buf.sample(10, sampler=rdb.Queue())["obs"].tolist() for _ in range(15)]

    buf.extend(steps(0, 300), stream=np.arange(300) % 2)
    tasks, written = [consume.remote(buf) for _ in range(2)], 300
    while ray.wait(tasks, num_returns=2, timeout=0.05)[1] and written < 1000:
        buf.extend(steps(written, written + 2), stream=[0, 1])
        written += 2
    assert sorted(np.ravel(ray.get(tasks))) == list(range(300))


USERS_PROGRAM = """
import sys
import numpy as np, ray, replaydb as rdb
from replaydb.distributed import ShardedBuffer

class Oldest(rdb.Sampler):
    def draw(self, rows, size, rng):
        return rng.integers(0, 10, size), 0.1

class Later(rdb.View):
    def build(self, source, ids, rng):
        return {**source.get(ids), "later": source.get(source.steps(ids, [2])[:, 0])["x"]}

def check(buf):
    batch = buf.sample(300, view=Later())
    assert set(batch["x"]) == set(range(10)) and (batch["later"] == batch["x"] + 4).all()
    for sampler in (rdb.ByEpisode(), rdb.Mixture({rdb.Ranked(): 1, rdb.Recent(half_life=1e4): 1})):
        batch = buf.sample(32, sampler=sampler, view=rdb.Window(3, pad=True))
        assert (buf.get(batch.step_ids[batch.mask])["x"] == batch["x"][batch.mask]).all()
    assert buf.update(batch.ids, score=1.0) == 32
    return "checked"

ray.init(address=sys.argv[1], _node_ip_address="127.0.0.1")
sampler, x = rdb.Mixture({Oldest(): 1, rdb.Ranked(50): 1}), np.arange(50_000)
with ShardedBuffer(None, shards=2, sampler=sampler, fields={"score": rdb.Field(mutable=True)}, seed=0) as buf:
    buf.extend(x=x, score=x / 2, stream=x % 2, priority=1 / (1 + x))
    print(check(buf), ray.get(ray.remote(check).remote(buf)))
"""


def test_a_sampler_and_a_view_from_the_main_module_work_on_every_handle(cluster):
    command = [sys.executable, "-c", USERS_PROGRAM, cluster.address]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "checked checked" in done.stdout, done.stderr


def test_errors_from_a_shard_keep_their_type(buf):
    buf.extend(steps(0, 1))
    with pytest.raises(KeyError, match="id 999999 ") as raised:
        buf.get([999_999])
    assert raised.type is KeyError
    with pytest.raises(ValueError, match=f"^row {buf.ids()[0]} lacks steps"):
        buf.get(buf.ids(), view=rdb.Window(2))


def test_killing_a_shard_during_a_checkpoint_leaves_one_consistent_checkpoint(tmp_path):
    def die_once_its_part_is_durable(shard):
        begin = shard._engine.checkpoints.begin

        def begin_and_die(*args, **options):
            begin(*args, **options).result()
            os.kill(os.getpid(), SIGKILL)

        shard._engine.checkpoints.begin = begin_and_die

    with ShardedBuffer(100, tmp_path, shards=2) as buf:
        buf.extend(steps(0, 4), stream=[0, 0, 1, 1])
        buf.checkpoint({"step": 1})
        buf.extend(steps(4, 8), stream=[0, 0, 1, 1])
        inside(buf._link.address.shards[1], die_once_its_part_is_durable)
        with pytest.raises(rdb.ReplayError, match=r"shard 1 died .* checkpoint 1 stands"):
            buf.checkpoint({"step": 2})
        assert held(buf) == [0, 1, 2, 3, 4, 5]
        assert [found.meta for found in buf.checkpoints] == [{"step": 1}]

    with ShardedBuffer(100, tmp_path, shards=2) as buf:
        assert (held(buf), buf.meta) == ([0, 1, 2, 3], {"step": 1})
        buf.extend(steps(8, 10), stream=[0, 1])
        kill(buf._link.address.coordinator)
        assert buf.checkpoint({"step": 3}).rows == 6
        buf.extend(steps(10, 12), stream=[0, 1])
        kill(buf._link.address.shards[0])
        assert held(buf) == [0, 1, 2, 3, 8, 9, 11]


def test_curation_and_late_agents_from_a_task_outlast_a_dead_shard(tmp_path):
    import ray

    def rows(n, agents):
        return {"n": n} | {name: dict.fromkeys(agents, n * 1.0) for name in ("obs", "action", "reward")}

    @ray.remote(num_cpus=1)
    def curate(buf):
        buf.add_field("score", np.zeros(2))
        buf.extend(rows(np.arange(20, 24), [0, 2]), priority=99.0)
        buf.end_episode(attrs={"goal": np.arange(3)})
        return buf.remove(buf.where(lambda batch: batch["n"] == 18))

    options = {"shards": 2, "evict": "lowest_priority", "fields": {"n": rdb.Field(shared=True)}}
    with ShardedBuffer(10, tmp_path, **options) as buf:
        progress, n = {"step": 7}, np.arange(20)
        buf.track(progress=progress)
        buf.extend(rows(n, [0, 1]), stream=n % 2, priority=n + 1.0)
        assert ray.get(curate.remote(buf)) == 1
        assert buf.checkpoint().tracked == ["progress"]
        kill(buf._link.address.shards[0])
        assert buf.get(buf.ids())["n"].tolist() == [14, 15, 16, 17, 19, 20, 21, 22, 23]
        batch = buf.sample(50, agent=2, fields=["n", "obs"])
        assert set(batch["n"]) == {20, 21, 22, 23} and (batch.attrs["goal"] == np.arange(3)).all()
        assert buf.episode_table()["length"].tolist() == [2, 3, 4] and "score" in buf.fields
        buf.episodes()[-1].attrs["goal"] += 1


@needs_signals
def test_a_writer_and_a_loader_outlast_a_killed_shard(tmp_path):
    with ShardedBuffer(None, tmp_path, shards=1, sampler=rdb.Prioritized()) as buf:
        writer, loader, shard = buf.writer(timeout=0.3), buf.loader(8), buf._link.address.shards[0]
        writer.extend(steps(0, 4))
        process = inside(shard, lambda _: os.getpid())
        os.kill(process, signal.SIGSTOP)
        try:
            with pytest.raises(TimeoutError, match="shard 0 took no rows"):
                writer.flush()
        finally:
            os.kill(process, signal.SIGCONT)
        writer._timeout = None
        writer.flush()
        buf.checkpoint()
        writer.extend(steps(4, 6))
        writer.flush()
        loader.update_priorities(next(loader).ids, 2.0)
        kill(shard)
        writer.extend(steps(6, 8))
        with pytest.raises(rdb.ReplayError, match="shard 0 died"):
            writer.flush()
        assert held(buf) == [0, 1, 2, 3, 6, 7]
        assert {int(step) for _ in range(40) for step in next(loader)["obs"]} >= {0, 1, 2, 3, 6, 7}


def test_a_call_brings_a_loader_several_batches(buf):
    buf.extend(steps(0, 8), stream=np.arange(8) % 2)
    with buf.loader(16, prefetch=8) as loader:
        drawn = [next(loader) for _ in range(60)]
    assert len({batch.ids.tobytes() for batch in drawn}) == 60
    assert all((buf.get(batch.ids)["obs"] == batch["obs"]).all() for batch in drawn)


def test_the_apex_example_learns_under_its_rate_limit(cluster, tmp_path):
    script = Path(__file__).parents[3] / "examples" / "apex_ray.py"
    command = [sys.executable, script, tmp_path, f"--address={cluster.address}", "--updates=500"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    saved = re.search(r"Update 500: ([\d,]+) rows saved", done.stdout)
    assert saved and done.returncode == 0, done.stderr
    assert abs(int(saved[1].replace(",", "")) - (500 + 500 * 64 / 4)) <= 3_000
