"""Starting an actor takes a second, so most tests here run the actor classes in this process.

Those that use `cluster` need real Ray, and `namespaced.py` runs them. With REPLAYDB_TEST_RAY=1 all do.
"""

import os
import subprocess
from types import SimpleNamespace

import pytest

from benchmarks import isolation
from replaydb.distributed import ShardedBuffer
from tests.distributed.sharded import fake_ray, namespaced
from tests.systems import WINDOWS

ALL_ON_RAY = os.environ.get("REPLAYDB_TEST_RAY") == "1"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if not namespaced.INSIDE:
        on_ray = {"cluster", "sharded_actors"} if ALL_ON_RAY else {"cluster"}
        for place, item in enumerate(items):
            if on_ray.intersection(getattr(item, "fixturenames", ())):
                items[place] = namespaced.StandIn.from_parent(item.parent, name=item.name)


def pytest_runtest_logreport(report):
    if namespaced.INSIDE:
        namespaced.hand_back(report)


@pytest.fixture(scope="session")
def cluster():
    isolation.enter()
    yield from one_node() if WINDOWS else two_nodes()


def one_node():
    """Ray's `Cluster` does not work on Windows."""
    import ray
    from ray._private.services import ConsolePopen

    ConsolePopen.terminate = subprocess.Popen.terminate  # Wine cannot send the Ctrl-Break that Ray would.
    options = {"num_cpus": 2, "object_store_memory": 100 << 20, "include_dashboard": False}
    yield SimpleNamespace(address=ray.init(_node_ip_address="127.0.0.1", **options).address_info["address"])
    ray.shutdown()


def two_nodes():
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        nodes.add_node(**node)
        ray.init(address=nodes.address, _node_ip_address="127.0.0.1")
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


@pytest.fixture
def sharded_actors(request, monkeypatch):
    if ALL_ON_RAY:
        request.getfixturevalue("cluster")
    else:
        fake_ray.run_actors_here(monkeypatch)


@pytest.fixture
def sharded(sharded_actors):
    """Makes buffers, and closes them after the test."""
    made = []

    def make(*args, **options):
        made.append(ShardedBuffer(*args, **options))
        return made[-1]

    yield make
    for buf in made:
        buf.close(save=False)
