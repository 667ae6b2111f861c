"""A connection or a sharded buffer beside a plain `Buffer` that is given the same calls.

Their ids differ, so every row has a field `n` that no other row has, and stands for its id.
"""

import numpy as np

import replaydb as rdb
from replaydb.batch import VIEW_ATTRIBUTES


def steps(start, stop, end=False):
    n = np.arange(start, stop)
    return {"n": n, "reward": (n % 7).astype(np.float32), "terminated": (n == stop - 1) & end}


def resumable(start, stop, end=False):
    """An episode goes on after reopening only if an observation shows that there was no reset."""
    return steps(start, stop, end) | dict.fromkeys(("obs", "next_obs"), np.zeros(stop - start))


def numbers(buf, ids):
    """Padding stays -1."""
    ids = np.asarray(ids)
    found = np.full(ids.shape, -1)
    if (ids >= 0).any():
        found[ids >= 0] = buf.get(ids[ids >= 0], fields=["n"])["n"]
    return found


def held(buf, partition=None):
    return numbers(buf, buf.ids(partition)).tolist()


def ids_of(buf, wanted):
    by_number = dict(zip(held(buf), buf.ids().tolist(), strict=True))
    return np.array([by_number[n] for n in wanted], np.int64)


def assert_alike(ours, theirs):
    """Equal, in types and dtypes too."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_alike(ours[key], theirs[key])
    elif isinstance(ours, list | tuple) or (isinstance(ours, np.ndarray) and ours.dtype == object):
        for own, other in zip(ours, theirs, strict=True):
            assert_alike(own, other)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def described(buf, batch):
    attributes = {name: getattr(batch, name) for name in ("partitions", *VIEW_ATTRIBUTES)}
    if batch.step_ids is not None:
        attributes["step_ids"] = numbers(buf, batch.step_ids)
    return dict(batch), attributes


def episodes(buf):
    """In order within each partition."""
    found = [
        (str(e.partition), numbers(buf, e.ids), e.finished, e.terminated, e.ended, e.complete, e.attrs)
        for e in buf.episodes()
    ]
    return sorted(found, key=lambda episode: episode[0])


class Twins:
    def __init__(self, remote, plain):
        self.remote, self.plain = remote, plain

    def __getattr__(self, name):
        def call(*args, **options):
            return [getattr(buf, name)(*args, **options) for buf in (self.remote, self.plain)]

        return call

    def each(self, call):
        """The call gives both the same result, which is returned."""
        ours, theirs = call(self.remote), call(self.plain)
        assert_alike(ours, theirs)
        return ours

    def check(self, *reads):
        """Each read is keywords for `get`, which is tried at every row that it could draw."""
        self.each(len)
        self.each(lambda buf: (buf.fields, buf.roles, buf.partitions))
        self.each(lambda buf: [held(buf, name) for name in self.plain.partitions])
        self.each(episodes)
        for options in ({}, *reads):
            starts = self.each(lambda buf, options=options: self._starts(buf, options))
            if starts:
                self.each(lambda b, o=options, s=starts: described(b, b.get(ids_of(b, s), **o)))
                batch = self.remote.sample(20, **options)
                drawn = numbers(self.remote, batch.ids).tolist()
                assert set(drawn) <= set(starts)
                expected = self.plain.get(ids_of(self.plain, drawn), **options)
                assert_alike(described(self.remote, batch), described(self.plain, expected))

    @staticmethod
    def _starts(buf, options):
        return sorted(n for batch in buf.epoch(1000, **options) for n in numbers(buf, batch.ids).tolist())


VIEWS = [
    {"view": view}
    for view in (rdb.NStep(3, 0.5), rdb.Window(3), rdb.Window(3, pad=True, before=1), rdb.Episodes())
]
