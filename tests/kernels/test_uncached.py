"""`extend`'s quicker ways of staging store what `add` does."""

import numpy as np
import pytest

import replaydb as rdb
from replaydb._kernels.write.staging import always_bypass_cache
from tests.buffer.support import assert_same


@pytest.fixture(params=["cached", "uncached"])
def either_way(request):
    if not always_bypass_cache(request.param == "uncached") and request.param == "uncached":
        pytest.skip("this processor or build has no uncached stores")
    yield
    always_bypass_cache(False)


def vector_steps(rng, envs, size, other_size, next_dtype):
    """Now and then an episode ends, or one byte of an observation does not follow on."""
    following = {"obs": rng.integers(0, 99, (envs, size)), "goal": rng.integers(0, 99, (envs, other_size))}
    for _ in range(12):
        current = following
        following = {name: rng.integers(0, 99, own.shape) for name, own in current.items()}
        for own in current.values():
            for env in np.flatnonzero(rng.random(envs) < 0.01):
                own[env, rng.choice([0, own.shape[1] // 2, -1])] += 1
        yield {
            "obs": current["obs"].astype(np.uint8),
            "reward": rng.random(envs, np.float32),
            "goal": current["goal"].astype(np.uint8),
            "next_obs": following["obs"].astype(next_dtype),
            "next_goal": following["goal"].astype(np.uint8),
            "done": rng.random(envs) < 0.01,
        }


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("size", "other_size", "next_dtype", "extras"),
    [
        *[(size, 3, np.uint8, 0) for size in (63, 64, 65, 128, 129, 192, 255)],
        (100, 70, np.uint8, 0),
        (70, 100, np.uint8, 1),
        (90, 3, np.uint8, 8),  # Just under the widest record, and just over.
        (100, 3, np.uint8, 8),
        (100, 3, np.int16, 0),
    ],
)
def test_vector_steps_equal_single_adds(size, other_size, next_dtype, extras):
    rng, envs = np.random.default_rng(size), 150
    together, singly = rdb.Buffer(1500), rdb.Buffer(1500)
    for t, step in enumerate(vector_steps(rng, envs, size, other_size, next_dtype)):
        step |= {f"extra{k}": rng.integers(0, 256, (envs, 1000), np.uint8) for k in range(extras)}
        order = np.arange(envs)
        if t % 4 == 3:
            order[[40, 41, 100]] = 41, 100, 40
        together.extend({name: own[order] for name, own in step.items()}, stream=order)
        for env in order.tolist():
            singly.add({name: own[env] for name, own in step.items()}, stream=env)
    ids = singly.ids()
    assert_same(dict(together.get(ids)), dict(singly.get(ids)))
    view = rdb.NStep(5, 0.9)
    assert_same(together.get(ids, view=view).steps, singly.get(ids, view=view).steps)
    episodes = [[(each.ids.tolist(), each.ended) for each in buf.episodes()] for buf in (together, singly)]
    assert episodes[0] == episodes[1]
    assert together.stats()["cuts"] == singly.stats()["cuts"] > 0
