import os

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose

import replaydb as rdb
from tests.formats.lerobot.pictures import numbers_in, picture
from tests.formats.lerobot.samples import ROWS, frames_of, recorded, unpacked


def rate_of(path):
    with av.open(path) as box:
        return box.streams.video[0].average_rate


@pytest.mark.parametrize("compress", ["video", "jpeg", True])
def test_an_episode_shows_its_cameras_side_by_side(tmp_path, compress):
    buf = recorded(compress=compress)
    assert rdb.export_to(buf.select([buf.episodes()[1]]), tmp_path / "out.mp4", fps=12.5) == 4
    top, wrist = np.split(frames_of(tmp_path / "out.mp4"), 2, axis=2)
    assert (numbers_in(top), numbers_in(wrist)) == ([7, 8, 9, 10], [107, 108, 109, 110])
    assert_allclose(top[:, -1, 9], [picture(0)[-1, 9]] * 4, atol=8)
    assert rate_of(tmp_path / "out.mp4") == 12.5


def test_one_camera_of_an_import_at_its_own_rate(tmp_path):
    buf = rdb.import_from(unpacked("v3", tmp_path))
    rdb.export_to(buf, tmp_path / "out.mp4", fields=["observation/images/top"])
    assert (numbers_in(frames_of(tmp_path / "out.mp4")), rate_of(tmp_path / "out.mp4")) == (ROWS, 10)


def test_a_grey_stack_of_odd_size_shows_its_newest_frame_once(tmp_path):
    frames = np.array([picture(k, (33, 65, 1))[..., 0] for k in range(8)])
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(compress=True, stack_axis=0)})
    for k in range(4):
        buf.add(obs=frames[k : k + 4], next_obs=frames[k + 1 : k + 5])
    rdb.export_to(buf, tmp_path / "out.mp4")
    shown = frames_of(tmp_path / "out.mp4")
    assert (shown.shape, numbers_in(shown)) == ((4, 34, 66, 3), [3, 4, 5, 6])


def test_many_cameras_form_a_grid(tmp_path):
    buf = rdb.Buffer(None)
    buf.add({f"camera{k}": picture(k) for k in range(4)})
    rdb.export_to(buf, tmp_path / "out.mp4")
    [frame] = frames_of(tmp_path / "out.mp4")
    assert numbers_in([tile for row in np.split(frame, 2) for tile in np.split(row, 2, axis=1)]) == [
        0,
        1,
        2,
        3,
    ]


def test_no_camera(tmp_path):
    with pytest.raises(rdb.SchemaError, match="no camera among the fields action"):
        rdb.export_to(recorded(), tmp_path / "out.mp4", fields=["action"])
    assert not os.listdir(tmp_path)
