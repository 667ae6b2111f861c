"""A run that uses every record of curation, in rounds that a buffer in memory can repeat."""

import numpy as np

import replaydb as rdb
from tests.store.support import fingerprint

FIELDS = {"points": rdb.Field(shape=(None,)), "frames": rdb.Field(stack_axis=0, compress=True)}


def open_buffer(path=None, capacity=60, **options):
    options = {"evict": "reservoir", "sampler": rdb.Prioritized()} | options
    return rdb.Buffer(capacity, path, fields=FIELDS, seed=0, **options)


def rows_at(steps):
    """Each value follows from the step. Episodes have seven steps."""
    frames = (steps[:, None, None] + np.arange(2)[:, None]) % 5 * np.arange(150) % 7
    return {
        "obs": steps,
        "next_obs": steps + 1,
        "reward": steps / 2,
        "done": steps % 7 == 6,
        "frames": frames.astype(np.uint8),
        "points": [np.arange(step % 4 * 9) + step for step in steps],
    }


def assert_rows_are_true(buf):
    """No row, attr or neighbour is another's."""
    if not len(buf):
        return
    rows = buf.get(buf.ids())
    for name, expected in rows_at(rows["obs"]).items():
        assert all(map(np.array_equal, rows[name], expected)), name
    for number, step in zip(rows.attrs.get("number", ()), rows["obs"], strict=False):
        assert number in (None, step // 7)
    pairs = buf.get(buf.ids(), view=rdb.Window(2, pad=True, cross_episodes=True), fields=["obs"])
    assert (np.diff(pairs["obs"])[pairs.mask[:, 1]] == 1).all()


class Run:
    """Resumes from whatever its buffer holds."""

    def __init__(self, buf, rows=40):
        self.buf, self.rows = buf, rows
        self.progress, self.rng = {"rounds": 0, "weights": np.zeros(3)}, np.random.default_rng(0)
        buf.track(progress=self.progress, rng=self.rng)

    def play(self):
        buf, rng, number = self.buf, self.rng, self.progress["rounds"]
        buf.extend(rows_at(np.arange(self.rows) + number * self.rows), partition=number // 2 % 2)
        if number == 1:
            buf.add_field("score", -1.0)
            buf.make_mutable("reward")
        ids = buf.sample(8).ids
        buf.update_priorities(ids, rng.random(8))
        if number:
            buf.update(ids, score=rng.random(8), reward=buf.get(ids)["reward"])
        for episode in buf.episodes()[::2]:
            buf.annotate(episode, number=int(buf.get(episode.ids[0])["obs"]) // 7, seen=number)
        buf.remove(buf.ids()[1:][rng.random(len(buf) - 1) < [0.1, 0.2, 0.8][number % 3]])
        self.progress["weights"] += rng.random(3)
        self.progress["rounds"] += 1
        return self

    def play_to(self, rounds):
        while self.progress["rounds"] < rounds:
            self.play()
        return self

    def state(self):
        return fingerprint(self.buf), self.progress["rounds"], self.progress["weights"].tolist()
