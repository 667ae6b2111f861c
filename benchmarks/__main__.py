"""The command line: runs sections, prints their tables and keeps their results as JSON."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.metadata
import json
import os
import platform
import re
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import click

from benchmarks.harness import BUILD, RESULTS, Bench, Unavailable
from benchmarks.results import Result, markdown, shortfalls

# Each is a module here whose `run(bench)` yields results, and whose docstring gives the method.
SECTIONS = (
    "basics",
    "sampling",
    "reverb",
    "views",
    "samplers",
    "curation",
    "release",
    "scaling",
    "pixels",
    "large_pixels",
    "sizes",
    "cameras",
    "device_torch",
    "device_jax",
    "checkpoints",
    "writes",
    "memory",
    "kills",
    "adapter",
    "compat",
    "compat_rings",
    "distributed",
    "sharded",
)
PACKAGES = (
    "replaydb",
    "numpy",
    "stable-baselines3",
    "cpprb",
    "tianshou",
    "torchrl",
    "torch",
    "jax",
    "flashbax",
)


def describe_machine() -> dict[str, Any]:
    # A virtual machine may give a whole line of processors one name. The family tells them apart.
    about = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    cpu = f"{about['model name']} (family {about['cpu family']})" if len(about) == 2 else platform.machine()
    versions = {}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "python": platform.python_version(),
        **versions,
    }


def run_section(name: str, bench: Bench) -> tuple[list[Result], bool]:
    """Prints one section's table. Returns its results, and whether it did not fail."""
    results: list[Result] = []
    start = time.perf_counter()
    finished = True
    try:
        module = importlib.import_module(f"benchmarks.{name}")
        click.echo(f"\n## {name}: {(module.__doc__ or '').strip().splitlines()[0]}\n")
        results.extend(result for result in module.run(bench) if result.values)
    except Unavailable as error:
        bench.skip("the rest" if results else "the whole section", error)
    except Exception:
        traceback.print_exc()
        finished = False
    gc.collect()
    if results:
        click.echo(markdown(results))
    click.echo(f"\n({name} {'took' if finished else 'FAILED after'} {time.perf_counter() - start:.0f} s)")
    return results, finished


def print_list(heading: str, lines: list[str]) -> None:
    click.echo(f"\n{heading}: {len(lines)}" + "".join(f"\n- {line}" for line in lines))


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--quick", is_flag=True, help="Small sizes, to check that it works. The figures mean little.")
@click.option("--only", default="", metavar="NAMES", help="Contenders to run, such as replaydb,numpy.")
@click.option("--device", default="cpu", help="Where the device sections run, such as cuda or cuda:1.")
def main(sections: tuple[str, ...], quick: bool, only: str, device: str) -> None:
    """Run the benchmarks: all sections, or those named.

    Results go to build/benchmarks/results.json, replacing those of the same sections. A run with --quick
    or --only goes to partial.json beside it.
    """
    BUILD.mkdir(parents=True, exist_ok=True)
    contenders = frozenset(name.strip().lower() for name in only.split(",") if name.strip())
    output = BUILD / "partial.json" if quick or contenders else RESULTS
    machine = describe_machine()
    click.echo(", ".join(f"{key} {value}" for key, value in machine.items()))
    failed, missed, behind, skipped = [], [], [], []
    for name in sections or SECTIONS:
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=BUILD) as scratch:
            bench = Bench(Path(scratch), quick, contenders, device)
            results, finished = run_section(name, bench)
        skipped += [f"{name}: {line}" for line in bench.skipped]
        behind += [f"{name}: {line}" for result in results for line in shortfalls(result)]
        missed += [f"{name}: {r.title}" for r in results if any(v.met is False for v in r.verdicts())]
        if not finished:
            failed.append(name)
            continue
        kept = json.loads(output.read_text())["sections"] if output.exists() else {}
        kept[name] = [result.as_json() for result in results]
        output.write_text(json.dumps({"machine": machine, "sections": kept}, indent=1))
    print_list("Rows that missed a target", missed)
    print_list("Rows where replaydb is behind a peer", behind)
    print_list("Skipped", skipped)
    if quick:
        click.echo("The targets are set for the full sizes, not for --quick.")
    if failed:
        raise click.ClickException(f"These sections failed: {', '.join(failed)}")
    click.echo(f"Results: {output}")


if __name__ == "__main__":
    main()
