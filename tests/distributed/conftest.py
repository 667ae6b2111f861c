import os
from contextlib import ExitStack

import pytest

import replaydb as rdb
from replaydb._platform import lines, shared_objects
from replaydb.distributed import ShardedBuffer
from tests.distributed.sharded import fake_ray
from tests.distributed.sharded.support import copy_of
from tests.distributed.twins import Twins


@pytest.fixture(autouse="REPLAYDB_TEST_AS_ON_MACOS" in os.environ)
def as_on_macos(monkeypatch):
    """`share()` uses a socket file and POSIX shared memory. The variable makes it so for every test here."""
    monkeypatch.setattr(lines, "HAS_ABSTRACT_ADDRESSES", False)
    monkeypatch.setattr(shared_objects, "HAS_MEMFD", False)


@pytest.fixture(params=["connection", "sharded"])
def twins(request, monkeypatch):
    """Makes `Twins`, whose `another()` gives a second connection or handle."""
    with ExitStack() as stack:

        def make(*args, **options):
            if request.param == "sharded":
                fake_ray.run_actors_here(monkeypatch)
                remote = stack.enter_context(ShardedBuffer(*args, shards=3, seed=0, **options))
                handle = None
            else:
                handle = stack.enter_context(rdb.Buffer(*args, seed=0, **options)).share()
                remote = stack.enter_context(handle.connect())
            made = Twins(remote, rdb.Buffer(*args, seed=0, **options))
            made.another = lambda: stack.enter_context(handle.connect() if handle else copy_of(remote))
            return made

        yield make
