"""Records a PettingZoo parallel environment, and samples it jointly and by agent, as MADDPG does.

    pip install "replaydb[pettingzoo]" mpe2
    python examples/pettingzoo_parallel.py

One row holds one step of all agents. Each field is a dict by agent name, so the agents may have observations
of different sizes, and may leave or join in the middle of an episode.
"""

import argparse

import numpy as np
from mpe2 import simple_adversary_v3

import replaydb as rdb
from replaydb.integrations.pettingzoo import RecordParallel


def collect(env, episodes):
    for number, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(number)
    for episode in range(episodes):
        env.reset(seed=episode)
        while env.agents:
            env.step({agent: env.action_space(agent).sample() for agent in env.agents})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=40)
    episodes = parser.parse_args().episodes

    buf = rdb.Buffer(100_000, seed=0)
    env = RecordParallel(simple_adversary_v3.parallel_env(max_cycles=25), buf, state=True)
    collect(env, episodes)
    env.close()
    print(f"{len(buf)} rows in {len(buf.episodes())} episodes")

    joint = buf.sample(32, view=rdb.NStep(3, gamma=0.95))
    all_obs = np.concatenate([joint["obs"][agent] for agent in env.possible_agents], axis=1)
    print(f"For a central critic: obs {all_obs.shape}, state {joint['state'].shape}")

    for agent in env.possible_agents:
        own = buf.sample(32, agent=agent, view=rdb.NStep(3, gamma=0.95))
        print(f"For {agent}: obs {own['obs'].shape}, 3-step reward {own['reward'].shape}")


if __name__ == "__main__":
    main()
