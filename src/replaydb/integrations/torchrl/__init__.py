"""Replay buffers for TorchRL's trainers and collectors."""

from replaydb._extras import require

require("torchrl", "torchrl")

from replaydb.integrations.torchrl._buffers import (  # noqa: E402
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

__all__ = ["TensorDictPrioritizedReplayBuffer", "TensorDictReplayBuffer"]

# Pickles name a class by its module, so that must be the public one.
TensorDictPrioritizedReplayBuffer.__module__ = TensorDictReplayBuffer.__module__ = __name__
