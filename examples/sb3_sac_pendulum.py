"""Trains Stable-Baselines3's SAC on Pendulum twice: with the stock replay buffer, and with replaydb's.

    pip install "replaydb[sb3]"
    python examples/sb3_sac_pendulum.py

It takes a few minutes on one core. A random policy gets about -1200, and a good one about -150.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tqdm import tqdm

from replaydb.integrations.sb3 import ReplayBuffer


def train(name, args, **buffer_options):
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=1e-3,
        batch_size=128,
        policy_kwargs={"net_arch": [64, 64]},
        seed=args.seed,
        device="cpu",
        **buffer_options,
    )
    with tqdm(total=args.steps, desc=name, unit="step", disable=None) as bar:

        def on_step(*_):
            bar.update()
            return True

        model.learn(args.steps, callback=on_step)
    mean, deviation = evaluate_policy(model, make_vec_env("Pendulum-v1", seed=1_000), args.episodes)
    print(f"{name}: mean return {mean:.0f} ± {deviation:.0f} over {args.episodes} episodes", flush=True)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--episodes", type=int, default=30, help="for the evaluation")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # The networks are too small for more.

    train("stock buffer", args)
    with tempfile.TemporaryDirectory() as folder:
        options = {"path": Path(folder, "replay")}  # Checkpointed as it goes, in case the run is killed.
        model = train("replaydb", args, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options)

        saved = Path(folder, "replay.pkl")
        model.save_replay_buffer(saved)  # Pins a checkpoint, and writes a pointer to it.
        print(f"Saved {model.replay_buffer.size():,} steps; the .pkl has {saved.stat().st_size:,} bytes")
        model.replay_buffer.close()


if __name__ == "__main__":
    main()
