"""A small DQN in NumPy that learns CartPole, and can be killed at any moment.

    python examples/cartpole_dqn.py runs/cartpole

Run the same line again to resume. Each checkpoint holds the buffer and everything else that decides what
happens next, so a resumed run ends with exactly the weights of one that was never stopped.
"""

import argparse
import itertools
import threading

import gymnasium as gym
import numpy as np
from tqdm import tqdm

import replaydb as rdb

STEPS = 18_000
LAYER_SIZES = (4, 64, 64, 1)
LEARNING_RATE = 2e-3
TARGET_RATE = 0.01
BATCH_SIZE = 64
RETURNS = rdb.NStep(10, gamma=0.99)
WARM_UP_STEPS = 1_000
TRAIN_EVERY = 2
TIME_LIMIT = 500
OBS_SCALE = np.float32([1.0, 1.0, 0.1, 1.0])  # The pole's angle is small, and matters most.
MIRROR = np.float32([[-1], [1]])  # By action: left, right.


def new_agent(rng):
    """The network, its slowly moving target and Adam's state, as a dict that the buffer can track."""
    weights = []
    for inputs, outputs in itertools.pairwise(LAYER_SIZES):
        weights.append(rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32))
        weights.append(np.zeros(outputs, np.float32))
    return {
        "weights": weights,
        "target": [w.copy() for w in weights],
        "adam_mean": [np.zeros_like(w) for w in weights],
        "adam_square": [np.zeros_like(w) for w in weights],
        "updates": 0,
    }


def forward(weights, obs, action):
    """Returns the input of each layer, then Q(obs, action).

    Pushing left is pushing right in a mirror, so the network learns only the value of pushing right.
    """
    layers = [obs * MIRROR[action] / OBS_SCALE]
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        layers.append(np.maximum(layers[-1] @ matrix + bias, 0))
    return [*layers, layers[-1] @ weights[-2] + weights[-1]]


def best_action(weights, obs):
    left, right = (forward(weights, obs, action)[-1][..., 0] for action in (0, 1))
    return (right > left).astype(int)


def gradients(agent, batch):
    """Of the Huber loss between Q(obs, action) and the double-DQN target."""
    weights = agent["weights"]
    next_q = forward(agent["target"], batch["next_obs"], best_action(weights, batch["next_obs"]))[-1][:, 0]
    target = batch["reward"] + batch.discount * next_q  # The discount is 0 where the pole fell.

    *inputs, q = forward(weights, batch["obs"], batch["action"])
    error = np.clip(q - target[:, None], -1, 1) / BATCH_SIZE
    result = []
    for layer_input, matrix in zip(inputs[::-1], weights[-2::-2], strict=True):
        result = [layer_input.T @ error, error.sum(axis=0), *result]
        error = (error @ matrix.T) * (layer_input > 0)
    return result


def learn(agent, batch, learning_rate):
    """One step of Adam, then a small step of the target toward the network."""
    agent["updates"] += 1
    step_size = learning_rate * (1 - 0.999 ** agent["updates"]) ** 0.5 / (1 - 0.9 ** agent["updates"])
    arrays = (agent[name] for name in ("weights", "target", "adam_mean", "adam_square"))
    for gradient, weight, target, mean, square in zip(gradients(agent, batch), *arrays, strict=True):
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient * gradient - square)
        weight -= step_size * mean / (np.sqrt(square) + 1e-8)
        target += TARGET_RATE * (weight - target)


def evaluate(weights, episodes=20):
    """The mean return without exploration. A random policy gets about 22; the most is 500."""
    env, total = gym.make("CartPole-v1"), 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=2_000 + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(int(best_action(weights, obs)))
            total += reward
    return total / episodes


class Run:
    """Everything outside the buffer that decides what happens next."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.agent = new_agent(self.rng)
        self.env = gym.make("CartPole-v1").unwrapped  # No hidden wrapper state: we count the time limit.
        self.obs, _ = self.env.reset(seed=seed)
        self.step = self.episode_step = 0

    def state_dict(self):
        return {
            "step": self.step,
            "episode_step": self.episode_step,
            "obs": self.obs,
            "cart": self.env.state,
        }

    def load_state_dict(self, state):
        self.step, self.episode_step = state["step"], state["episode_step"]
        self.obs, self.env.state = state["obs"], state["cart"]

    def act(self, epsilon):
        """Takes one step in the environment, and returns it as a row."""
        obs = self.obs
        explore = self.rng.random() < epsilon
        action = int(self.rng.integers(2) if explore else best_action(self.agent["weights"], obs))
        next_obs, reward, terminated, _, _ = self.env.step(action)
        self.step += 1
        self.episode_step += 1
        truncated = self.episode_step == TIME_LIMIT
        self.obs = next_obs
        if terminated or truncated:
            self.obs, _ = self.env.reset()
            self.episode_step = 0
        return {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }


def train(path, steps, seed, checkpoint_every):
    run = Run(seed)
    with rdb.Buffer(100_000, path, seed=seed) as buf:  # This line both starts and resumes.
        if buf.track(agent=run.agent, run=run, rng=run.rng, env_rng=run.env.np_random):
            print(f"Resuming at step {run.step:,} with {len(buf):,} rows", flush=True)

        tqdm.set_lock(threading.RLock())  # Its own may be a semaphore, which a kill would leak.
        bar = tqdm(range(run.step, steps), initial=run.step, total=steps, unit="step", disable=None)
        for step in bar:
            progress, episode_return = step / steps, run.episode_step + 1  # Each step pays 1.
            row = run.act(epsilon=max(0.05, 1 - 5 * progress))
            buf.add(row)
            if row["terminated"] or row["truncated"]:
                bar.set_postfix({"return": episode_return}, refresh=False)
            if step >= WARM_UP_STEPS and step % TRAIN_EVERY == 0:
                learn(run.agent, buf.sample(BATCH_SIZE, view=RETURNS), LEARNING_RATE * (1 - progress))
            if run.step % checkpoint_every == 0 or run.step == steps:
                buf.checkpoint({"step": run.step})  # The buffer and the agent, in one atomic commit.
    return run.agent["weights"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", nargs="?", default="runs/cartpole", help="the store; resumed if it exists")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint-every", type=int, default=2_000, metavar="STEPS")
    args = parser.parse_args()
    if min(args.steps, args.checkpoint_every) < 1:
        parser.error("--steps and --checkpoint-every must be at least 1")
    try:
        weights = train(args.path, args.steps, args.seed, args.checkpoint_every)
    except rdb.ReplayError as error:
        raise SystemExit(f"Error: {error}") from error
    print(f"Mean return: {evaluate(weights):.0f}")


if __name__ == "__main__":
    main()
