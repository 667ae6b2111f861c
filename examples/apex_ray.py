"""Ape-X on a Ray cluster: actors write to a sharded buffer, and a learner loads from it under a rate limit.

    python examples/apex_ray.py runs/apex-ray                       # On this machine.
    python examples/apex_ray.py /shared/apex --address auto --shards 4 --actors 32

The maze and the agent are those of apex.py. Every node must see the path, unless you give a --mirror. Ray
replaces an actor or a shard that dies. If the learner does, the same line resumes from the last checkpoint.
"""

import argparse
import sys

import apex
import numpy as np
import ray

import replaydb as rdb
from replaydb.distributed import RateLimit, ShardedBuffer

ray.cloudpickle.register_pickle_by_value(apex)  # So that the other nodes need no copy of it.

LIMIT = RateLimit(min_rows=500, samples_per_insert=4, tolerance=4_000)
PUBLISH_EVERY, FETCH_EVERY = 20, 100  # Updates of the learner, and steps of an actor.


@ray.remote(num_cpus=0)
class Parameters:
    def __init__(self, q):
        self.q = q

    def put(self, q):
        self.q = q

    def get(self):
        return self.q


# The maze needs no core of its own. A real environment would ask for one.
@ray.remote(num_cpus=0, max_retries=-1, retry_exceptions=[TimeoutError])
def act(buf, parameters, epsilon):
    rng, obs, length = np.random.default_rng(), apex.START, 0
    with buf.writer() as writer:
        while True:
            q = ray.get(parameters.get.remote())
            for _ in range(FETCH_EVERY):
                action = int(rng.integers(len(apex.MOVES)) if rng.random() < epsilon else q[obs].argmax())
                next_obs, reward, terminated = apex.move(obs, action)
                target = reward + apex.RETURNS.gamma * (not terminated) * q[next_obs].max()
                length += 1
                writer.add(  # Waits only while the learner is behind.
                    obs=obs,
                    action=action,
                    reward=reward,
                    next_obs=next_obs,
                    terminated=terminated,
                    truncated=length == apex.TIME_LIMIT,
                    priority=abs(target - q[obs, action]),
                )
                obs, length = (
                    (apex.START, 0) if terminated or length == apex.TIME_LIMIT else (next_obs, length)
                )


def learn(loader, q):
    batch = next(loader)  # Waits while the actors are behind.
    taken = batch["obs"], batch["action"]
    errors = batch["reward"] + batch.discount * q[batch["next_obs"]].max(axis=1) - q[taken]
    q[taken] += apex.LEARNING_RATE * batch.weights * errors
    loader.update_priorities(batch.ids, np.abs(errors))


def train(buf, updates, actor_count):
    q = np.zeros((apex.ROWS * apex.COLUMNS, len(apex.MOVES)))
    done, q[:] = buf.meta.get("updates", 0), buf.meta.get("q", 0)
    if done:
        print(f"Resuming at update {done:,} with {len(buf):,} rows", flush=True)
    parameters = Parameters.remote(q)
    actors = [act.remote(buf, parameters, epsilon) for epsilon in 0.4 ** np.linspace(1, 4, actor_count)]
    try:
        with buf.loader(apex.BATCH_SIZE, view=apex.RETURNS) as loader:
            for update in range(done + 1, updates + 1):
                learn(loader, q)
                if update % PUBLISH_EVERY == 0:
                    parameters.put.remote(q)
                    ray.get(ray.wait(actors, timeout=0)[0])  # Raises if an actor has failed for good.
                if update % apex.CHECKPOINT_EVERY == 0 or update == updates:
                    loader.flush()
                    rows = buf.checkpoint({"updates": update, "q": q}).rows
                    print(f"Update {update:,}: {rows:,} rows saved", flush=True)
    finally:
        for actor in actors:
            ray.cancel(actor, force=True)
    return q


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="the store's directory")
    parser.add_argument("--address", default="local", help="of a running Ray cluster, or auto")
    parser.add_argument("--mirror", help="a URL for the checkpoints, if the nodes share no file system")
    parser.add_argument("--updates", type=int, default=3_000)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--actors", type=int, default=2)
    arguments = parser.parse_args()
    if not 1 <= arguments.shards <= arguments.actors:
        parser.error("each actor's stream stays on one shard, so --shards must be from 1 to --actors")
    ray.init(address=arguments.address, include_dashboard=False)
    try:
        with ShardedBuffer(
            20_000,
            arguments.path,
            shards=arguments.shards,
            sampler=rdb.Prioritized(),
            rate_limit=LIMIT,
            mirror=arguments.mirror,
            save_on_close=False,
        ) as buf:
            steps = apex.greedy_steps(train(buf, arguments.updates, arguments.actors))
    except rdb.ReplayError as error:
        sys.exit(f"Error: {error}")
    print(f"The policy reaches the goal in {steps} steps" if steps else "The policy misses the goal")


if __name__ == "__main__":
    main()
