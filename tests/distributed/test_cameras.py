"""Lossy fields and `resize=`, through a connection and over shards."""

import numpy as np
import pytest
import simplejpeg

import replaydb as rdb
from tests.buffer.test_cameras import psnr, scene
from tests.distributed.twins import ids_of


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_frames_and_files_are_recorded_and_scaled(twins, codec):
    both = twins(None, fields={"obs": rdb.Field(compress=codec)})
    frames = np.stack([scene(t) for t in range(9)])
    both.extend({"obs": frames[:3], "next_obs": frames[1:4], "n": np.arange(3)})
    both.extend({"obs": frames[3:6], "next_obs": frames[4:7], "n": np.arange(3, 6)})
    files = [simplejpeg.encode_jpeg(frame, 95) for frame in frames[6:]]
    both.extend({"obs": files[:2], "next_obs": files[1:], "n": np.arange(6, 8)}, stream=1)
    ids = ids_of(both.remote, range(8))
    found = both.remote.get(ids)
    assert min(map(psnr, found["obs"], frames)) > 30
    assert np.array_equal(found["obs"][1:6], found["next_obs"][:5]) and len(both.remote.episodes()) == 2
    small = both.remote.sample(6, view=rdb.Window(2), resize={"obs": (12, 16)})
    assert small["next_obs"].shape == (6, 2, 12, 16, 3)
    assert np.array_equal(small["obs"], both.remote.get(small.step_ids, resize={"obs": (12, 16)})["obs"])
