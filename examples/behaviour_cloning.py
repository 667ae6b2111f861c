"""Behaviour cloning with action chunks, from the demonstrations that record_cameras.py has stored.

    python examples/record_cameras.py runs/demos --episodes 200
    python examples/behaviour_cloning.py runs/demos

The buffer does the filtering, the split, the statistics, the chunks with their masks, and the scaling.
"""

import argparse

import numpy as np
import torch
from torch import nn
from toy_arm import LONGEST, ToyArm

import replaydb as rdb

CHUNK, SIZE = 8, (24, 32)
READ = {"view": rdb.Offsets({"action": range(CHUNK)}), "resize": {"obs/images": SIZE}}


class Policy(nn.Module):
    """Finds a few keypoints in each camera, and maps them and the state to the next actions."""

    def __init__(self, stats):
        super().__init__()
        self.stats = {
            name: {k: torch.tensor(v).float() for k, v in own.items()} for name, own in stats.items()
        }
        self.eyes = nn.Conv2d(6, 8, 3, padding=1, groups=2)
        self.grid = torch.cartesian_prod(*(torch.linspace(-2, 2, side) for side in SIZE))
        self.head = nn.Sequential(nn.Linear(18, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU())
        self.head.append(nn.Linear(128, 2 * CHUNK))

    def normalised(self, name, values):
        return (values - self.stats[name]["mean"]) / self.stats[name]["std"]

    def forward(self, obs):
        images = [self.normalised(f"obs/images/{name}", obs["images"][name]) for name in ("top", "wrist")]
        keypoints = self.eyes(torch.cat(images, 3).permute(0, 3, 1, 2)).flatten(2).softmax(2) @ self.grid
        state = self.normalised("obs/state", obs["state"])
        moves = self.head(torch.cat([keypoints.flatten(1), state], 1)).view(-1, CHUNK, 2)
        return (state[:, None] + moves) * self.stats["action"]["std"] + self.stats["action"]["mean"]

    def loss(self, batch):
        errors = (self(batch["obs"]) - batch["action"]) / self.stats["action"]["std"]
        return errors.abs()[batch.masks["action"]].mean()  # Not the steps past an episode's end.


def succeeds(policy, arm):
    obs = arm.reset()
    for _ in range(0, LONGEST, CHUNK // 2):
        images = {name: torch.tensor(image)[None] for name, image in obs["images"].items()}
        chunk = policy({"images": images, "state": torch.tensor(obs["state"])[None]})[0]
        for action in chunk[: CHUNK // 2].numpy():
            obs, success = arm.step(action)
            if success:
                return True
    return False


def train(store, steps):
    torch.manual_seed(0)
    with rdb.open(store, readonly=True) as buf:
        buf.reseed(0)
        demos, held_out = buf.select([e for e in buf.episodes() if e.attrs["success"]]).split(0.1)
        policy = Policy(demos.field_stats())
        optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
        with demos.loader(32, device="cpu", **READ) as batches:
            for step in range(steps + 1):
                if step % max(steps // 4, 1) == 0:
                    losses = [policy.loss(batch.torch()).item() for batch in held_out.epoch(256, **READ)]
                    print(f"Step {step:,}: the loss on held-out episodes is {np.mean(losses):.3f}")
                optimizer.zero_grad()
                policy.loss(next(batches)).backward()
                optimizer.step()
    with torch.no_grad():
        arm = ToyArm(1, *SIZE)
        print(f"The policy succeeds in {sum(succeeds(policy, arm) for _ in range(50))} of 50 new episodes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--steps", type=int, default=600)
    train(**vars(parser.parse_args()))
