"""Stacked and compressed frames read back exactly, and cost little."""

import tempfile
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import replaydb as rdb
from tests.buffer.support import TINY, assert_same, column, disk_bytes, examples, tuned

STACKED = {"obs": rdb.Field(stack_axis=0)}


def add_episode(buf, frames, size, padding, **last_flags):
    """Adds the steps between consecutive frames, as a frame-stacking wrapper would show them."""
    padded = [padding] * (size - 1) + list(frames)
    for t in range(len(frames) - 1):
        flags = {name: flag and t == len(frames) - 2 for name, flag in last_flags.items()}
        buf.add(obs=np.stack(padded[t : t + size]), next_obs=np.stack(padded[t + 1 : t + 1 + size]), **flags)


@pytest.mark.parametrize("shape", [(), (40, 40)])
def test_zero_padded_stacks_do_not_leak_across_a_truncation(shape):
    buf = rdb.Buffer(10, fields=STACKED)
    for numbers, truncated in [([5, 6, 7], True), ([50, 51], False)]:
        add_episode(buf, [np.full(shape, n) for n in numbers], 2, np.zeros(shape, int), truncated=truncated)
    for name, stacks in [("obs", [[0, 5], [5, 6], [0, 50]]), ("next_obs", [[5, 6], [6, 7], [50, 51]])]:
        assert_same(buf.get(buf.ids())[name], np.multiply.outer(stacks, np.ones(shape, int)))


def test_a_stacked_episode_has_one_row_a_step_and_one_terminal():
    buf, frames = rdb.Buffer(100, fields=STACKED), [np.full((20, 20), t) for t in range(7)]
    add_episode(buf, frames, 4, frames[0], terminated=True)
    assert column(buf, "terminated") == [False] * 5 + [True]


def next_frame(rng, frame):
    """The same frame, a slightly changed one, a blank one, or noise with every bit pattern."""
    raw = np.frombuffer(frame.tobytes(), np.uint8)
    noise = rng.integers(2 if frame.dtype == bool else 256, size=raw.size, dtype=np.uint8)
    change = rng.choice([0, 0.002, 0.02, 0.02, 0.3, 1, -1])
    raw = np.where(rng.random(raw.size) < change, noise, raw) if change >= 0 else np.zeros_like(raw)
    return raw.view(frame.dtype).reshape(frame.shape)


@examples(100)
@given(
    shape=st.sampled_from([(), (1,), (7,), (9, 7), (16, 16), (13, 11, 3), (1, 40, 33)]),
    dtype=st.sampled_from(["uint8", "bool", "int16", "float16", "float32", "float64"]),
    size=st.sampled_from([1, 2, 3, 4, 9]),
    axis=st.integers(-4, 3),
    layout=st.sampled_from(["stacked", "joined", "undeclared"]),
    compress=st.sampled_from([False, True, "small"]),
    with_next=st.booleans(),
    streams=st.sampled_from([1, 2, 17]),
    capacity=st.sampled_from([None, 3, 25]),
    sizes=st.sampled_from([TINY, {"MAX_BLOCK_BYTES": 16384, "SPILL_BYTES": 32768}, {}]),
    events=st.lists(st.sampled_from(["steps", "zeros", "repeat", "noise", "lie", "reopen"]), max_size=12),
    seed=st.integers(0, 2**32),
)
def test_any_sequence_of_frames_resets_and_paddings_reads_back_exactly(
    shape, dtype, size, axis, layout, compress, with_next, streams, capacity, sizes, events, seed
):
    rng, blank = np.random.default_rng(seed), np.zeros(shape, dtype)
    joined = layout == "joined" and shape != ()
    rank = len(shape) + (not joined)
    axis = axis % rank - (rank if axis < 0 else 0)
    declared = {} if layout == "undeclared" else {"stack_axis": axis, "stack_size": size if joined else None}
    stacks, written = [[blank] * size for _ in range(streams)], []

    def observe(stream):
        return (np.concatenate if joined else np.stack)(stacks[stream], axis)

    def step(stream):
        obs = observe(stream)
        stacks[stream] = [*stacks[stream][1:], next_frame(rng, stacks[stream][-1])]
        written.append({"obs": obs} | ({"next_obs": observe(stream)} if with_next else {}))
        return written[-1]

    def gathered(rows):
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    with tuned(sizes), tempfile.TemporaryDirectory() as path:
        buf = rdb.Buffer(capacity, path, fields={"obs": rdb.Field(compress=compress, **declared)})
        for event in ["steps", *events, "reopen"]:
            stream, frame = int(rng.integers(streams)), next_frame(rng, blank)
            if event == "steps":
                order = rng.integers(streams, size=rng.integers(1, 30))
                buf.extend(gathered([step(s) for s in order]), stream=order)
            elif event == "reopen":
                buf.close()
                buf = rdb.open(path)
            elif event == "lie":
                stacks[stream][rng.integers(size)] = next_frame(rng, stacks[stream][0])
            else:
                padding = {"zeros": blank, "repeat": frame, "noise": next_frame(rng, frame)}[event]
                stacks[stream] = [padding] * (size - 1) + [frame]
            buf.add(step(stream), stream=stream)
            assert_same(buf.get(buf.ids()), gathered(written[-(capacity or len(written)) :]))
        buf.close()


def test_values_that_are_equal_but_not_identical_are_both_kept():
    obs = np.zeros((2, 2, 500), np.float32)
    obs[1] = -0.0
    buf = rdb.Buffer(5, fields={"obs": rdb.Field(stack_axis=0, compress=True)})
    buf.extend(obs=obs, next_obs=obs)
    assert_same(buf.get([0, 1]), {"obs": obs, "next_obs": obs})


def stored_bytes_per_row(buf, path):
    buf.checkpoint()
    return max(buf.stats()["data_bytes"], disk_bytes(path)) / len(buf)


def test_random_rgb_stacks_cost_one_frame_a_step(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 501, 84, 84, 3), dtype=np.uint8)
    with rdb.Buffer(None, tmp_path, fields=STACKED) as buf:
        for episode in frames:
            add_episode(buf, episode, 3, episode[0], truncated=True)
        assert stored_bytes_per_row(buf, tmp_path) <= 1.05 * 21_168
    with rdb.open(tmp_path) as buf:
        for batch in buf.epoch(100):
            episode, step = np.divmod(batch.ids[:, None], 500)
            assert_same(batch["obs"], frames[episode, np.maximum(step + np.arange(-2, 1), 0)])
            assert_same(batch["next_obs"], frames[episode, np.maximum(step + np.arange(-1, 2), 0)])


@pytest.mark.parametrize("streams", [1, 8])
def test_a_large_next_obs_is_stored_once_unasked(streams, tmp_path):
    values = np.random.default_rng(0).random((101, streams, 500))
    with rdb.Buffer(None, tmp_path) as buf:
        for t in range(100):
            buf.extend(obs=values[t], next_obs=values[t + 1], stream=np.arange(streams))
        assert stored_bytes_per_row(buf, tmp_path) < 1.2 * 4000


@pytest.mark.parametrize("compress", [True, "small"])
def test_noise_costs_at_most_two_percent_more_when_compressed(compress, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(300, 84, 84), dtype=np.uint8)
    with rdb.Buffer(None, tmp_path, fields={"obs": rdb.Field(compress=compress)}) as buf:
        buf.extend(obs=noise)
        assert stored_bytes_per_row(buf, tmp_path) <= 1.02 * 84 * 84
        assert_same(buf.get(buf.ids())["obs"], noise)


def test_depth_maps_shrink(tmp_path):
    y, x = np.mgrid[:64, :64]
    depth = np.array([np.minimum(np.hypot(x - t / 3, y - 30), 20 + t / 7) for t in range(100)], np.float32)
    with rdb.Buffer(None, tmp_path, fields={"depth": rdb.Field(compress=True)}) as buf:
        buf.extend(depth=depth)
        assert stored_bytes_per_row(buf, tmp_path) < 0.5 * depth[0].nbytes
        assert_same(buf.get(buf.ids())["depth"], depth)


@pytest.fixture(scope="module")
def pong():
    ale_py, gym = pytest.importorskip("ale_py"), pytest.importorskip("gymnasium")

    gym.register_envs(ale_py)
    with gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1)) as env:
        frames = [env.reset(seed=0)[0]]
        frames += [env.step(action)[0] for action in np.random.default_rng(0).integers(6, size=600)]
    return np.array(frames)


@pytest.mark.parametrize(("compress", "limit"), [(True, 1000), ("small", 400)])
def test_a_real_atari_step_takes_a_few_hundred_bytes(pong, compress, limit, tmp_path):
    with rdb.Buffer(None, tmp_path, fields={"obs": rdb.Field(stack_axis=0, compress=compress)}) as buf:
        add_episode(buf, pong, 4, pong[0], truncated=True)
        assert stored_bytes_per_row(buf, tmp_path) <= limit
    with rdb.open(tmp_path) as buf:
        batch = buf.get(buf.ids())
    assert_same(batch["obs"], pong[np.maximum(batch.ids[:, None] + np.arange(-3, 1), 0)])
    assert_same(batch["next_obs"], pong[np.maximum(batch.ids[:, None] + np.arange(-2, 2), 0)])


@pytest.mark.parametrize("compress", [False, True, "small"])
def test_still_frames_and_idle_streams_outlive_eviction_without_holding_its_bytes(compress, tmp_path):
    rng, written = np.random.default_rng(0), deque(maxlen=50)
    stacks = rng.integers(256, size=(4, 1, 24, 24), dtype=np.uint8).repeat(3, axis=1)
    with (
        tuned({"MAX_BLOCK_BYTES": 16384, "SPILL_BYTES": 1 << 18, "MIN_SEGMENT_BYTES": 1 << 18}),
        rdb.Buffer(50, tmp_path, fields={"obs": rdb.Field(stack_axis=0, compress=compress)}, keep=1) as buf,
    ):
        # Stream 0 never changes, 1 changes a little, 2 is noise, and 3 lies idle between two steps.
        for step, stream in enumerate(np.r_[3, rng.choice(3, 6000), 3]):
            obs, frame = stacks[stream].copy(), stacks[stream, -1].copy()
            changed = [0, 2, frame.size, 2][stream]
            frame.flat[rng.permutation(frame.size)[:changed]] = rng.integers(256, size=changed)
            stacks[stream] = [*obs[1:], frame]
            written.append((obs, stacks[stream].copy()))
            buf.add(obs=obs, next_obs=stacks[stream], stream=stream)
            if step % 45 == 0:
                batch = buf.get(buf.ids())
                assert_same(np.stack([batch["obs"], batch["next_obs"]], axis=1), np.array(written))
        assert buf.stats()["cuts"] == 0
        assert buf.stats()["data_bytes"] < 2000 * frame.nbytes * 0.75
    with rdb.open(tmp_path) as buf:
        assert_same(buf.get(buf.ids())["obs"], np.array(written)[:, 0])
