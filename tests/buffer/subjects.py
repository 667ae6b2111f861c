"""The three buffers, as the state machine makes and reopens them."""

import pytest

import replaydb as rdb
from replaydb.buffer import engine_of
from replaydb.distributed import ShardedBuffer
from replaydb.distributed._processes import rollbacks
from tests.distributed.sharded import fake_ray
from tests.model.buffers import ConnectionModel, Model, ShardedModel
from tests.model.eviction import POLICIES


class Plain:
    model = Model
    has_a_plain_store = True  # One that `rdb.open` reads, with `save` and `checkpoint_async`.

    policies = POLICIES

    def __init__(self, cleanup, shards):
        pass

    def partitions_inside(self, buf):
        """Only to tell how much a test has covered."""
        return engine_of(getattr(buf, "owner", buf)).table.partitions

    def make(self, capacity, path=None, **options):
        return rdb.Buffer(capacity, path, **options)

    def open(self, path, capacity, **options):
        return rdb.Buffer(capacity, path, **options) if "sampler" in options else rdb.open(path, **options)

    def newest_checkpoint(self, path):
        with rdb.open(path, readonly=True) as store:
            return store.checkpoints[-1].number


class ThroughConnection:
    """A connection for every call that it has, and its owner for the others."""

    def __init__(self, owner):
        self.owner, self.connection = owner, owner.share().connect()

    def __getattr__(self, name):
        return getattr(self.connection if hasattr(type(self.connection), name) else self.owner, name)

    def __len__(self):
        return len(self.connection)

    def _write(self, method, *rows, **options):
        """Flushes, so that what only the owner can refuse is raised by the call that wrote it."""
        assert method(*rows, **options) is None
        self.connection.flush()

    def add(self, row, **options):
        self._write(self.connection.add, row, **options)

    def extend(self, rows, **options):
        self._write(self.connection.extend, rows, **options)

    def end_episode(self, *place, **options):
        self._write(self.connection.end_episode, *place, **options)

    def resize(self, capacity, **options):
        self.owner.resize(capacity, **options)
        self.connection.flush()

    def reconnect(self):
        self.connection.close()
        self.connection = self.owner.share().connect()

    def close(self, **options):
        self.connection.close()
        self.owner.close(**options)


class Connected(Plain):
    model = ConnectionModel

    def make(self, capacity, path=None, **options):
        return ThroughConnection(super().make(capacity, path, **options))

    def open(self, path, capacity, **options):
        rollbacks._runs.clear()  # As in a new process. An old one passes over the ids that a rollback lost.
        return ThroughConnection(super().open(path, capacity, **options))


class Sharded:
    model = ShardedModel
    has_a_plain_store = False
    policies = POLICIES[:1]

    def __init__(self, cleanup, shards):
        fake_ray.run_actors_here(cleanup.enter_context(pytest.MonkeyPatch.context()))
        self.shards = shards

    def partitions_inside(self, buf):
        return []

    def make(self, capacity, path=None, **options):
        return ShardedBuffer(capacity, path, shards=self.shards, **options)

    def open(self, path, capacity, **options):
        return self.make(capacity, path, **options)

    def newest_checkpoint(self, path):
        buf = self.make(None, path)
        number = buf.checkpoints[-1].number
        buf.close(save=False)
        return number


SUBJECTS = {"buffer": Plain, "connection": Connected, "shards": Sharded}
