"""Ape-X in small: actor processes fill one prioritized buffer, and a learner samples it under a rate limit.

    python examples/apex.py runs/apex

The task is a maze, and the agent a table of Q-values. Each actor explores at its own rate and gives its rows
their first priorities. Kill any process at any moment: an actor is replaced, and if it was the learner, the
same line resumes from the last checkpoint.
"""

import argparse
import multiprocessing
import signal
import sys
from contextlib import suppress

import numpy as np

import replaydb as rdb
from replaydb.distributed import DisconnectedError, RateLimit

MAZE = [".......#.", "..#....#.", "..#....#.", "..#......", ".....#...", "........."]
ROWS, COLUMNS = len(MAZE), len(MAZE[0])
START, GOAL = 2 * COLUMNS, COLUMNS - 1
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
TIME_LIMIT = 100
RETURNS = rdb.NStep(3, gamma=0.97)
BATCH_SIZE = 64
LEARNING_RATE = 0.3
CHECKPOINT_EVERY = 500
LIMIT = RateLimit(min_rows=500, samples_per_insert=4, tolerance=1_000)


def move(cell, action):
    """Returns the next cell, the reward and whether that is the goal."""
    row, column = cell // COLUMNS + MOVES[action][0], cell % COLUMNS + MOVES[action][1]
    if 0 <= row < ROWS and 0 <= column < COLUMNS and MAZE[row][column] != "#":
        cell = row * COLUMNS + column
    return cell, -1.0, cell == GOAL


def as_table(shared_values):
    return np.frombuffer(shared_values).reshape(ROWS * COLUMNS, len(MOVES))


def act(handle, shared_values, epsilon):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C stops the learner, and that stops the actors.
    q, rng = as_table(shared_values), np.random.default_rng()
    with suppress(DisconnectedError), handle.connect() as buf:
        while True:
            obs = START
            for step in range(1, TIME_LIMIT + 1):
                action = int(rng.integers(len(MOVES)) if rng.random() < epsilon else q[obs].argmax())
                next_obs, reward, terminated = move(obs, action)
                target = reward + RETURNS.gamma * (not terminated) * q[next_obs].max()
                buf.add(
                    obs=obs,
                    action=action,
                    reward=reward,
                    next_obs=next_obs,
                    terminated=terminated,
                    truncated=step == TIME_LIMIT,
                    priority=abs(target - q[obs, action]),
                )
                if terminated:
                    break
                obs = next_obs


def learn(buf, q):
    batch = buf.sample(BATCH_SIZE, view=RETURNS)  # Waits while the actors are behind.
    taken = batch["obs"], batch["action"]
    errors = batch["reward"] + batch.discount * q[batch["next_obs"]].max(axis=1) - q[taken]
    q[taken] += LEARNING_RATE * batch.weights * errors
    buf.update_priorities(batch.ids, np.abs(errors))


def greedy_steps(q):
    """How many steps the policy takes to the goal; None if it does not get there."""
    cell = START
    for step in range(1, TIME_LIMIT + 1):
        cell, _, arrived = move(cell, q[cell].argmax())
        if arrived:
            return step
    return None


def train(path, updates, actor_count):
    context = multiprocessing.get_context("spawn")
    shared_values = context.RawArray("d", ROWS * COLUMNS * len(MOVES))
    q = as_table(shared_values)
    with rdb.Buffer(20_000, path, sampler=rdb.Prioritized(), save_on_close=False) as buf:
        done, q[:] = buf.meta.get("updates", 0), buf.meta.get("q", 0)
        if done:
            print(f"Resuming at update {done:,} with {len(buf):,} rows", flush=True)
        handle, actors = buf.share(rate_limit=LIMIT), {}
        epsilons = 0.4 ** np.linspace(1, 4, actor_count)
        for update in range(done + 1, updates + 1):
            for epsilon in epsilons:
                if epsilon not in actors or not actors[epsilon].is_alive():
                    actors[epsilon] = context.Process(target=act, args=(handle, shared_values, epsilon))
                    actors[epsilon].start()
            learn(buf, q)
            if update % CHECKPOINT_EVERY == 0 or update == updates:
                rows = buf.checkpoint({"updates": update, "q": q}).rows
                print(f"Update {update:,}: {rows:,} rows saved", flush=True)
    for actor in actors.values():  # Closing the buffer has told them to stop.
        actor.join()
    return q


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="the store's directory")
    parser.add_argument("--updates", type=int, default=3_000)
    parser.add_argument("--actors", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.actors < 1:
        parser.error("--actors must be at least 1")
    try:
        steps = greedy_steps(train(arguments.path, arguments.updates, arguments.actors))
    except rdb.ReplayError as error:
        sys.exit(f"Error: {error}")
    print(f"The policy reaches the goal in {steps} steps" if steps else "The policy misses the goal")


if __name__ == "__main__":
    main()
