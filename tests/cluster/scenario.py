"""A run on four Ray nodes that share no disk, with a mirror on an S3 server, and what goes wrong with it."""

import itertools
import json
import os
import re
import select
import subprocess
import sys
import time

from tests.cluster.driver import SHARDS
from tests.cluster.network import Host, Switch

DELAY_SECONDS = 0.005
MIRROR = "s3://replay/run"
_STEP_SECONDS = 180
# Ray gives a silent node up after 15 seconds or so, and the S3 client a silent server after a few.
_HEALTH_CHECKS = {
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 5,
}
_S3_PATIENCE = {"config_kwargs": {"connect_timeout": 2, "read_timeout": 10}}

_MAKE_BUCKET = """
import socket, sys, time, s3fs
def connect():
    began = time.monotonic()
    with socket.socket() as probe:
        return not probe.connect_ex((sys.argv[1], 9000)) and time.monotonic() - began
for _ in range(600):
    if connect():
        break
    time.sleep(0.1)
print(min(connect() for _ in range(5)))
s3fs.S3FileSystem().mkdir("replay")
"""


class Failed(Exception):
    """A step of the driver raised this."""


class Site:
    def __init__(self, folder):
        self._folder, self._numbers, self._began = folder, itertools.count(1), time.monotonic()
        self.switch = Switch(DELAY_SECONDS)
        self.server = self.new_host("server")
        for name in [name for name in os.environ if re.match("aws_|.*_proxy$", name, re.IGNORECASE)]:
            del os.environ[name]
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://{self.server.address}:9000",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "FSSPEC_S3": json.dumps(_S3_PATIENCE),
            "RAY_TMPDIR": str(self.server.disk),
            "TMPDIR": str(self.server.disk),
        }
        self.server.start(sys.executable, "-m", "moto.server", "-H", self.server.address, "-p", 9000)

    def new_host(self, name):
        return self.switch.connect(Host(name, next(self._numbers), self._folder))

    def passed(self, what):
        print(f"{time.monotonic() - self._began:4.0f} s  {what}", flush=True)


class Cluster:
    """A head with the driver, and a node for each shard. Calls go to the driver's `Run`."""

    def __init__(self, site, name):
        self.head = site.new_host(f"{name}-head")
        self.nodes = {f"{name}-{k}": site.new_host(f"{name}-{k}") for k in range(1, SHARDS + 1)}
        self._address = f"{self.head.address}:6379"
        health = f"--system-config={json.dumps(_HEALTH_CHECKS)}"
        self._start_ray(self.head, "--head", "--include-dashboard=false", health)
        for node in self.nodes.values():
            self._start_ray(node, f"--address={self._address}", f'--resources={{"replay": {SHARDS}}}')
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._driver = self.head.start(sys.executable, "-m", "tests.cluster.driver", **pipes)

    @staticmethod
    def _start_ray(host, *options):
        sizes = ["--num-cpus=0", f"--object-store-memory={80 << 20}"]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
        started = host.start(*start, f"--node-ip-address={host.address}", *sizes, *options)
        assert "--head" not in options or started.wait() == 0, f"Ray did not start on {host.name}"

    def open(self, first_row):
        self("start", self._address, str(self.head.disk / "replay"), MIRROR, first_row)

    def __call__(self, *step):
        print(json.dumps(step), file=self._driver.stdin)
        assert select.select([self._driver.stdout], [], [], _STEP_SECONDS)[0], f"{step} hangs"
        reply = json.loads(self._driver.stdout.readline())
        if "error" in reply:
            raise Failed(reply["error"])
        return reply["result"]

    def fails(self, pattern, *step):
        try:
            self(*step)
        except Failed as error:
            assert re.search(pattern, str(error)), f"{step} raised {error}, which does not match {pattern}"
            return str(error)
        raise AssertionError(f"{step} did not raise {pattern}")

    def write(self, rows):
        """Returns all the rows that have been acknowledged so far."""
        self("write", rows)
        return rows_in(self("flush"))

    def held(self):
        rows = self("rows")
        assert len(rows) == len(set(rows)), "a row is stored twice"
        return set(rows)

    def node_of(self, shard):
        return self.nodes[self("hosts")[shard]]

    def kill(self):
        for host in [self.head, *self.nodes.values()]:
            host.kill()


def rows_in(spans):
    return {number for span in spans for number in range(*span)}


def streams_of(rows):
    """Each as its writer and stream."""
    return {(number // 10**6, number % SHARDS) for number in rows}


def start(site):
    run = Cluster(site, "first")
    round_trip = float(run.head.run(sys.executable, "-c", _MAKE_BUCKET, site.server.address))
    assert round_trip >= 2 * DELAY_SECONDS
    run.open(first_row=0)
    assert sorted(run("hosts")) == sorted(run.nodes)
    acknowledged = run.write(3000)
    run("checkpoint", 1500)
    run("wait_for_mirror")
    assert acknowledged < rows_in(run("flush")) == run.held()
    for host in [run.head, *run.nodes.values()]:
        assert len(list((host.own / "replay").iterdir())) == 1, "the nodes share a folder"
    site.passed(
        f"three shards on three nodes write, sample and upload; a round trip took {round_trip * 1e3:.0f} ms"
    )
    return run


def save_a_copy(site, run):
    assert run("save", "s3://replay/copy") == len(run.held())
    error = run.fails("StoreError: shard .* cannot see", "save", str(run.head.disk / "copy"))
    assert not any((host.own / "copy").exists() for host in [run.head, *run.nodes.values()])
    site.passed(f"a copy is saved to a URL, and refused for one node's own disk: {error}")


def cut_a_link_briefly(site, run):
    site.switch.cut(node := run.node_of(0))
    run("write", 600)
    error = run.fails("shard 0 took no rows .* out of reach", "flush", False)
    site.switch.mend(node)
    assert rows_in(run("flush")) == run.held() and run("state")["restarts"] == 0
    site.passed(f"a link that is cut and mended loses no row, and doubles none. Meanwhile: {error}")


def kill_a_node_before_it_has_uploaded(site, run):
    """Returns the rows that are lost."""
    uploaded, number = run.write(600), run("checkpoint")
    run("wait_for_mirror")
    site.switch.cut(node := run.node_of(1), site.server)
    acknowledged = run.write(600)
    run("checkpoint")
    error = run.fails(f"RemoteError: .*shard 1 on {node.name}: could not .* {MIRROR}", "wait_for_mirror")
    assert run("state")["mirror_checkpoint"] == number
    site.passed(f"a node that cannot reach the mirror holds the commit back: {error}")

    node.kill()
    lost = acknowledged - run.held()
    assert run.node_of(1) is not node and run("state")["restarts"] == 1
    assert len(lost) == len(acknowledged - uploaded) // SHARDS and lost.isdisjoint(uploaded)
    assert len(streams_of(lost)) == len(streams_of(acknowledged)) // SHARDS
    run("write", 300)
    run.fails("shard 1 died, and came back without the rows", "flush")
    error = run.fails("CorruptionError: .*shard 1 on .* has lost its part", "wait_for_mirror")
    run("checkpoint")
    run("wait_for_mirror")
    site.passed(f"once it is killed, its shard comes back elsewhere with all that was uploaded: {error}")
    return lost


def cut_a_node_off(site, run, lost):
    """Its processes run on, while Ray restarts its shards."""
    run.write(600)
    run("checkpoint")
    run("wait_for_mirror")
    site.switch.cut(node := run.node_of(2), run.head)
    run("write", 300)
    assert rows_in(run("flush")) - lost == run.held() and run.node_of(2) is not node
    site.switch.mend(node, run.head)
    site.passed("a node that is cut off for good loses no row that was uploaded")


def kill_everything_in_an_upload(site, run, lost):
    acknowledged, number = run.write(600), run("checkpoint")
    run("wait_for_mirror")
    run.write(6000)
    is_partway = site.switch.cut_after(site.server, 8 << 20)  # Of 12 MB.
    run("checkpoint")
    assert is_partway.wait(_STEP_SECONDS)
    run.kill()
    site.switch.mend(site.server)

    run = Cluster(site, "second")
    run.open(first_row=10**7)
    state = run("state")
    assert state["kept"][-1] == number and rows_in(state["meta"]["acknowledged"]) == acknowledged
    assert run.held() == acknowledged - lost
    site.passed(
        f"all nodes are killed in an upload, and fresh ones resume with checkpoint {number}'s very rows"
    )
    more = run.write(600)
    assert run("checkpoint") == number + 1
    run("wait_for_mirror")
    assert run.held() == (acknowledged - lost) | more
    run("close")
    site.passed("the resumed run goes on, and uploads")


def play(folder):
    site = Site(folder)
    run = start(site)
    save_a_copy(site, run)
    cut_a_link_briefly(site, run)
    lost = kill_a_node_before_it_has_uploaded(site, run)
    cut_a_node_off(site, run, lost)
    kill_everything_in_an_upload(site, run, lost)
