"""A replay buffer for Stable-Baselines3's DQN, SAC and TD3."""

from replaydb._extras import require

require("stable_baselines3", "sb3")

from replaydb.integrations.sb3._adapter import ReplayBuffer  # noqa: E402
from replaydb.integrations.sb3._convert import convert  # noqa: E402

__all__ = ["ReplayBuffer", "convert"]

# Saved models and buffers name the class by its module, so that must be the public one.
ReplayBuffer.__module__ = __name__
