"""Records a PettingZoo parallel environment, and samples it jointly and by agent, as MADDPG does.

    pip install mpe2
    python examples/pettingzoo_parallel.py

One row holds one step of all agents. PettingZoo's dicts by agent name go in as they are, so the agents may
have observations of different sizes, and may leave or join in the middle of an episode.
"""

import argparse

import numpy as np
from mpe2 import simple_adversary_v3

import replaydb as rdb


def collect(env, buf, episodes):
    for number, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(number)
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        while env.agents:
            state = env.state()
            action = {agent: env.action_space(agent).sample() for agent in env.agents}
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buf.add(
                obs=obs,
                state=state,
                action=action,
                reward={agent: np.float32(value) for agent, value in reward.items()},
                next_obs=next_obs,
                next_state=env.state(),
                terminated=terminated,
                truncated=truncated,
            )
            obs = next_obs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=40)
    episodes = parser.parse_args().episodes

    env = simple_adversary_v3.parallel_env(max_cycles=25)
    buf = rdb.Buffer(100_000, fields={"state": rdb.Field(shared=True)}, seed=0)
    collect(env, buf, episodes)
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
