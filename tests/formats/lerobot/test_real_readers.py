"""The real LeRobot and robomimic read the exports. `make lerobot-check` installs them and runs this."""

import json
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replaydb as rdb
from tests.formats.lerobot.pictures import numbers_in, picture
from tests.formats.lerobot.samples import ROWS, TOP, recorded, rows_of, stuttering, videos_of, write_video

PYTHON = os.environ.get("REPLAYDB_LEROBOT_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="REPLAYDB_LEROBOT_PYTHON is not set")


def read(reader, path, **options):
    out = path.with_name("items.pickle")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(path.with_name("cache"))}
    script = Path(__file__).with_name("real_readers.py")
    subprocess.run(
        [PYTHON, script, reader, path, out, json.dumps(options)], env=os.environ | offline, check=True
    )
    return pickle.loads(out.read_bytes())


def pictures_in(items, key):
    values = np.array([item[key] for item in items]).transpose(0, 2, 3, 1)
    is_scaled = values.dtype.kind == "f" and values.shape[3] == 3
    return np.rint(values * 255) if is_scaled else values


def assert_lerobot_reads(path, rows, **options):
    items, tasks = (
        read("lerobot", path, **options),
        [own.attrs["task"] for own in rows.episodes() for _ in own.ids],
    )
    assert [item["task"] for item in items] == tasks
    for name, values in rows_of(rows).items():
        key = name.replace("obs/", "observation/").replace("/", ".")
        if name.endswith("range"):  # It is stored in metres, and LeRobot reads millimetres.
            assert_array_equal(pictures_in(items, key), values * 1000)
        elif "images" in name:  # Decoders round in their own ways.
            assert_allclose(pictures_in(items, key), values, atol=2, err_msg=name)
        else:
            assert_array_equal([item[key] for item in items], values, name)


def test_an_import_has_what_lerobot_reads(v3):
    assert_lerobot_reads(v3, rdb.import_from(v3))


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_an_import_that_is_exported(sample, tmp_path, backend):
    rdb.export_to(buf := rdb.import_from(sample), tmp_path / "out", format="lerobot")
    assert_lerobot_reads(tmp_path / "out", buf, video_backend=backend)


@pytest.mark.parametrize("compress", ["video", "jpeg", True])
def test_a_recording_with_no_rewards(tmp_path, compress):
    rdb.export_to(buf := recorded(compress=compress), tmp_path / "out", format="lerobot", fps=30)
    assert_lerobot_reads(tmp_path / "out", buf)


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_chosen_rows_of_a_video_with_reordered_frames(v3, tmp_path, backend):
    write_video(*videos_of(v3), ROWS, g="5", **{"x264-params": "bframes=3:b-adapt=0:scenecut=0"})
    buf, kept = rdb.import_from(v3), [1, 2, 3, 6, *ROWS[8:]]
    rdb.export_to(buf.select(buf.ids()[kept]), tmp_path / "out", format="lerobot")
    items = read("lerobot", tmp_path / "out", video_backend=backend)
    assert numbers_in(pictures_in(items, TOP.replace("/", "."))) == kept


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_a_camera_that_repeats_frames(tmp_path, backend):
    rdb.export_to(buf := stuttering(0), tmp_path / "out", format="lerobot", fps=30)
    assert_lerobot_reads(tmp_path / "out", buf, video_backend=backend)


def test_chunks_of_chosen_episodes_from_cameras_that_were_encoded(tmp_path):
    rdb.export_to(recorded(compress=True), tmp_path / "out", format="lerobot", fps=10, video=True)
    items = read("lerobot", tmp_path / "out", episodes=[1], delta_timestamps={"action": [0, 0.1]})
    assert [item["action"][:, 0].tolist() for item in items] == [
        [7.5, 8.5],
        [8.5, 9.5],
        [9.5, 10.5],
        [10.5] * 2,
    ]
    assert numbers_in(pictures_in(items, "observation.images.top")) == ROWS[7:11]


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_frames_are_found_after_an_hour(tmp_path, backend):
    buf = rdb.Buffer(None, fields={"camera": rdb.Field(compress="video")})
    for first in range(0, 12_000, 400):
        steps = np.arange(first, first + 400)
        buf.extend(camera=np.array([picture(step % 256) for step in steps]), action=steps)
        buf.end_episode()
    rdb.export_to(buf, tmp_path / "out", format="lerobot", fps=3, task="wait")
    items = read("lerobot", tmp_path / "out", every=37, video_backend=backend)
    assert numbers_in(pictures_in(items, "observation.images.camera")) == [
        own["action"] % 256 for own in items
    ]


@pytest.mark.parametrize("cache", ["all", "low_dim", None])
def test_robomimic_reads_a_recording_with_no_rewards(tmp_path, cache):
    rdb.export_to(buf := recorded(), tmp_path / "out.hdf5", format="robomimic")
    keys = {"low_dim": ["state"], "rgb": ["images_top"]}
    keys |= {} if cache else {"dataset_keys": ["actions"]}  # Only its cache makes up missing rewards.
    items = read("robomimic", tmp_path / "out.hdf5", **keys, load_next_obs=False, hdf5_cache_mode=cache)
    rows = rows_of(buf)
    assert_array_equal([item["actions"][0] for item in items], rows["action"])
    assert_array_equal([item["obs"]["state"][0] for item in items], rows["obs/state"])
    assert_array_equal([item["obs"]["images_top"][0] for item in items], rows["obs/images/top"])


def test_robomimic_reads_one_split_of_transitions(tmp_path):
    buf = rdb.Buffer(None)
    for partition, steps in ("train", np.arange(4.0)), ("valid", np.arange(4.0, 7)):
        buf.extend(
            obs=steps,
            action=steps,
            reward=-steps,
            next_obs=steps + 1,
            terminated=steps == 6,
            partition=partition,
        )
    rdb.export_to(buf, tmp_path / "out.hdf5", format="robomimic")
    items = read("robomimic", tmp_path / "out.hdf5", low_dim=["state"], rgb=[], filter_by_attribute="valid")
    found = [(own["next_obs"]["state"].item(), own["rewards"].item(), own["dones"].item()) for own in items]
    assert found == [(5, -4, 0), (6, -5, 0), (7, -6, 1)]
