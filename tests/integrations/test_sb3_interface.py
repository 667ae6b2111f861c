"""What scripts and subclasses use of the stock buffer besides an algorithm's `add` and `sample`."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from replaydb import Buffer
from replaydb.integrations.sb3 import ReplayBuffer
from tests.integrations.sb3_helpers import BOX, adapter, assert_same_samples, fill, tensors

TIMEOUT = "TimeLimit.truncated"
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def add_step(buffer, done, infos):
    zeros = np.zeros((len(done), 3), np.float32)
    buffer.add(zeros, zeros, zeros, np.ones(len(done)), np.array(done), infos)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("infos", [{}, {"lives": np.array([3]), "_lives": np.array([True])}, [], None])
def test_any_infos_will_do_when_time_limits_are_not_handled(n_envs, infos):
    ours = adapter(None, n_envs=n_envs, handle_timeout_termination=False)
    add_step(ours, [True] * n_envs, infos)
    assert ours.dones.tolist() == [[1] * n_envs]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("infos", "expected"),
    [
        ({TIMEOUT: True}, [1]),
        ({TIMEOUT: np.array([False, True])}, [0, 1]),
        ({TIMEOUT: np.array([True, True]), f"_{TIMEOUT}": np.array([True, False])}, [1, 0]),
        ({"final_info": {TIMEOUT: np.array([False, True])}}, [0, 1]),
        ({"final_info": np.array([None, {TIMEOUT: True}])}, [0, 1]),
    ],
)
def test_time_limits_are_read_from_gymnasium_s_infos(infos, expected):
    ours = adapter(None, n_envs=len(expected))
    add_step(ours, [True] * len(expected), infos)
    assert ours.timeouts.tolist() == [expected]


def test_infos_that_cannot_tell_a_time_limit_from_a_termination_are_not_trusted_in_silence(recwarn):
    ours = adapter(None, n_envs=2)
    add_step(ours, [False, False], {})
    assert not recwarn
    with pytest.warns(UserWarning, match="every done counts as a termination"):
        add_step(ours, [True, False], {})
    with pytest.raises(ValueError, match="one flag for each of 2"):
        add_step(ours, [True, False], {TIMEOUT: True})
    assert ours.dones.tolist() == [[0, 0], [1, 0]]


@pytest.mark.parametrize("handled", [True, False])
def test_a_time_limit_without_done_ends_an_n_step_return_as_in_the_stock_buffer(handled):
    options = {"n_steps": 3, "gamma": 0.5, "handle_timeout_termination": handled}
    pair = adapter(None, **options), buffers.NStepReplayBuffer(50, BOX, BOX, **options)
    for buffer in pair:
        for step in range(6):
            add_step(buffer, [False], [{TIMEOUT: step == 1}])
    ours, stock = (buffer._get_samples(np.arange(6)).rewards.tolist() for buffer in pair)
    assert ours == stock


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,), np.float64)])
@pytest.mark.parametrize("is_dict", [False, True])
def test_an_empty_buffer_has_the_stock_dtypes_and_can_be_declared_full(action_space, is_dict):
    box = spaces.Box(0, 9, (2, 3), np.int16)
    obs_space = spaces.Dict(box=box, mode=spaces.Discrete(2)) if is_dict else box
    kinds = ReplayBuffer, buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer
    ours, stock = (kind(8, obs_space, action_space, n_envs=2) for kind in kinds)
    for name in ARRAYS:
        found, expected = getattr(ours, name), getattr(stock, name)
        for key in expected if isinstance(expected, dict) else [...]:
            np.testing.assert_array_equal(found[key], expected[key][:0], strict=True)

    fill([ours, stock], 1)
    ours.full = False
    with pytest.warns(UserWarning, match="3 steps of zeros"):
        ours.full = stock.full = True
    assert_same_samples(ours, stock)
    with pytest.raises(ValueError, match="reset"):
        ours.full = False


@pytest.mark.parametrize("n_steps", [1, 3])
def test_chosen_steps_agree_with_the_stock_buffer_s(n_steps):
    options = {"n_steps": n_steps, "gamma": 0.5} if n_steps > 1 else {}
    stock = (buffers.NStepReplayBuffer if options else buffers.ReplayBuffer)(
        50, BOX, BOX, n_envs=2, **options
    )
    pair, batches = (adapter(None, n_envs=2, **options), stock), []
    fill(pair, 20)
    for buffer in pair:
        np.random.seed(0)
        batches.append(tensors(buffer._get_samples(np.arange(20))))
    torch.testing.assert_close(*batches)


def test_sample_goes_through_a_subclass_s_get_samples():
    class Unrewarded(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return super()._get_samples(batch_inds, env)._replace(rewards=None)

    ours = Unrewarded(10, BOX, BOX)
    fill([ours], 3)
    batch = ours.sample(50)
    assert (batch.rewards, len(batch.observations.unique(dim=0))) == (None, 3)


@pytest.mark.parametrize("partitions", [1, 2])
def test_chosen_steps_of_a_full_buffer_are_those_of_its_arrays(partitions, monkeypatch):
    ours = adapter(None, size=12, n_envs=2)
    fill([ours], 15)
    if partitions == 2:
        ours.open().extend(dict(ours.buffer.get(ours.buffer.ids()[:3])), partition="shown")
    steps, rewards = np.array([0, 5, -1, 2]), ours.rewards
    if partitions == 1:  # A batch must not cost a list of all rows.
        monkeypatch.delattr(Buffer, "ids")
    np.random.seed(0)
    found = ours._get_samples(steps).rewards.numpy().ravel()
    np.random.seed(0)
    assert found.tolist() == rewards[steps, np.random.randint(2, size=4)].tolist()
    with pytest.raises(IndexError):
        ours._get_samples(np.array([6]))


def test_a_subclass_that_keeps_values_by_position_is_told_when_positions_start_to_move(recwarn):
    class ByPosition(ReplayBuffer):
        def add(self, *step):
            positions.append(self.pos)
            super().add(*step)

    positions, ours = [], ByPosition(3, BOX, BOX)
    fill([ours], 3)
    assert (positions, recwarn.list) == ([0, 1, 2], [])
    with pytest.warns(UserWarning, match="pos stays 0"):
        fill([ours], 1)


def test_a_subclass_may_set_its_options_before_the_constructor():
    class Early(ReplayBuffer):
        def __init__(self, gamma):
            self.gamma = gamma
            super().__init__(10, BOX, BOX, gamma=self.gamma)

    assert Early(0.5).gamma == 0.5
