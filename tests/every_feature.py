"""A small store that uses every feature of format 2, as `every_field` uses every kind of field.

Its three pinned checkpoints each have another kind of eviction. All values come from arithmetic alone.
"""

import numpy as np

import replaydb as rdb

CAPACITY = 30
EVICTIONS = [
    {"evict": "reservoir"},
    {"evict": "lowest_priority"},
    {"evict": "oldest", "evict_by": "episode"},
]
ROWS_EACH, EPISODE = 40, 5
FIELDS = {
    "photo": rdb.Field(compress="jpeg", quality=90),
    "film": rdb.Field(compress="video"),
    "bonus": rdb.Field(default=np.float32(7)),
}
ROLES = {"reward": "r", "next": {"s": "s2"}}


def picture(i):
    y, x = np.mgrid[:32, :48]
    return np.stack([4 * x + i % 50, 6 * y + 20, np.full_like(x, 2 * (i % 100))], axis=-1).astype(np.uint8)


def agents_at(i):
    """Agent 1 ends at each episode's third step. Agent 2 joins late in the run."""
    return [0, *[1] * (i % EPISODE < 3), *[2] * (i >= 100)]


def row(i):
    agents, step = agents_at(i), i % EPISODE
    return {
        "i": np.int64(i),
        "s": {agent: np.full(70, i + agent, np.float32) for agent in agents},
        "s2": {agent: np.full(70, i + agent + 1, np.float32) for agent in agents},
        "r": {agent: np.float32(i + agent) for agent in agents},
        "terminated": {agent: step == (2 if agent == 1 else EPISODE - 1) for agent in agents},
        "photo": picture(i),
        "film": picture(i),
        **({"bonus": np.float32(i)} if i % 2 else {}),
    }


def priority(i):
    return 1.0 + i * 7 % 11


def write(path):
    import torch

    sampler = rdb.Prioritized(alpha=1, beta=0.5, eps=0)
    for number, eviction in enumerate(EVICTIONS):
        with rdb.Buffer(
            CAPACITY, path, fields=FIELDS, roles=ROLES, sampler=sampler, seed=1, **eviction
        ) as buf:
            progress, rng = (
                {"step": 0, "weights": torch.zeros(3, dtype=torch.bfloat16)},
                np.random.default_rng(0),
            )
            buf.track(progress=progress, rng=rng)
            for i in range(number * ROWS_EACH, (number + 1) * ROWS_EACH):
                buf.add(row(i), priority=priority(i))
                if i % EPISODE == EPISODE - 1:
                    buf.end_episode(attrs={"number": i // EPISODE, "task": f"täsk {i // EPISODE % 2}"})
            buf.add_field("value", np.float32([-1, -1]))
            buf.make_mutable("bonus")
            ids = buf.ids()
            buf.update(ids[ids % 3 == 0], value=np.float32([number, 1]))
            buf.remove(ids[ids % 13 == 0])
            buf.sample(4, sampler=rdb.Queue())
            progress["step"] += ROWS_EACH
            progress["weights"] += 1.5
            rng.random()
            buf.checkpoint({"tensor": torch.arange(3) + number}, pin=True)


def device_step(t):
    envs = np.arange(3, dtype=np.float32)
    return {"obs": t + envs, "next_obs": t + 1 + envs, "reward": t * envs, "terminated": (t + envs) % 4 == 3}


def open_on_device(path):
    from replaydb.integrations.torch import DeviceBuffer

    return DeviceBuffer(18, path, num_envs=3, device="cpu", sampler=rdb.Prioritized(alpha=1, eps=0), seed=0)


def write_from_device(path):
    with open_on_device(path) as buf:
        for t in range(8):
            buf.extend(device_step(t))
        buf.update_priorities(buf.sample(4).ids, np.full(4, 3.0))
        buf.checkpoint({"step": 8})
