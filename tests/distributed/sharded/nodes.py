"""Gives each in-process shard a disk of its own, as on nodes that share no file system."""

import itertools
import shutil
import threading

from replaydb.distributed._ray import actors as _ray
from replaydb.distributed._ray.shard import Shard
from tests.distributed.sharded.fake_ray import LocalActor


class Nodes:
    """A shard starts on a new node, unless `next` names one. `driver()` is a new node's path, too."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._names, self.next = folder, itertools.count(), []
        monkeypatch.setattr(_ray, "start", self._start)

    def driver(self):
        return self._folder / f"node-{next(self._names)}" / "replay"

    def _start(self, kind, options, *args):
        if kind is Shard and args[2] is not None:
            args = (*args[:2], self.next.pop(0) if self.next else self.driver(), *args[3:])
        return LocalActor(kind, options, *args)

    def of(self, buf):
        return [actor.args[2] for actor in buf._link.address.shards]

    def move(self, buf, shard, to=None):
        """The shard's node goes, and Ray restarts it on another."""
        actor = buf._link.address.shards[shard]
        actor.args = (*actor.args[:2], to or self.driver(), *actor.args[3:])
        actor.restart()


def crash(buf):
    """Ends the driver and the actors, with no last checkpoint or upload."""
    buf._warn_of_loss.detach()
    buf._link.closed = True
    _ray.stop([buf._link.address.coordinator, *buf._link.address.shards])


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Images:
    """A hook for flaky://, which copies the mirror before each change: what a kill there would leave."""

    def __init__(self, mirror, folder):
        self._mirror, self._folder, self._lock, self.taken = mirror, folder, threading.Lock(), []

    def __call__(self, operation, path):
        if operation in ("mv", "rm"):
            with self._lock:
                self.taken.append(self._folder / str(len(self.taken)))
                try:
                    shutil.copytree(self._mirror, self.taken[-1])
                except shutil.Error:  # Another thread renamed a file meanwhile.
                    shutil.rmtree(self.taken.pop())
