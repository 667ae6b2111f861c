"""Records demonstrations from two cameras. Kill it at any moment: run it again, and it goes on.

    python examples/record_cameras.py runs/demos --episodes 60

Every finished episode is checkpointed, so a kill loses at most the one in progress. With --kill-after it
kills itself in the middle of an episode, to show that.
"""

import argparse
import os

from toy_arm import LONGEST, ToyArm

import replaydb as rdb


def record(store, episodes, kill_after=None):
    arm, progress = ToyArm(seed=0), {"episodes": 0}
    with rdb.Buffer(None, store, fields={"obs/images": rdb.Field(compress="video")}) as buf:
        if buf.track(progress=progress, rng=arm.rng):
            print(f"Found {progress['episodes']} episodes with {len(buf):,} steps", flush=True)
        while progress["episodes"] < episodes:
            obs = arm.reset()
            for _ in range(LONGEST):
                action = arm.expert_action()
                buf.add(obs=obs, action=action)
                obs, success = arm.step(action)
                if success:
                    break
                if progress["episodes"] == kill_after:
                    os.kill(os.getpid(), 9)  # SIGKILL, a name that Windows lacks.
            buf.end_episode(attrs={"task": "reach the red cube", "success": success})
            progress["episodes"] += 1
            buf.checkpoint()
        kilobytes = buf.stats()["data_bytes"] / max(len(buf), 1) / 1000
        print(f"Recorded {progress['episodes']} episodes with {len(buf):,} steps, {kilobytes:.1f} kB each")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--episodes", type=int, default=60)
    parser.add_argument("--kill-after", type=int, metavar="EPISODES")
    record(**vars(parser.parse_args()))
