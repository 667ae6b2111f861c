"""Both device buffers behind one face, in NumPy, so that one test serves each."""

import jax
import numpy as np
import torch

from replaydb.batch import VIEW_ATTRIBUTES, flattened
from replaydb.integrations import jax as for_jax
from replaydb.integrations import torch as for_torch


def as_arrays(batch, convert=np.asarray):
    found = {name: value for name, value in flattened(dict(batch)) if not isinstance(value, dict)}
    for name in ("ids", "weights", "probabilities", *VIEW_ATTRIBUTES):
        if name != "attrs" and getattr(batch, name) is not None:
            found[f".{name}"] = getattr(batch, name)
    return {name: convert(value) for name, value in found.items()}


class Torch:
    device = "cpu"

    def __init__(self, example, *args, skips=False, **options):
        self.buf = for_torch.DeviceBuffer(*args, device=self.device, seed=0, **options)

    def tensors(self, tree):
        return jax.tree.map(lambda value: torch.as_tensor(np.asarray(value), device=self.device), tree)

    def extend(self, rows, **options):
        self.buf.extend(self.tensors(rows), **self.tensors(options))

    def sample(self, size, **options):
        return as_arrays(self.buf.sample(size, **options), lambda value: value.cpu().numpy())

    def get(self, ids, view=None):
        return as_arrays(self.buf.get(self.tensors(ids), view=view), lambda value: value.cpu().numpy())

    def priorities(self, ids):
        return self.buf.priorities(self.tensors(ids)).cpu().numpy()

    def update_priorities(self, ids, priorities):
        self.buf.update_priorities(*self.tensors((ids, priorities)))

    def close(self):
        self.buf.close(save=False)

    def __getattr__(self, name):
        return getattr(self.buf, name)


class TorchAsOnAGpu(Torch):
    """On the CPU, but with the counters as tensors."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.buf._arrays.is_host = False


class Cuda(Torch):
    device = "cuda"


class Jax:
    def __init__(self, example, *args, skips=False, **options):
        self.buf = for_jax.DeviceBuffer(*args, **options)
        try:
            self.state, self.draws = self.buf.init(example, skips=skips), {"count": 0}
        except BaseException:
            self.buf.close()
            raise
        self.buf.track(draws=self.draws)

    def extend(self, rows, **options):
        self.state = self.buf.extend(self.state, rows, **options)

    def end_episode(self, *envs):
        self.state = self.buf.end_episode(self.state, *envs)

    def update_priorities(self, ids, priorities):
        self.state = self.buf.update_priorities(self.state, ids, priorities)

    def sample(self, size, **options):
        self.draws["count"] += 1
        return as_arrays(self.buf.sample(self.state, jax.random.key(self.draws["count"]), size, **options))

    def get(self, ids, view=None):
        return as_arrays(self.buf.get(self.state, ids, view=view))

    def priorities(self, ids):
        return np.asarray(self.buf.priorities(self.state, ids))

    def close(self):
        self.buf.close()

    def __getattr__(self, name):
        return lambda *args, **options: getattr(self.buf, name)(self.state, *args, **options)


ON_THE_CPU = [Torch, TorchAsOnAGpu, Jax]


def steps(t, envs, ends=False):
    """Step t of environments that count, each from its own thousand."""
    obs = (1000 * np.arange(envs) + t).astype(np.float32)[:, None]
    flags = np.broadcast_to(ends, envs).copy()
    return {"obs": obs, "reward": np.ones(envs, np.float32), "next_obs": obs + 1, "terminated": flags}


EXAMPLE = {name: value[0] for name, value in steps(0, 1).items()}
