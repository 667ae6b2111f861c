"""A small buffer that uses every kind of field, codec and journal: the golden store, and the fuzzer's seed.

The rows come from arithmetic alone, so that no generator's future decides what is expected.
"""

import numpy as np

import replaydb as rdb

CAPACITY = 60
ROWS = 90
PARTITIONS = ("demo", 7, "täsk")
FIELDS = {
    "obs/game": rdb.Field(stack_axis=0, compress=True),
    "obs/joined": rdb.Field(stack_axis=2, stack_size=2, compress="small"),
    "obs/stack": rdb.Field(stack_axis=-1),
    "depth": rdb.Field(compress=True),
    "noise": rdb.Field(compress=True),
    "cloud": rdb.Field(shape=(None, 3), dtype=np.float32, compress=True),
    "mesh": rdb.Field(shape=(None, None), dtype=np.int16),
    "info": rdb.Field(dtype=object),
    "score": rdb.Field(mutable=True),
    "note": rdb.Field(dtype=object, mutable=True),
    "team": rdb.Field(shared=True),
}
DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float64", "complex64"]
META = {"step": ROWS, "weights": np.arange(6.0).reshape(2, 3), "tuple": (1, None, b"\0"), 5: 1 << 70}


def scrambled(count, salt):
    values = (np.arange(count, dtype=np.uint64) + np.uint64(salt * count)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return (values >> np.uint64(40)).astype(np.uint8)


def frame(t):
    image = scrambled(400, 0).reshape(20, 20) // 64
    image[t % 20, t // 20 % 20] = 200
    return image


def observation(t):
    return {
        "game": np.stack([frame(t + k) for k in range(3)]),
        "joined": np.stack([frame(t + k) + c for k in range(2) for c in range(2)], axis=2),
        "stack": np.stack([frame(t + k)[:10, :10] for k in range(4)], axis=-1),
        "large": np.full(40, t, np.float64),
        "small": np.float32([t, -t]),
    }


def placement(i):
    """Where row i goes, and its time within its stream."""
    return {"partition": PARTITIONS[i % 3], "stream": ["left", 1][i // 3 % 2]}, i // 6


def row(i):
    _, t = placement(i)
    return {
        "i": np.int64(i),
        "obs": observation(t),
        "next_obs": observation(t + 1),
        "reward": np.float32(i),
        "terminated": np.array([t % 8 == 7, t % 8 >= 6]),
        "truncated": np.bool_(False),
        "depth": np.linspace(i, i + 1, 256, dtype=np.float32).round(3).reshape(16, 16),
        "noise": scrambled(300, i + 1),
        "wide": np.full(130, i, np.int64),
        "cloud": np.full((i % 4 * 20, 3), i, np.float32),
        "mesh": np.full((i % 3, i % 2 + 1), i, np.int16),
        "info": {"i": i, "list": [1.5, "é", None, (True, b"x")], "array": np.arange(i % 3)},
        "score": np.float32([i, i]),
        "note": f"first {i}",
        "team": np.int32([i, 1, 2]),
        "numbers": {name: np.asarray(i % 2).astype(name) for name in DTYPES},
        "empty": {},
    }


def final_row(i):
    """Row i after the updates."""
    return row(i) | ({"score": np.float32([-i, 0]), "note": [i]} if i % 5 == 0 else {})


def final_priority(i):
    return 10.0 if i % 5 == 0 else 1.0 + i % 4


def write(path):
    """Three checkpoints, the first pinned."""
    sampler = rdb.Prioritized(alpha=1, beta=0.5, eps=0)
    options = {"fields": FIELDS, "sampler": sampler, "partition_capacity": {"demo": 10}, "seed": 1}
    with rdb.Buffer(CAPACITY, path, **options) as buf:
        ids = []
        for i in range(ROWS):
            ids.append(buf.add(row(i), priority=1.0 + i % 4, **placement(i)[0]))
            if i in (20, 70):
                buf.checkpoint({"step": i + 1}, pin=i == 20)
        for i in range(0, ROWS, 5):
            buf.update([ids[i]], score=[[-i, 0]], note=[[i]])
            buf.update_priorities([ids[i]], [final_priority(i)])
        buf.checkpoint(META)
