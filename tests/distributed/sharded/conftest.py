"""`../test_sharded.py` runs the `cases_*.py` here inside a network namespace.

Starting an actor takes a second, so only `cases_cluster.py` always uses Ray. The others run the same actor
classes in this process, unless REPLAYDB_TEST_SCALE is above 1.
"""

import os

import pytest

from benchmarks import isolation
from replaydb.distributed import ShardedBuffer
from tests.distributed.sharded import support


@pytest.fixture(scope="session", autouse=True)
def _namespace():
    isolation.enter()


@pytest.fixture(scope="session")
def cluster(_namespace):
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
def actors(request, monkeypatch):
    if int(os.environ.get("REPLAYDB_TEST_SCALE", "1")) > 1:
        request.getfixturevalue("cluster")
    else:
        support.run_actors_here(monkeypatch)


@pytest.fixture
def sharded(actors):
    """Makes buffers, and closes them after the test."""
    made = []

    def make(*args, **options):
        made.append(ShardedBuffer(*args, **options))
        return made[-1]

    yield make
    for buf in made:
        buf.close(save=False)
