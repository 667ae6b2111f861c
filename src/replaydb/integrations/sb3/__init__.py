"""Replay buffers for Stable-Baselines3's DQN, SAC and TD3."""

from replaydb._extras import require

require("stable_baselines3", "sb3")

from replaydb.integrations.sb3._adapter import ReplayBuffer  # noqa: E402
from replaydb.integrations.sb3._convert import convert  # noqa: E402
from replaydb.integrations.sb3._her import HerReplayBuffer  # noqa: E402

__all__ = ["HerReplayBuffer", "ReplayBuffer", "convert"]

# Saved models and buffers name a class by its module, so that must be the public one.
HerReplayBuffer.__module__ = ReplayBuffer.__module__ = __name__
