"""TorchRL's prioritized sampler, for `sampling`. It runs with the PyTorch that its sum tree was built for.

python -m benchmarks.torchrl_side ROWS
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torchrl.data import PrioritizedSampler

from benchmarks import sides
from benchmarks.contenders import Torchrl, filled, with_best_threads
from benchmarks.data import priorities, transitions
from benchmarks.harness import seconds


def sample_and_update(count: int) -> Callable[[], object]:
    buffer = filled(Torchrl, transitions(count), Path(), sampler=PrioritizedSampler(count, 0.6, 0.4)).buffer
    initial = torch.tensor(priorities(count), dtype=torch.float32)
    buffer.update_priority(torch.arange(count), initial)
    new = initial[:256].clone()
    return with_best_threads(lambda: buffer.update_priority(buffer.sample(256, True)[1]["index"], new))


if __name__ == "__main__":
    call = sample_and_update(int(sys.argv[1]))
    sides.serve(lambda count: seconds(call, count))
