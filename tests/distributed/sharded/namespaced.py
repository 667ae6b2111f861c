"""Runs the tests that need real Ray in one network namespace, and reports each of them here as itself.

Outside the namespace such a test is replaced by a stand-in. The first stand-in to run starts one pytest in
the namespace for all that were selected, and each then gives its own test's result.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from benchmarks import isolation

_RESULTS = "REPLAYDB_TEST_RESULTS"
_SECONDS_FOR_RAY, _SECONDS_A_TEST = 600, 30

INSIDE = _RESULTS in os.environ


def hand_back(report):
    """Inside: records one phase of a test at once, so that a later crash does not lose it."""
    with open(os.environ[_RESULTS], "a") as results:
        text = "\n".join([report.longreprtext, report.capstdout, report.capstderr]).strip()
        print(json.dumps([report.nodeid, report.when, report.outcome, text]), file=results)


class StandIn(pytest.Item):
    """Has the name of a test, and none of its fixtures."""

    def __init__(self, **options):
        super().__init__(**options)
        self.add_marker(pytest.mark.timeout(0))  # The run in the namespace has its own limit.

    def runtest(self):
        _give_result(self)

    def reportinfo(self):
        return self.path, 0, self.name


def _give_result(item):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if reason := isolation.unavailable():
        pytest.skip(reason)
    base = item.config._tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "namespaced"
    folder.mkdir(exist_ok=True)
    import fcntl  # Windows lacks it, and never comes this far.

    with open(folder / "lock", "w") as lock:  # One run serves all of xdist's workers.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "output").exists():
            _run([test.nodeid for test in item.session.items if isinstance(test, StandIn)], folder)

    results = map(json.loads, (folder / "results").read_text().splitlines())
    phases = {when: (outcome, text) for test, when, outcome, text in results if test == item.nodeid}
    if failures := [text for outcome, text in phases.values() if outcome == "failed"]:
        pytest.fail("\n".join(failures), pytrace=False)
    if "teardown" not in phases:
        pytest.fail(f"the namespace gave no result:\n{(folder / 'output').read_text()}", pytrace=False)
    if skips := [text for outcome, text in phases.values() if outcome == "skipped"]:
        pytest.skip(skips[0])


def _run(tests, folder):
    (folder / "results").touch()
    command = ["env", "-u", "PYTEST_XDIST_WORKER", f"{_RESULTS}={folder / 'results'}", sys.executable]
    command += ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={folder / 'tmp'}", *tests]
    try:
        done = isolation.run(command, timeout=_SECONDS_FOR_RAY + _SECONDS_A_TEST * len(tests))
        output = done.stdout + done.stderr
    except subprocess.TimeoutExpired as error:
        output = f"{error}\n{error.stdout!r}\n{error.stderr!r}"
    (folder / "output").write_text(output)
