"""Memory and disk follow the live rows, however uneven the load. The bound is that of docs/guarantees.md."""

import dataclasses

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import run_python, tuned
from tests.store.support import SCALE

MB = 1 << 20
MEMORY_CONSTANT, DISK_CONSTANT = 6 * MB, 1 * MB
PER_PARTITION, PER_STREAM, PER_PRIORITY = 16 << 10, 512, 80
LAPS = 8


@dataclasses.dataclass
class Load:
    """One workload. Each value can be told from its stream and step, so that moved rows can be checked."""

    capacity: int
    partitions: int
    skew: float  # The k-th partition's rate is k^-skew.
    in_turn: bool  # Each partition has its time, and then never gets another row.
    envs: int  # Streams that step together.
    left_open: float  # The share of episodes that stop without a flag, in streams that are never used again.
    constant_key: bool
    mutable_floats: int
    prioritized: bool
    hot_updates: bool  # The same few rows again and again.
    checkpoints_a_lap: int | None  # None for a buffer without a path.
    spills: bool

    @classmethod
    def drawn(cls, rng):
        def pick(*options):
            return options[rng.integers(len(options))]

        return cls(
            capacity=pick(30_000, 50_000),
            partitions=pick(1, 8, 50, 200),
            skew=pick(0, 1, 2),
            in_turn=pick(False, False, True),
            envs=pick(1, 1, 16, 500),
            left_open=pick(0, 0.02, 1),
            constant_key=pick(False, True),
            mutable_floats=pick(0, 1, 200),
            prioritized=pick(False, True),
            hot_updates=pick(False, True),
            checkpoints_a_lap=pick(None, None, 0, 1, 5),
            spills=pick(False, True),
        )


class Run:
    def __init__(self, load, rng, path):
        self.load, self.rng, self.streams = load, rng, 0
        self.buf = rdb.Buffer(
            load.capacity,
            None if load.checkpoints_a_lap is None else path,
            fields={"hidden": rdb.Field(mutable=True)} if load.mutable_floats else None,
            sampler=rdb.Prioritized() if load.prioritized else None,
            keep=1,
            save_on_close=False,
        )
        rates = np.arange(1.0, load.partitions + 1) ** -load.skew
        self.rates = rates / rates.sum()

    def add_episodes(self, progress):
        """Returns how many rows."""
        load, steps = self.load, max(400 // self.load.envs, 10)
        partition = self.rng.choice(load.partitions, p=self.rates)
        names = self.streams + np.arange(load.envs)
        self.streams += load.envs * (left_open := self.rng.random() < load.left_open)
        stream, step = np.tile(names, steps), np.repeat(np.arange(steps), load.envs)
        rows = {
            "obs": self.observed(stream, step),
            "next_obs": self.observed(stream, step + 1),
            "at": np.stack([stream, step], 1),
            "done": (step == steps - 1) & (not left_open),
        }
        if load.mutable_floats:
            rows["hidden"] = np.zeros((len(step), load.mutable_floats), np.float32)
        self.buf.extend(
            rows, stream=stream, partition=int(progress * load.partitions) if load.in_turn else int(partition)
        )
        return len(step)

    def observed(self, stream, step):
        def repeated(values):
            return np.repeat(values.astype(np.float32)[:, None], 64, 1)

        moving = repeated(stream % 1000 * 1000 + step)
        return {"state": moving, "goal": repeated(stream)} if self.load.constant_key else {"state": moving}

    def update(self):
        ids = self.buf.ids()[-1000:] if self.load.hot_updates else self.buf.sample(1000, fields="done").ids
        if self.load.mutable_floats:
            self.buf.update(ids, hidden=np.repeat((ids % 997)[:, None], self.load.mutable_floats, 1))
        if self.load.prioritized:
            self.buf.update_priorities(ids, self.rng.random(len(ids)))

    def assert_within_bounds(self, *, on_disk):
        """Against the bytes of the values as they were given, with nothing shared."""
        stats, load = self.buf.stats(), self.load
        row = 2 * 256 * (1 + load.constant_key) + 17 + 4 * load.mutable_floats + 8 * load.prioritized
        allowed = 2 * row * stats["rows"] + PER_PARTITION * load.partitions + PER_STREAM * stats["streams"]
        indexes = PER_PRIORITY * stats["rows"] * load.prioritized
        assert load.in_turn or stats["data_bytes"] <= 1.3 * row * stats["rows"], load
        assert stats["memory_bytes"] <= allowed + indexes + MEMORY_CONSTANT, load
        assert not on_disk or stats["disk_bytes"] <= allowed + DISK_CONSTANT, load

    def assert_rows_are_right(self, buf):
        batch = buf.get(buf.ids())
        stream, step = batch["at"].T
        for name, ahead in (("obs", 0), ("next_obs", 1)):
            for key, expected in self.observed(stream, step + ahead).items():
                assert (batch[name][key] == expected).all()
        if self.load.mutable_floats:
            assert ((batch["hidden"] == 0) | (batch["hidden"] == (batch.ids % 997)[:, None])).all()
        return batch


@pytest.mark.parametrize("seed", range(max(10, 3 * SCALE)))
def test_memory_and_disk_stay_within_twice_the_live_rows(seed, tmp_path):
    rng = np.random.default_rng(seed)
    load = Load.drawn(rng)
    sizes = {"SPILL_BYTES": 4 * MB, "MIN_SEGMENT_BYTES": 2 * MB} if load.spills else {}
    with tuned(sizes), (run := Run(load, rng, tmp_path / "store")).buf as buf:
        added, total = 0, LAPS * load.capacity
        for moment in range(1, 10 * LAPS + 1):
            while added < moment * load.capacity // 10:
                added += run.add_episodes(added / total)
            run.update()
            saves = bool(load.checkpoints_a_lap) and moment % (10 // load.checkpoints_a_lap) == 0
            if saves:
                buf.checkpoint()
            elif load.checkpoints_a_lap is None and moment % 25 == 0:
                buf.save(tmp_path / "store")
            run.assert_within_bounds(on_disk=saves)
        held = run.assert_rows_are_right(buf)
        buf.save(tmp_path / "store")
        with rdb.open(tmp_path / "store", readonly=True) as saved:
            again = run.assert_rows_are_right(saved)
            assert (again.ids == held.ids).all()
            assert not load.mutable_floats or (again["hidden"] == held["hidden"]).all()
            assert not load.prioritized or (saved.priorities(held.ids) == buf.priorities(held.ids)).all()


def uneven(buf, laps, rows):
    rng, rates = np.random.default_rng(0), 1 / np.arange(1, 51) ** 2
    for _ in range(laps * buf.capacity // len(rows)):
        buf.extend(x=rows, partition=np.repeat(rng.choice(50, len(rows) // 100, p=rates / rates.sum()), 100))
        yield buf.stats()


def test_rare_partitions_do_not_hold_on_to_shared_pages():
    rows = np.random.default_rng(0).random((10_000, 100), np.float32)
    buf = rdb.Buffer(150_000)
    for stats in uneven(buf, 12, rows):
        assert stats["memory_bytes"] <= 1.7 * stats["data_bytes"] + 4 * MB
    batch = buf.sample(2000)
    assert np.isin(batch["x"][:, 0], rows[:, 0]).all()


def test_rare_partitions_do_not_hold_on_to_spilled_files(tmp_path):
    with (
        tuned({"SPILL_BYTES": 2 * MB, "MIN_SEGMENT_BYTES": 2 * MB}),
        rdb.Buffer(50_000, tmp_path / "a") as buf,
    ):
        for stats in uneven(buf, 15, np.ones((5000, 41), np.float32)):
            assert stats["disk_bytes"] <= 2 * stats["data_bytes"] + 3 * MB


def test_shrinking_gives_memory_back():
    buf = rdb.Buffer(None, fields={"hidden": rdb.Field(mutable=True)})
    for task in range(20):
        buf.extend(x=np.full((8000, 200), task, np.float32), hidden=np.ones((8000, 20)), partition=task)
    buf.resize(200)
    assert buf.stats()["memory_bytes"] < 3 * MB
    assert (buf.get(buf.ids())["x"][:, 0] == np.repeat(np.arange(20), 10)).all()


def test_mutable_fields_of_many_partitions_move_to_scratch_files(tmp_path):
    fields, values = {"hidden": rdb.Field(mutable=True)}, np.arange(200 * 64.0).reshape(200, 64)
    with (
        tuned({"SIDE_BYTES": 2 * MB}),
        rdb.Buffer(40_000, tmp_path / "a", fields=fields, save_on_close=False) as buf,
    ):
        for task in range(400):  # The first 200 shrink to make room for the others.
            buf.extend(hidden=values + task, partition=task)
            assert buf.stats()["memory_bytes"] < 4 * MB
        for task in range(400):
            assert (buf.get(buf.ids(task))["hidden"] == values[100:] + task).all()


def test_abandoned_streams_are_forgotten_but_the_latest_go_on():
    buf = rdb.Buffer(100)
    for start in range(0, 60_000, 1000):
        names = np.arange(start, start + 1000)
        buf.extend(obs=names, next_obs=names + 1, stream=names)
        assert buf.stats()["streams"] <= 20_000
    begun = buf.stats()["episodes"]
    buf.add(obs=57_001, next_obs=0, stream=57_000)
    assert buf.stats()["episodes"] == begun
    buf.add(obs=8, next_obs=0, stream=7)
    assert buf.stats()["episodes"] == begun + 1


def test_a_resumed_run_forgets_the_same_streams(tmp_path):
    def go_on(buf, steps):
        for start in steps:
            names = np.arange(start, start + 700)
            buf.extend(obs=names, next_obs=names + 1, stream=names)

    def returns(buf):
        names = np.arange(0, 21_000, 211)
        begun = buf.stats()["episodes"]
        buf.extend(obs=names + 1, next_obs=names, stream=names)
        return buf.stats()["episodes"] - begun

    with rdb.Buffer(100, tmp_path / "a", save_on_close=False) as buf:
        go_on(buf, range(0, 11_200, 700))
        buf.checkpoint()
        go_on(buf, range(11_200, 21_000, 700))
        expected = returns(buf)
    with rdb.open(tmp_path / "a") as buf:
        go_on(buf, range(11_200, 21_000, 700))
        assert 0 < returns(buf) == expected < 100


def test_an_idle_stream_goes_on_with_its_episode():
    frames = np.random.default_rng(0).random((5000, 100), np.float32)
    buf = rdb.Buffer(10_000)
    buf.extend(obs=frames[:2], next_obs=frames[1:3], stream="slow")
    buf.extend(obs=frames[:-1], next_obs=frames[1:], stream="fast")
    buf.add(obs=frames[2], next_obs=frames[3], stream="slow")
    (slow,) = [episode for episode in buf.episodes() if episode.stream == "slow"]
    assert (buf.get(slow.ids)["obs"] == frames[:3]).all()


def test_the_streams_of_idle_partitions_let_go_of_their_frames():
    code = """
        from tests.buffer.test_memory import anonymous_bytes
        frames, buf = np.random.default_rng(0).random((2, 4, 8192)), rdb.Buffer(100)
        before = anonymous_bytes()
        for task in range(400):
            buf.extend(obs=frames[0], next_obs=frames[1], stream=range(4), partition=task)
        print(anonymous_bytes() - before - buf.stats()["memory_bytes"])
        begun = buf.stats()["episodes"]
        buf.add(obs=frames[1, 2], next_obs=frames[0, 0], stream=2, partition=0)
        print(buf.stats()["episodes"] - begun)
    """
    uncounted, begun = map(int, run_python(code).stdout.split())
    assert uncounted < 60 * MB  # Of the 200 MB that all streams' frames would take.
    assert begun == 0


def test_frame_stacks_stay_shared_when_each_stream_has_few_rows():
    rng, envs = np.random.default_rng(0), np.arange(400)
    buf, obs = rdb.Buffer(5000, fields={"obs": rdb.Field(stack_axis=0)}), rng.random((400, 4, 64))
    for _ in range(60):
        next_obs = np.concatenate([obs[:, 1:], rng.random((400, 1, 64))], 1)
        buf.extend(obs=obs, next_obs=next_obs, stream=envs)
        obs = next_obs
    assert buf.stats()["data_bytes"] < 1.6 * 5000 * 512
