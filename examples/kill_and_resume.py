"""Shows that a run killed with SIGKILL resumes exactly.

    python examples/kill_and_resume.py

Trains cartpole_dqn.py twice, in a temporary directory: once undisturbed, and once killed partway and started
again with the same command line. Exits non-zero unless both end with the same weights, and the agent learned.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cartpole_dqn

import replaydb as rdb

CHECKPOINTS_PER_RUN = 20
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # The matrices are too small for more.


def start(store, args):
    every = max(args.steps // CHECKPOINTS_PER_RUN, 1)
    options = [f"--steps={args.steps}", f"--seed={args.seed}", f"--checkpoint-every={every}"]
    return subprocess.Popen(
        [sys.executable, cartpole_dqn.__file__, store, *options], env=os.environ | ONE_THREAD
    )


def run_to_the_end(store, args):
    with start(store, args) as trainer:
        if trainer.wait() != 0:
            sys.exit(f"FAILED: training exited with status {trainer.returncode}")


def saved_step(store):
    """The step of the newest checkpoint. Reading is safe while the trainer writes."""
    try:
        with rdb.open(store, readonly=True) as buf:
            return buf.meta.get("step", 0)
    except FileNotFoundError:
        return 0


def run_and_kill(store, args):
    with start(store, args) as trainer:
        try:
            while trainer.poll() is None and saved_step(store) < 0.4 * args.steps:
                time.sleep(0.1)
        finally:
            had_ended = trainer.poll() is not None
            trainer.kill()  # SIGKILL, or on Windows TerminateProcess.
    step = saved_step(store)
    if had_ended or step == args.steps:
        sys.exit(f"FAILED: training ended (status {trainer.returncode}) before it could be killed")
    print(f"\nKilled with SIGKILL. The last checkpoint is at step {step:,} of {args.steps:,}.")


def final_weights(store):
    agent = {}
    with rdb.open(store, readonly=True) as buf:
        buf.track(agent=agent)
    return agent["weights"]


def digest(weights):
    return hashlib.sha256(b"".join(array.tobytes() for array in weights)).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=cartpole_dqn.STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--min-return", type=float, default=150, help="the mean return to beat")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="replaydb-demo-") as folder:
        undisturbed, killed = Path(folder, "undisturbed"), Path(folder, "killed")
        print("1. Train without interruption", flush=True)
        run_to_the_end(undisturbed, args)
        print("\n2. Train again from the start, and kill the process partway", flush=True)
        run_and_kill(killed, args)
        print("\n3. Run the same command line again", flush=True)
        run_to_the_end(killed, args)
        expected, resumed = final_weights(undisturbed), final_weights(killed)

    print(f"\nSHA-256 of the final weights\n  uninterrupted       {digest(expected)}")
    print(f"  killed and resumed  {digest(resumed)}")
    if digest(resumed) != digest(expected):
        sys.exit("FAILED: the weights differ")
    mean_return = cartpole_dqn.evaluate(resumed)
    if mean_return <= args.min_return:
        sys.exit(f"FAILED: the mean return is {mean_return:.0f}, not above {args.min_return:g}")
    print(
        f"OK: the weights are bit-identical, and the mean return is {mean_return:.0f} (random play: about 22)"
    )


if __name__ == "__main__":
    main()
