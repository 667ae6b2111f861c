"""A stand-in for a robot, for the camera examples: a gripper that moves over a table to a cube."""

import numpy as np

REACH = 0.06  # How near counts as success. The table is a unit square.
LONGEST = 40


class ToyArm:
    def __init__(self, seed, height=96, width=128):
        self.rng = np.random.default_rng(seed)
        self.y, self.x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")

    def reset(self):
        self.gripper, self.cube = self.rng.uniform(0.1, 0.9, (2, 2))
        return self.observe()

    def step(self, action):
        """The action is where the gripper should be, in millimetres. Returns the observation, and success."""
        self.gripper = self.gripper + np.clip(action / 1000 - self.gripper, -0.05, 0.05)
        return self.observe(), bool(np.linalg.norm(self.gripper - self.cube) < REACH)

    def expert_action(self):
        towards = np.clip(self.cube - self.gripper, -0.04, 0.04) + self.rng.normal(0, 0.005, 2)
        return np.float32(1000 * (self.gripper + towards))

    def observe(self):
        cameras = {"top": self.render(np.zeros(2)), "wrist": self.render(self.gripper - 0.5)}
        return {"images": cameras, "state": np.float32(1000 * self.gripper)}

    def render(self, corner):
        y, x = self.y + corner[0], self.x + corner[1]
        image = np.repeat(90 + 15 * np.sin(9 * x + 4 * y)[..., None], 3, axis=2).astype(np.uint8)
        for (at_y, at_x), colour in ((self.cube, (230, 40, 40)), (self.gripper, (40, 90, 230))):
            image[(abs(y - at_y) < 0.05) & (abs(x - at_x) < 0.05)] = colour
        return image
