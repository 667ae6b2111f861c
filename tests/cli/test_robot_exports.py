import json

import h5py
import pytest

import replaydb as rdb
from tests.formats.lerobot.pictures import numbers_in
from tests.formats.lerobot.samples import ROWS, TOP, frames_of, recorded, rows_of


@pytest.fixture
def demos(tmp_path):
    with recorded(tmp_path / "demos", "jpeg") as buf:
        buf.checkpoint()
    return tmp_path / "demos"


def test_lerobot_there_and_back(run, demos, tmp_path):
    options = "--format", "lerobot", "--fps", 20, "--robot-type", "so100", "--video"
    assert "13 rows" in run("export", demos, tmp_path / "out", *options, "--where", "success=true").output
    run("import", tmp_path / "out", tmp_path / "back", "--compress", "observation/images/wrist=jpeg")
    with rdb.open(tmp_path / "back") as back:
        assert numbers_in(rows_of(back)[TOP]) == ROWS[:7] + ROWS[11:]
        assert [back.fields[f"observation/images/{own}"].compress for own in ("top", "wrist")] == [
            "video",
            "jpeg",
        ]
        assert (back.meta["lerobot"]["fps"], back.meta["lerobot"]["robot_type"]) == (20, "so100")


def test_robomimic(run, demos, tmp_path):
    command = "export", demos, tmp_path / "out.hdf5", "--format", "robomimic", "--env-args"
    assert "not JSON" in run(*command, "Lift", exit_code=2).output
    assert "JSON object" in run(*command, "[]", exit_code=2).output
    run(*command, '{"env_name": "Lift"}')
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert json.loads(file["data"].attrs["env_args"]) == {"env_name": "Lift"}


def test_one_episode_as_a_video(run, demos, tmp_path):
    run("export", demos, tmp_path / "out.mp4", "--where", "first_id=7", "--field", "obs/images/top")
    assert numbers_in(frames_of(tmp_path / "out.mp4")) == ROWS[7:11]
