"""A torch DQN that learns CartPole in 256 environments, with its replay buffer on the device.

    python examples/vector_dqn_torch.py runs/vector --device cpu

It can be killed at any moment. Run the same line again to resume: it ends with exactly the weights of a run
that was never stopped.
"""

import argparse
import copy
import hashlib

import gymnasium as gym
import torch
from torch import nn

import replaydb as rdb
from replaydb.integrations.torch import DeviceBuffer

ENVS = 256
BATCH_SIZE = 512
RETURNS = rdb.NStep(5, gamma=0.99)
OBS_SCALE = (1.0, 1.0, 0.1, 1.0)  # The pole's angle is small, and matters most.


class Carts:
    """Gymnasium's vectorised CartPole, in tensors, and with a state that the buffer can track."""

    STATE = ("state", "steps", "prev_done")

    def __init__(self, count, seed, device):
        self.envs, self.device = gym.make_vec("CartPole-v1", count, "vector_entry_point"), device
        self.obs = self._seen(self.envs.reset(seed=seed)[0])

    def _seen(self, obs):
        return torch.as_tensor(obs, device=self.device) / torch.tensor(OBS_SCALE, device=self.device)

    def step(self, action):
        """Returns the step's rows, and which environments it only reset."""
        obs, was_reset = self.obs, self.envs.prev_done.copy()
        next_obs, reward, terminated, truncated, _ = self.envs.step(action.cpu().numpy())
        self.obs = self._seen(next_obs)
        rows = {"obs": obs, "action": action, "reward": reward, "next_obs": self.obs}
        return rows | {"terminated": terminated, "truncated": truncated}, was_reset

    def state_dict(self):
        return {"obs": self.obs} | {name: getattr(self.envs, name) for name in self.STATE}

    def load_state_dict(self, state):
        self.obs = state["obs"]
        for name in self.STATE:
            setattr(self.envs, name, state[name])


def learn(net, target, optimizer, batch):
    with torch.no_grad():
        best = net(batch["next_obs"]).argmax(dim=1, keepdim=True)
        wanted = batch["reward"] + batch.discount * target(batch["next_obs"]).gather(1, best)[:, 0]
    q = net(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    optimizer.zero_grad()
    nn.functional.huber_loss(q, wanted).backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), net.parameters(), strict=True):
            slow.lerp_(fast, 0.01)


@torch.no_grad()
def evaluate(net, device):
    """The mean return without exploration. A random policy gets about 22; the most is 500."""
    carts, total, is_up = Carts(32, 2_000, device), 0, True
    for _ in range(500):
        rows, _ = carts.step(net(carts.obs).argmax(dim=1))
        total, is_up = total + is_up, is_up & ~rows["terminated"]
    return total.mean()


def train(path, steps, checkpoint_every, seed, device):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    net, target = net.to(device), copy.deepcopy(net).to(device)
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    carts, progress = Carts(ENVS, seed, device), {"step": 0}

    with DeviceBuffer(
        500_000, path, num_envs=ENVS, device=device, seed=seed
    ) as buf:  # It starts and resumes.
        agent = {"net": net, "target": target, "optimizer": optimizer, "schedule": schedule}
        if buf.track(**agent, carts=carts, env_rng=carts.envs.np_random, torch=torch, progress=progress):
            print(f"Resuming at step {progress['step']:,} with {len(buf):,} rows", flush=True)
        while progress["step"] < steps:
            explores = torch.rand(ENVS, device=device) < max(0.05, 1 - 5 * progress["step"] / steps)
            with torch.no_grad():
                greedy = net(carts.obs).argmax(dim=1)
            rows, was_reset = carts.step(torch.where(explores, torch.randint_like(greedy, 2), greedy))
            buf.extend(rows, skip=was_reset)
            learn(net, target, optimizer, buf.sample(BATCH_SIZE, view=RETURNS))
            schedule.step()
            progress["step"] += 1
            if progress["step"] % checkpoint_every == 0 or progress["step"] == steps:
                buf.checkpoint_async()  # The buffer and the agent, in one atomic commit.
                print(f"Step {progress['step']:,} of {steps:,}", flush=True)
    return net


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", nargs="?", default="runs/vector", help="the store; resumed if it exists")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--checkpoint-every", type=int, default=1_000, metavar="STEPS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    net = train(args.path, args.steps, args.checkpoint_every, args.seed, args.device)
    digest = hashlib.sha256(b"".join(own.cpu().numpy().tobytes() for own in net.state_dict().values()))
    print(f"Mean return: {evaluate(net, args.device):.0f}. Weights: {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
