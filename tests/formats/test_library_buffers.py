"""The buffers that Stable-Baselines3, Tianshou, cpprb and TorchRL save, written by those libraries."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from replaydb.formats import SourceWarning
from tests.formats.written.reading import check_partial_downloads, check_refused, endings, read
from tests.marks import needs_cpprb, needs_tianshou

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")


def step(t, envs):
    """Episodes terminate after 4 steps and are truncated after 3, by turns. Environments are out of phase."""
    env = np.arange(envs)
    age = (t + env) % 7
    obs = np.stack([np.full(envs, t + 1), env + 1], axis=1).astype("f4")
    after = obs + np.float32([1, 0]) + 0.5 * np.isin(age, (3, 6))[:, None].astype("f4")
    return {
        "obs": obs,
        "next_obs": after,
        "action": -obs,
        "reward": obs.sum(1),
        "ends": age == 3,
        "cut": age == 6,
    }


def check_steps(buf, times, envs, keys=("obs", "next_obs", "action", "reward"), pick=lambda own: own):
    """Each environment's steps are there in order, in whole episodes."""
    episodes = sorted(
        buf.episodes(), key=lambda own: pick(buf.get(own.ids[:1])["obs"]).ravel().tolist()[1::-1]
    )
    rows = buf.get(np.concatenate([own.ids for own in episodes]))
    given = {key: np.array([step(t, envs)[key][e] for e in range(envs) for t in times]) for key in step(0, 1)}
    for key in keys:
        assert_array_equal(pick(rows[key]) if "obs" in key else rows[key], given[key])
    is_last = given["ends"] | given["cut"] | (given["obs"][:, 0] == times[-1] + 1)
    assert_array_equal(np.cumsum([len(own) for own in episodes]) - 1, np.flatnonzero(is_last))
    assert_array_equal([own.terminated for own in episodes], given["ends"][is_last])


def save_sb3(path, kind, steps, envs, **options):
    from gymnasium import spaces
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common import buffers, save_util

    box, is_dict = spaces.Box(-99, 99, (2,)), kind != "ReplayBuffer"
    seen = spaces.Dict(x=box, image=spaces.Box(0, 255, (3, 40, 40), np.uint8)) if is_dict else box
    make = HerReplayBuffer if kind == "HerReplayBuffer" else getattr(buffers, kind)
    buffer = make(10 * envs, seen, box, device="cpu", n_envs=envs, **options)

    def observed(x):
        return {"x": x, "image": np.full((envs, 3, 40, 40), x[0, 0], "u1")} if is_dict else x

    for t in range(steps):
        own = step(t, envs)
        infos = [{"TimeLimit.truncated": bool(cut), "t": t} for cut in own["cut"]]
        done = own["ends"] | own["cut"]
        buffer.add(observed(own["obs"]), observed(own["next_obs"]), own["action"], own["reward"], done, infos)
    save_util.save_to_pkl(path, buffer)
    return path


@pytest.mark.parametrize(("steps", "envs"), [(6, 1), (10, 2), (23, 3)])
@pytest.mark.parametrize("kind", ["ReplayBuffer", "DictReplayBuffer", "HerReplayBuffer"])
def test_sb3(tmp_path, kind, steps, envs):
    options = {"env": None, "copy_info_dict": True} if kind == "HerReplayBuffer" else {}
    buf = read(save_sb3(tmp_path / "buffer.pkl", kind, steps, envs, **options), standard_names=True)
    check_steps(buf, range(steps)[-10:], envs, pick=lambda own: own if kind == "ReplayBuffer" else own["x"])
    assert buf.capacity == 10 * envs
    if options:
        rows = buf.get(buf.ids())
        assert_array_equal([info["t"] + 1 for info in rows["infos"]], rows["obs"]["image"][:, 0, 0, 0])


@pytest.mark.parametrize("steps", [6, 9, 10, 19, 23])
def test_sb3_with_optimize_memory_usage(tmp_path, steps):
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    with pytest.warns(SourceWarning, match="optimize_memory_usage"):
        buf = read(
            save_sb3(tmp_path / "buffer.pkl", "ReplayBuffer", steps, 2, **options), standard_names=True
        )
    rows, times = buf.get(buf.ids()), range(steps)[-9:]
    assert sorted(rows["obs"].tolist()) == [[t + 1, env] for t in times for env in (1, 2)]
    assert_array_equal(rows["action"], -rows["obs"])
    assert_array_equal(rows["next_obs"][~rows["done"]], rows["obs"][~rows["done"]] + [1, 0])


def test_sb3_files_that_cannot_be_read(tmp_path):
    source = save_sb3(tmp_path / "buffer.pkl", "DictReplayBuffer", 5, 1)
    check_partial_downloads(source, source)
    check_refused(save_sb3(source, "ReplayBuffer", 0, 1), "is empty")


def fill_tianshou(buffer, steps, envs):
    from tianshou.data import Batch

    for t in range(steps):
        own = step(t, envs)
        flags = {
            "terminated": own["ends"],
            "truncated": own["cut"],
            "info": {"name": np.array([f"t{t}"] * envs)},
        }
        batch = Batch(obs=own["obs"], obs_next=own["next_obs"], act=own["action"], rew=own["reward"], **flags)
        buffer.add(batch, np.arange(envs))
    return buffer


@pytest.mark.parametrize("how", ["hdf5", "twice", "pickle"])
@pytest.mark.parametrize(("steps", "envs"), [(6, 1), (23, 1), (6, 3), (10, 2), (23, 3)])
@needs_tianshou
def test_tianshou(tmp_path, steps, envs, how):
    from tianshou.data import PrioritizedVectorReplayBuffer, ReplayBuffer, VectorReplayBuffer

    vector = PrioritizedVectorReplayBuffer(30, 3, alpha=1, beta=1) if envs == 3 else VectorReplayBuffer(20, 2)
    buffer, path = fill_tianshou(vector if envs > 1 else ReplayBuffer(10), steps, envs), tmp_path / "buffer"
    buffer.save_hdf5(path)
    if how == "twice":  # Its counters are then NumPy's, which it saves in another way.
        type(buffer).load_hdf5(path).save_hdf5(path)
    elif how == "pickle":
        path.write_bytes(pickle.dumps(buffer))
    buf = read(path, standard_names=True)
    check_steps(buf, range(steps)[-10:], envs)
    rows = buf.get(buf.ids())
    assert list(rows["info"]["name"]) == [f"t{t - 1:.0f}" for t in rows["obs"][:, 0]]


@needs_tianshou
def test_tianshou_files_that_cannot_be_read(tmp_path):
    from tianshou.data import ReplayBuffer

    fill_tianshou(ReplayBuffer(10), 5, 1).save_hdf5(source := tmp_path / "buffer.hdf5")
    check_partial_downloads(source, source)
    ReplayBuffer(10).save_hdf5(source)
    check_refused(source, "is empty")


def save_cpprb(path, steps, envs=1, safe=True, **options):
    import cpprb

    fields = {"obs": {"shape": 2}, "act": {"shape": 2}, "rew": {}, "terminated": {}, "truncated": {}}
    fields |= {} if options else {"next_obs": {"shape": 2}}
    buffer = cpprb.ReplayBuffer(10 if envs == 1 else 200, fields, **options)
    for t in range(steps):
        own = step(t, envs)
        flags = {"terminated": own["ends"], "truncated": own["cut"]}
        buffer.add(obs=own["obs"], next_obs=own["next_obs"], act=own["action"], rew=own["reward"], **flags)
        if envs == 1 and (own["ends"] | own["cut"]):
            buffer.on_episode_end()
    buffer.save_transitions(path, safe=safe)
    return path


@pytest.mark.parametrize("steps", [6, 10, 13, 14, 23, 26])
@pytest.mark.parametrize("options", [{}, {"next_of": "obs"}, {"next_of": "obs", "safe": False}])
@needs_cpprb
def test_cpprb(tmp_path, steps, options):
    buf = read(save_cpprb(tmp_path / "saved.npz", steps, **options), standard_names=True)
    check_steps(buf, range(steps)[-10:], 1)


@needs_cpprb
def test_cpprb_is_not_taken_for_wrapped_because_a_state_recurs(tmp_path):
    import cpprb

    buffer = cpprb.ReplayBuffer(9, {"obs": {}, "act": {}, "next_obs": {}, "done": {}})
    buffer.add(obs=[0, 1, 0, 1], act=[0, 1, 2, 3], next_obs=[1, 2, 1, 0], done=[0, 1, 0, 0])
    buffer.save_transitions(tmp_path / "grid.npz")
    assert endings(read(tmp_path / "grid.npz")) == [(2, "terminated"), (2, "neither")]


@needs_cpprb
def test_cpprb_environments_that_take_turns(tmp_path):
    source = save_cpprb(tmp_path / "saved.npz", 40, envs=3)
    check_steps(read(source, standard_names=True, num_envs=3), range(40), 3)
    with pytest.warns(SourceWarning, match="interleaved"):
        check_steps(read(source, standard_names=True), range(40), 3)
    check_partial_downloads(source, source)
    check_refused(save_cpprb(source, 0), "is empty")


def rollout(times, envs):
    """Of shape [env, step]."""
    import torch
    from tensordict import TensorDict

    own = {key: torch.tensor(np.stack([step(t, envs)[key] for t in times], 1)) for key in step(0, 1)}
    flags = {"terminated": own["ends"], "truncated": own["cut"], "done": own["ends"] | own["cut"]}
    after = {key: value[..., None] for key, value in {**flags, "reward": own["reward"]}.items()}
    now = {key: torch.zeros_like(after[key]) for key in flags} | {
        "observation": own["obs"],
        "action": own["action"],
    }
    return TensorDict({**now, "next": {**after, "observation": own["next_obs"]}}, [envs, len(times)])


@pytest.mark.parametrize(("steps", "envs"), [(6, 1), (23, 1), (1, 3), (2, 3), (5, 2), (10, 2), (23, 3)])
@pytest.mark.parametrize("storage", ["LazyTensorStorage", "LazyMemmapStorage"])
def test_torchrl_dumps(tmp_path, storage, steps, envs):
    from torchrl import data

    make = data.ReplayBuffer if envs > 1 else data.TensorDictReplayBuffer
    buffer = make(storage=getattr(data, storage)(10 * envs, ndim=min(envs, 2)))
    for t in range(steps):
        buffer.extend(rollout([t], envs) if envs > 1 else rollout([t], 1)[0])
    buffer.dumps(tmp_path)
    check_steps(read(tmp_path, standard_names=True), range(steps)[-10:], envs)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("how", ["to_h5", "memmap", "items"])
def test_torchrl_rollouts(tmp_path, how, envs):
    from torchrl import data

    steps, path = rollout(range(9), envs), tmp_path / "rollout"
    if how == "items":
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(20))
        buffer.extend(steps)
        buffer.dumps(path)
    else:
        getattr(steps.squeeze(0), how)(path)
    check_steps(read(path, standard_names=True), range(9), envs)


@pytest.mark.parametrize("steps", [1, 6, 10, 13])
def test_torchrl_items_that_each_hold_a_step_of_every_environment(tmp_path, steps):
    from torchrl import data

    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(10))
    for t in range(steps):
        buffer.add(rollout([t], 2)[:, 0])
    buffer.dumps(tmp_path)
    check_steps(read(tmp_path, standard_names=True), range(steps)[-10:], 2)


def test_torchrl_unwritten_slots_do_not_tell_which_axis_is_the_step(tmp_path):
    from torchrl import data

    stale = rollout(range(20), 9).transpose(0, 1).contiguous()
    buffer = data.ReplayBuffer(storage=data.TensorStorage(stale))
    buffer.empty()
    buffer.extend(rollout(range(9), 1))
    buffer.dumps(tmp_path)
    check_steps(read(tmp_path, standard_names=True), range(9), 1)


def test_torchrl_with_other_values_and_files_that_cannot_be_read(tmp_path):
    import torch
    from torchrl import data

    steps = rollout(range(7), 1)[0]
    steps["odd: key"] = torch.arange(7, dtype=torch.bfloat16)
    steps["task"] = "lift"
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(10))
    buffer.extend(steps)
    buffer.dumps(source := tmp_path / "dump")
    buf = read(source)
    assert list(buf.get(buf.ids())["task"]) == ["lift"] * 7
    assert endings(buf) == [(4, "terminated"), (3, "truncated")]
    assert_array_equal(buf.get(buf.ids())["odd: key"], range(7))
    steps.memmap(tmp_path / "rollout")
    assert read(tmp_path / "rollout").meta["metadata"] == {"task": "lift"}
    for name in ("next/reward.memmap", "next/meta.json", "storage_metadata.json"):
        check_partial_downloads(source, source / "storage" / name)
    buffer = data.ReplayBuffer(
        storage=data.LazyTensorStorage(10), checkpointer=data.FlatStorageCheckpointer()
    )
    buffer.extend(rollout(range(7), 1)[0])
    buffer.dumps(source := tmp_path / "flat")
    check_refused(source, "FlatStorageCheckpointer")


def test_torchrl_buffers_of_plain_dicts(tmp_path):
    import torch
    from torchrl import data

    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(4))
    for t in range(6):
        buffer.add({"obs": {"x": torch.tensor([t])}, "reward": torch.tensor(t), "done": torch.tensor(t == 3)})
    buffer.dumps(tmp_path)
    buf = read(tmp_path)
    assert endings(buf) == [(2, "terminated"), (2, "neither")]
    assert_array_equal(buf.get(buf.ids())["obs"]["x"][:, 0], [2, 3, 4, 5])


@needs_tianshou
def test_reading_imports_none_of_the_libraries(tmp_path):
    from tianshou.data import VectorReplayBuffer

    save_sb3(tmp_path / "sb3.pkl", "ReplayBuffer", 9, 1)
    fill_tianshou(VectorReplayBuffer(20, 2), 9, 2).save_hdf5(tmp_path / "tianshou.h5")
    rollout(range(9), 2).memmap(tmp_path / "torchrl")
    code = "import sys, replaydb; [*map(replaydb.import_from, sys.argv[1:])]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, *tmp_path.iterdir()], text=True).split()
    assert not {"torch", "gymnasium", "tianshou", "stable_baselines3", "tensordict"} & set(loaded)
