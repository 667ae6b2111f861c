"""Builds a wheel for each platform, and tests it there. Each opens the stores that the others wrote.

python .ci/platforms.py [--short] [PLATFORM ...]
"""

import argparse
import contextlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from machines import MACHINES, MORE_PACKAGES, TEST_TOOLS, install_from_debian
from targets import BUILD, HOST, MACOS_ARM, MACOS_X86, PYTHONS, ROOT, WINDOWS, say
from wheels import Source

WORK = BUILD / "platforms"
STORES, LOGS = WORK / "stores", WORK / "logs"
CORE_TESTS, SHARING_TESTS = "@tests/platforms/core.txt", "@tests/platforms/sharing.txt"
SHORT_TESTS = ["tests/platforms", "tests/test_golden.py", "tests/kernels"]
NAMES = [*MACHINES, "macos"]


def attempt(machine, step, *arguments):
    """Returns the last line of the output. If it fails, shows all of it and returns None."""
    path = LOGS / f"{machine.name}-{step}.txt"
    with path.open("w") as log:
        passed = machine.run_python(*arguments, log=log, env={"REPLAYDB_TEST_STORES": machine.path(STORES)})
    output = path.read_text(errors="replace").strip()
    last_line = output.rpartition("\n")[2]
    say(f"{machine.name}: {last_line}" if passed else f"{machine.name}: FAILED\n{output}")
    return last_line if passed else None


def write_stores(machine):
    return attempt(machine, "stores", "-m", "tests.platforms.stores", machine.path(STORES / machine.name))


def run_tests(machine, short):
    tests = SHORT_TESTS if short else [CORE_TESTS] + [SHARING_TESTS] * (machine.target != WINDOWS)
    return attempt(
        machine,
        "tests",
        "-m",
        "pytest",
        "-q",
        "-rfEs",
        "--durations=20",
        "--timeout=1200",
        "-pno:cacheprovider",
        *tests,
    )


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
        outcomes = pool.map(lambda machine: run_tests(machine, short), machines)
        return {
            machine.name: outcome or "FAILED" for machine, outcome in zip(machines, outcomes, strict=True)
        }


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
