"""The TorchRL adapter under TorchRL's collectors and trainers."""

import multiprocessing
from functools import partial

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.trainers.algorithms import DQNTrainer, SACTrainer, TD3Trainer
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

import replaydb as rdb
from replaydb.integrations.torchrl import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental", "ignore::FutureWarning")


def pendulum():
    return TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(10))


def critic():
    return ValueOperator(MLP(4, 1, num_cells=[16]), in_keys=["observation", "action"])


def sac():
    network = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
    )
    return (
        SACTrainer,
        SerialEnv(2, pendulum),
        actor,
        objectives.SACLoss(actor, critic(), target_entropy=-1),
        {},
    )


def td3():
    actor = TensorDictModule(nn.Sequential(MLP(3, 1, num_cells=[16]), nn.Tanh()), ["observation"], ["action"])
    loss = objectives.TD3Loss(actor, critic(), bounds=(-1, 1))
    parts = (loss.actor_network_params, loss.qvalue_network_params)
    stepper = TD3OptimizationStepper(*(torch.optim.Adam(list(part.values(True, True))) for part in parts))
    return TD3Trainer, pendulum(), actor, loss, {"optimization_stepper": stepper, "optimizer": None}


def dqn(width=16, annealing=100):
    env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter())
    values = QValueActor(MLP(4, 2, num_cells=[width, width]), spec=env.action_spec)
    greedy = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=annealing)
    loss = objectives.DQNLoss(values, action_space=env.action_spec, delay_value=True)
    return DQNTrainer, env, TensorDictSequential(values, greedy), loss, {"greedy_module": greedy}


def trainer_for(agent, buffer, frames=120, **options):
    kind, env, policy, loss, more = agent
    collector = Collector(env, policy, frames_per_batch=24, total_frames=frames, init_random_frames=24)
    defaults = {"optim_steps_per_batch": 3, "progress_bar": False, "enable_logging": False, "frame_skip": 1}
    return kind(
        collector=collector,
        total_frames=frames,
        loss_module=loss,
        target_net_updater=objectives.SoftUpdate(loss, tau=0.02),
        replay_buffer=buffer,
        **defaults | {"optimizer": torch.optim.Adam(loss.parameters())} | more | options,
    )


@pytest.mark.parametrize("agent", [sac, td3, dqn])
def test_a_trainer_learns_from_prioritized_returns_and_restores_its_buffer(agent, tmp_path):
    def make(name):
        buffer = TensorDictPrioritizedReplayBuffer(
            capacity=100, alpha=0.6, beta=0.4, batch_size=16, view=rdb.NStep(3, 0.99), path=tmp_path / name
        )
        return trainer_for(agent(), buffer, checkpoint=Checkpoint(), save_trainer_file=tmp_path / "saved")

    torch.manual_seed(0)
    trainer = make("first")
    before = [parameter.clone() for parameter in trainer.loss_module.parameters()]
    trainer.train()
    assert not any(map(torch.equal, before, trainer.loss_module.parameters()))
    buffer = trainer.replay_buffer
    assert (len(buffer), buffer.write_count, buffer.buffer.stats()["cuts"]) == (100, 120, 0)
    assert buffer.sample()["steps_to_next_obs"].max() == 3
    priorities = buffer.buffer.priorities(buffer.buffer.ids())
    assert len(set(priorities)) > 30

    restored = make("second").load_from_file(tmp_path / "saved").replay_buffer
    assert (restored[:] == buffer[:]).all() and restored.write_count == 120
    assert (restored.buffer.priorities(restored.buffer.ids()) == priorities).all()
    buffer.close()
    restored.close()


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_writes_whole_episodes_of_each_environment(extend_buffer):
    buffer = TensorDictReplayBuffer(capacity=100)
    options = {"frames_per_batch": 8, "total_frames": 40, "extend_buffer": extend_buffer}
    for _ in Collector(SerialEnv(2, pendulum), replay_buffer=buffer, **options):
        pass
    assert [len(episode) for episode in buffer.buffer.episodes()] == [10] * 4


def test_a_collector_in_another_process_writes_to_the_store(tmp_path):
    buffer = TensorDictReplayBuffer(capacity=100, path=tmp_path, checkpoint_every=10)
    options = {"frames_per_batch": 8, "total_frames": 24, "init_random_frames": 8}
    collector = MultiSyncCollector([partial(GymEnv, "Pendulum-v1")], replay_buffer=buffer, **options)
    try:
        assert [(len(buffer), len(buffer.sample(4))) for _ in collector] == [(8, 4), (16, 4), (24, 4)]
    finally:
        collector.shutdown()
    assert [len(episode) for episode in buffer.buffer.episodes()] == [24]
    assert buffer.buffer.checkpoints[-1].rows == 16
    buffer.close()


def test_a_forked_process_adds_and_counts_but_does_not_sample():
    buffer = TensorDictPrioritizedReplayBuffer(capacity=8, alpha=0.6, beta=0.4, batch_size=2).share()
    buffer.extend(data := pendulum().rollout(5))
    buffer.empty()
    worker = multiprocessing.get_context("fork").Process(target=add_twice, args=(buffer, data))
    worker.start()
    assert buffer.wait_until_sampleable(timeout=100)
    worker.join()
    assert (worker.exitcode, len(buffer), buffer.write_count) == (0, 8, 10)
    buffer.close()


def add_twice(buffer, data):
    for count in (0, 5):
        assert buffer.write_count == len(buffer) == count
        buffer.extend(data.clone())
    assert (buffer.write_count, len(buffer)) == (10, 8)
    with pytest.raises(rdb.StateError, match="Only the process that made"):
        buffer.sample()
