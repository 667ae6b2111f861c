"""Builds a wheel for each platform, and tests it there. Each opens the stores that the others wrote.

python .ci/platforms.py [--short] [PLATFORM ...]
"""

import argparse
import contextlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from machines import MACHINES, MORE_PACKAGES, TEST_TOOLS, confinement, install_from_debian
from targets import BUILD, HOST, MACOS_ARM, MACOS_X86, PYTHONS, ROOT, WINDOWS, say
from wheels import Source

WORK = BUILD / "platforms"
STORES, LOGS = WORK / "stores", WORK / "logs"
CORE_TESTS, SHARING_TESTS = "@tests/platforms/core.txt", "@tests/platforms/sharing.txt"
SHORT_TESTS = ["tests/platforms", "tests/test_golden.py", "tests/kernels"]
PYTEST = ["-m", "pytest", "-q", "-rfEs", "--durations=20", "--timeout=1200", "-pno:cacheprovider"]
NAMES = [*MACHINES, "macos"]


def attempt(machine, step, *arguments, env=None):
    """Returns the last line of the output. If it fails, shows all of it and returns None."""
    path = LOGS / f"{machine.name}-{step}.txt"
    env = {"REPLAYDB_TEST_STORES": machine.path(STORES), **(env or {})}
    with path.open("w") as log:
        passed = machine.run_python(*arguments, log=log, env=env)
    output = path.read_text(errors="replace").strip()
    last_line = output.rpartition("\n")[2]
    say(f"{machine.name}: {last_line}" if passed else f"{machine.name}: FAILED\n{output}")
    return last_line if passed else None


def write_stores(machine):
    return attempt(machine, "stores", "-m", "tests.platforms.stores", machine.path(STORES / machine.name))


def run_tests(machine, short):
    tests = SHORT_TESTS if short else [CORE_TESTS] + [SHARING_TESTS] * (machine.target != WINDOWS)
    return attempt(machine, "tests", *PYTEST, *tests)


def run_ray_tests(machine):
    """`make test` does these on Linux."""
    if not confinement():
        return "SKIPPED: Ray runs only in a network namespace"
    machine.add("ray")
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DISABLE_IMPORT_WARNING": "1",
        "RAY_AUTH_MODE": "disabled",  # Under Wine, Ray aborts as it makes its token.
        "REPLAYDB_TEST_RESULTS": "NUL",  # This tells the tests that they are in the namespace.
    }
    return attempt(machine, "ray", *PYTEST, "tests/distributed/sharded/test_cluster.py", env=settings)


def install(names, machines, short):
    """Returns the outcome for what is only compiled."""
    install_from_debian({need: package for machine in machines for need, package in machine.needs.items()})
    dist = WORK / "dist"
    source = Source(dist)
    for machine in machines:
        wheel = source.wheel(machine.target, machine.version, dist, optimise=not short)
        machine.install(wheel, TEST_TOOLS if short else TEST_TOOLS + MORE_PACKAGES)
    if "macos" not in names:
        return {}
    targets = [MACOS_ARM] if short else [MACOS_ARM, MACOS_X86]
    for target in targets:
        source.wheel(target, PYTHONS[-1], dist, optimise=False)
    return {target.name: "compiled and linked, NOT RUN" for target in targets}


def check(machines, short):
    """Returns each one's outcome."""
    for folder in (STORES, LOGS):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(os.cpu_count()) as pool:
        for machine in machines:
            stack.enter_context(machine.started())
        say("Writing stores on each platform")
        if None in list(pool.map(write_stores, machines)):
            sys.exit("FAILED: a platform could not write its stores")
        say(f"Running the tests. Their output goes to {LOGS.relative_to(ROOT)}")
        tested = pool.map(lambda machine: run_tests(machine, short), machines)
        outcomes = {machine.name: outcome for machine, outcome in zip(machines, tested, strict=True)}
        for machine in machines:
            if machine.target == WINDOWS and not short:
                outcomes["windows, Ray"] = run_ray_tests(machine)
        return {name: outcome or "FAILED" for name, outcome in outcomes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PLATFORM", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--short", action="store_true", help="unoptimised kernels, and fewer tests")
    arguments = parser.parse_args()
    names = arguments.names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(NAMES)}")
    if HOST is None:
        sys.exit("FAILED: this needs Linux, on x86-64 or Arm")

    chosen = [machine() for name, machine in MACHINES.items() if name in names]
    outcomes = {machine.name: f"SKIPPED: {machine.why_not}" for machine in chosen if machine.why_not}
    machines = [machine for machine in chosen if not machine.why_not]
    outcomes |= install(names, machines, arguments.short)
    outcomes |= check(machines, arguments.short)
    print(*(f"{name:14}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit("FAILED" in outcomes.values())


if __name__ == "__main__":
    main()
