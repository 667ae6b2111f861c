"""A DQN whose environments, replay buffer and learning all run inside one jitted scan.

    python examples/gymnax_dqn.py runs/gymnax

It learns CartPole, and can be killed at any moment. Run the same line again to resume: it ends with exactly
the weights of a run that was never stopped. It needs gymnax and optax.
"""

import argparse
import hashlib
import itertools
from functools import partial
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax

import replaydb as rdb
from replaydb.integrations.jax import DeviceBuffer

ENVS = 32
LAYER_SIZES = (4, 128, 128, 2)
BATCH_SIZE = 256
RETURNS = rdb.NStep(5, gamma=0.99)
OBS_SCALE = (1.0, 1.0, 0.1, 1.0)  # The pole's angle is small, and matters most.

ENV, ENV_PARAMS = gymnax.make("CartPole-v1")


class Run(NamedTuple):
    """Everything outside the buffer that decides what happens next."""

    step: Any
    key: Any
    weights: Any
    target: Any
    adam: Any
    obs: Any
    carts: Any


def q_values(weights, obs):
    hidden = obs / jnp.array(OBS_SCALE)
    for matrix, bias in weights[:-1]:
        hidden = jax.nn.relu(hidden @ matrix + bias)
    return hidden @ weights[-1][0] + weights[-1][1]


def reset(key):
    return jax.vmap(ENV.reset, (0, None))(jax.random.split(key, ENVS), ENV_PARAMS)


def act(key, obs, carts, action):
    """Returns the step's rows, and where the environments go on from.

    gymnax's own `step` hides the observation that ends an episode, which a time limit needs.
    """
    step_key, reset_key = jax.random.split(key)
    next_obs, carts, reward, *_ = jax.vmap(ENV.step_env, (0, 0, 0, None))(
        jax.random.split(step_key, ENVS), carts, action, ENV_PARAMS
    )
    fell = (abs(carts.x) > ENV_PARAMS.x_threshold) | (abs(carts.theta) > ENV_PARAMS.theta_threshold_radians)
    timed_out = carts.time >= ENV_PARAMS.max_steps_in_episode
    rows = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
    choose = jax.vmap(partial(jax.tree.map, jnp.where), (0, 0, 0))
    ended = jax.tree.map(lambda _: fell | timed_out, (next_obs, carts))
    return rows | {"terminated": fell, "truncated": timed_out}, choose(
        ended, reset(reset_key), (next_obs, carts)
    )


def new_run(seed, optimizer):
    key, reset_key, *keys = jax.random.split(jax.random.key(seed), 1 + len(LAYER_SIZES))
    weights = [
        (jax.random.normal(own, (inputs, outputs)) * inputs**-0.5, jnp.zeros(outputs))
        for own, (inputs, outputs) in zip(keys, itertools.pairwise(LAYER_SIZES), strict=True)
    ]
    target = jax.tree.map(jnp.copy, weights)
    return Run(jnp.int32(0), key, weights, target, optimizer.init(weights), *reset(reset_key))


def loss_of(weights, target, batch):
    """The double-DQN loss, and each row's error."""
    rows = jnp.arange(BATCH_SIZE)
    best = q_values(weights, batch["next_obs"]).argmax(axis=1)
    wanted = batch["reward"] + batch.discount * q_values(target, batch["next_obs"])[rows, best]
    errors = q_values(weights, batch["obs"])[rows, batch["action"]] - wanted
    return (batch.weights * optax.huber_loss(errors)).mean(), errors


def train_step(buf, optimizer, steps, carry, _):
    state, run = carry
    key, explore_key, action_key, env_key, sample_key = jax.random.split(run.key, 5)
    progress = run.step / steps
    explores = jax.random.uniform(explore_key, (ENVS,)) < jnp.maximum(0.05, 1 - 5 * progress)
    at_random = jax.random.randint(action_key, (ENVS,), 0, 2)
    action = jnp.where(explores, at_random, q_values(run.weights, run.obs).argmax(axis=1))
    rows, (obs, carts) = act(env_key, run.obs, run.carts, action)
    state = buf.extend(state, rows)

    batch = buf.sample(state, sample_key, BATCH_SIZE, view=RETURNS, beta=0.4 + 0.6 * progress)
    gradients, errors = jax.grad(loss_of, has_aux=True)(run.weights, run.target, batch)
    state = buf.update_priorities(state, batch.ids, errors)
    updates, adam = optimizer.update(gradients, run.adam)
    weights = optax.apply_updates(run.weights, updates)
    target = optax.incremental_update(weights, run.target, 0.01)
    return (state, Run(run.step + 1, key, weights, target, adam, obs, carts)), None


@jax.jit
def evaluate(weights):
    """The mean return without exploration. A random policy gets about 22; the most is 500."""

    def step(carry, key):
        (obs, carts), is_up = carry
        rows, going_on = act(key, obs, carts, q_values(weights, obs).argmax(axis=1))
        return (going_on, is_up & ~rows["terminated"]), is_up

    start = reset(jax.random.key(1)), jnp.ones(ENVS, bool)
    return jax.lax.scan(step, start, jax.random.split(jax.random.key(2), 500))[1].sum(axis=0).mean()


def train(path, rounds, round_steps, seed):
    steps = rounds * round_steps
    optimizer = optax.adam(optax.linear_schedule(1e-3, 0, steps))
    with DeviceBuffer(200_000, path, num_envs=ENVS, sampler=rdb.Prioritized()) as buf:
        obs = jnp.zeros(4)
        example = {
            "obs": obs,
            "action": 0,
            "reward": 0.0,
            "next_obs": obs,
            "terminated": False,
            "truncated": False,
        }
        state, run = buf.init(example), buf.restore(new_run(seed, optimizer))  # These both start and resume.
        if run.step:
            print(f"Resuming at step {run.step:,} with {buf.count(state):,} rows", flush=True)

        @partial(jax.jit, donate_argnums=0)
        def train_round(state, run):
            return jax.lax.scan(partial(train_step, buf, optimizer, steps), (state, run), length=round_steps)[
                0
            ]

        while run.step < steps:
            state, run = train_round(state, run)
            buf.checkpoint(state, run)  # The buffer and the agent, in one atomic commit.
            print(f"Step {run.step:,} of {steps:,}", flush=True)
    return run.weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", nargs="?", default="runs/gymnax", help="the store; resumed if it exists")
    parser.add_argument("--rounds", type=int, default=15, help="each ends with a checkpoint")
    parser.add_argument("--round-steps", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    weights = train(args.path, args.rounds, args.round_steps, args.seed)
    digest = hashlib.sha256(b"".join(own.tobytes() for own in jax.tree.leaves(weights))).hexdigest()
    print(f"Mean return: {evaluate(weights):.0f}. Weights: {digest[:16]}")


if __name__ == "__main__":
    main()
