"""Batched tensor environments, and the DeviceBuffer as a target."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.integrations.gymnasium import Record, RecordVector
from replaydb.integrations.torch import DeviceBuffer
from tests.integrations.gymnasium_support import AutoresetMode, mode_options, transformed
from tests.integrations.simulators import ENVS, Counters, Direct, ManagerBased, ManiSkillBase, ManiSkillVector

SIMULATORS = {
    "isaac 3 direct": lambda device: (Direct(device, True), "info"),
    "isaac 3 manager": lambda device: (gym.wrappers.OrderEnforcing(ManagerBased(device, True)), "info"),
    "isaac 2 direct": lambda device: (Direct(device, copies=False), "compute"),
    "isaac 2 manager": lambda device: (ManagerBased(device), "compute"),
    "maniskill": lambda device: (ManiSkillVector(ManiSkillBase(device)), "info"),
}


@pytest.fixture(params=["host", "device"])
def target(request, tmp_path):
    """A buffer, and a call that gives its rows as an ordinary one."""
    if request.param == "host":
        buf = rdb.Buffer(999)
        yield buf, lambda: buf
        return

    def saved():
        buf.checkpoint()
        return rdb.open(tmp_path, readonly=True)

    with DeviceBuffer(999, tmp_path, num_envs=ENVS) as buf:
        yield buf, saved


def step(envs, times, device="cpu"):
    return [envs.step(torch.full((ENVS, 1), 5.0, device=device)) for _ in range(times)][-1]


def episodes(buf, stream):
    """Each as its observations, and the last next one."""
    batches = [buf.get(episode.ids) for episode in buf.episodes() if episode.stream == stream]
    return [[*b["obs/policy"][:, 0].tolist(), b["next_obs/policy"][-1, 0]] for b in batches]


@pytest.mark.parametrize("name", SIMULATORS)
def test_an_ending_step_has_its_final_observation(name, target):
    (buf, saved), (env, source) = target, SIMULATORS[name]("cpu")
    envs = RecordVector(env, buf, final_obs=source)
    envs.reset()
    step(envs, 7)
    envs.close()
    host = saved()
    assert episodes(host, 0) == [[0, 1, 2], [100, 101, 102], [200, 201, 202], [300, 301]]
    assert episodes(host, 2) == [[0, 1, 2, 3, 4], [100, 101, 102, 103]]
    rows = host.get(host.ids())
    assert_array_equal(rows["next_obs/policy"], rows["obs/policy"] + 1)
    assert rows["action"].tolist() == [[5]] * 21 and rows["reward"].tolist() == [5] * 21
    assert (rows["terminated"].sum(), rows["truncated"].sum()) == (3, 3)
    if "isaac" in name:
        assert_array_equal(rows["next_obs/camera"], (rows["obs/policy"] % 100 + 1).astype("u1"), strict=True)
        assert envs.unwrapped is env.unwrapped and env.unwrapped.is_closed
        assert "_reset_idx" not in vars(env.unwrapped)


@pytest.mark.parametrize("name", [*SIMULATORS, "repeat", "disabled", "next step", "no final"])
def test_nothing_is_read_back_from_the_device(name):
    """A tensor on the meta device has no values, so any look at one raises."""
    if name in SIMULATORS:
        env, source = SIMULATORS[name]("meta")
    elif name in ("repeat", "disabled"):
        env, source = (Direct if name == "repeat" else ManiSkillBase)("meta"), "repeat"
    else:
        env, source = (
            plain(AutoresetMode.NEXT_STEP if name == "next step" else AutoresetMode.SAME_STEP),
            "info",
        )
        Counters.__init__(env, "meta")
    buf = DeviceBuffer(99, num_envs=ENVS, device="meta")
    envs = RecordVector(env, buf, final_obs=source)
    envs.reset()
    step(envs, 2, "meta")
    envs.reset(options={"env_idx": torch.arange(1, device="meta")})
    step(envs, 1, "meta")
    following = buf.sample(4)["next_obs"]["policy"]
    assert following.is_meta and following.shape == (4, 1)


def plain(mode):
    """Of no known library, and without final observations."""

    class Plain(Counters):
        reset, step = ManiSkillBase.reset, ManiSkillBase.step

    Plain.metadata = {"autoreset_mode": mode}
    return Plain()


def test_a_missing_final_observation_is_an_error(target):
    envs = RecordVector(plain(AutoresetMode.SAME_STEP), target[0])
    envs.reset()
    step(envs, 1)
    with pytest.raises(ValueError, match='no "final_obs"'):
        step(envs, 1)
    assert len(target[0]) == ENVS


def test_repeat_stores_the_ending_steps_own_observation(target):
    envs = RecordVector(Direct(), target[0], final_obs="repeat")
    envs.reset(options={"reset_mask": np.array([True, False, False])})  # Isaac Lab ignores it.
    step(envs, 3)
    envs.reset(options={"reset_mask": np.array([True, False, False])})
    step(envs, 1)
    assert episodes(target[1](), 0) == [[0, 1, 1], [100, 101], [200, 201]]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: ManiSkillVector(env, auto_reset=False)])
def test_maniskill_without_autoreset_and_with_partial_resets(wrap, target):
    envs = RecordVector(wrap(ManiSkillBase()), target[0])
    envs.reset()
    step(envs, 2)
    envs.reset(options={"env_idx": torch.tensor([0, 2])})
    envs.reset(options={"env_idx": []})
    step(envs, 1)
    host = target[1]()
    assert episodes(host, 0) == episodes(host, 2) == [[0, 1, 2], [100, 101]]
    assert episodes(host, 1) == [[0, 1, 2, 3]]
    assert host.stats()["cuts"] == 0


def test_tensors_go_under_other_names_with_the_ending_steps_info():
    buf = rdb.Buffer(99)
    obs = {"policy": np.float32([0])}
    buf.add(
        observations=obs, actions=obs["policy"], rewards=0.0, next_observations=obs, dones=True, success=False
    )
    envs = RecordVector(ManiSkillVector(ManiSkillBase()), buf)
    envs.reset()
    step(envs, 2)
    rows = buf.get(buf.ids()[1:])
    assert rows["next_observations/policy"][:, 0].tolist() == [1, 1, 1, 2, 2, 2]
    assert rows["success"].tolist() == rows["dones"].tolist() == [0, 0, 0, 1, 0, 0]


def test_isaac_lab_says_when_a_final_observation_cannot_be_right():
    buf = rdb.Buffer(99)
    with pytest.raises(ValueError, match=r'unknown\. Pass final_obs="compute"'):
        RecordVector(Direct(), buf)
    with pytest.raises(ValueError, match="compute_final_obs = True"):
        RecordVector(Direct(compute_final_obs=False), buf)
    with pytest.warns(RuntimeWarning, match="one step old: policy/count"):
        RecordVector(ManagerBased("cpu", True, history_length=3), buf)
    with pytest.raises(ValueError, match="add a step to the history of policy/count"):
        RecordVector(ManagerBased(history_length=3, has_update_history=False), buf, final_obs="compute")

    envs = RecordVector(Direct("cpu", True, copies=False), buf)
    envs.reset()
    for _ in range(2):
        with pytest.raises(ValueError, match="shares memory"):
            step(envs, 2)

    def doubled(obs):
        return {key: 2 * value for key, value in obs.items()}

    envs = RecordVector(transformed(Direct("cpu", True), doubled), buf)
    envs.reset()
    with pytest.warns(RuntimeWarning, match="A wrapper changes the observations"):
        step(envs, 2)


def test_final_observations_that_a_wrapper_has_missed_are_refused(target):
    class Widens(gym.vector.VectorWrapper):
        def reset(self, **options):
            return {"policy": self.env.reset()[0]["policy"].repeat(1, 2)}, {}

        def step(self, actions):
            obs, *rest = self.env.step(actions)
            return {"policy": obs["policy"].repeat(1, 2)}, *rest

    envs = RecordVector(Widens(ManiSkillVector(ManiSkillBase())), target[0])
    envs.reset()
    with pytest.raises(ValueError, match="inside the wrapper that changes them"):
        step(envs, 2)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_numpy_environments_give_a_device_buffer_the_same_rows(mode, tmp_path):
    host, device = rdb.Buffer(999), DeviceBuffer(999, tmp_path, num_envs=ENVS)
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", mode_options(mode), max_episode_steps=15)
    envs = RecordVector(RecordVector(envs, host), device)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for number in range(50):
        ended = np.logical_or(*envs.step(envs.action_space.sample())[2:4])
        if number == 20 or (mode is AutoresetMode.DISABLED and ended.any()):
            envs.reset(options={"reset_mask": ended | (np.arange(ENVS) == 0)})
    device.close()
    assert_same_rows(rdb.open(tmp_path), host)


def test_a_single_environment_gives_a_device_buffer_the_same_rows(tmp_path):
    host, device = rdb.Buffer(99), DeviceBuffer(99, tmp_path, num_envs=1)
    env = Record(Record(gym.make("Blackjack-v1"), host), device)
    for seed in range(10):
        env.reset(seed=seed)
        env.step(1)
    device.close()
    assert_same_rows(rdb.open(tmp_path), host)


def assert_same_rows(found, expected):
    assert found.fields == expected.fields
    assert sorted(map(len, found.episodes())) == sorted(map(len, expected.episodes()))
    for name in expected.fields:
        assert_array_equal(found.get(found.ids())[name], expected.get(expected.ids())[name], strict=True)


def test_misuse_is_refused():
    from replaydb.integrations import jax

    buf = rdb.Buffer(9)
    with pytest.raises(TypeError, match="Use RecordVector"):
        Record(Direct(), buf)
    with pytest.raises(TypeError, match="JAX DeviceBuffer"):
        RecordVector(ManiSkillBase(), jax.DeviceBuffer(9, num_envs=ENVS))
    with pytest.raises(TypeError, match="not to str"):
        RecordVector(ManiSkillBase(), "replay")
    with pytest.raises(ValueError, match="num_envs=3"):
        RecordVector(ManiSkillBase(), DeviceBuffer(9, num_envs=2))
    with pytest.raises(ValueError, match="no streams or partitions"):
        RecordVector(ManiSkillBase(), DeviceBuffer(9, num_envs=ENVS), partition="demo")
    with pytest.raises(ValueError, match="is for Isaac Lab"):
        RecordVector(ManiSkillBase(), buf, final_obs="compute")
    with pytest.raises(ValueError, match="not True"):
        RecordVector(ManiSkillBase(), buf, final_obs=True)
    with pytest.raises(ValueError, match="does not say when it resets"):
        RecordVector(plain(None), buf)
    envs = RecordVector(ManiSkillBase(), buf)
    envs.reset()
    with pytest.raises(ValueError, match="each of the 3 environments"):
        envs.step(None)
    assert len(buf) == 0
