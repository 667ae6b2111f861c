import itertools
import json
import os
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replaydb as rdb
from replaydb.formats import SourceWarning
from replaydb.formats._datasets import lerobot_export, lerobot_stats, lerobot_video_export
from tests.formats.lerobot.pictures import numbers_in, picture
from tests.formats.lerobot.samples import (
    ROWS,
    TASKS,
    TOP,
    WRIST,
    change_column,
    packets_of,
    recorded,
    rows_of,
    stuttering,
    videos_of,
)

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def there_and_back(rows, out, fps=10, **options):
    assert rdb.export_to(rows, out, format="lerobot", fps=fps, **options) == len(rows)
    return rdb.import_from(out)


def info_of(root):
    return json.loads((root / "meta/info.json").read_text())


def assert_same(back, given):
    back = rows_of(back)
    for name, values in rows_of(given).items():
        assert_array_equal(back[name.replace("obs/", "observation/")], values, name, strict=True)


def test_an_import_goes_back_as_it_came(sample, out):
    buf = rdb.import_from(sample)
    back = there_and_back(buf, out, fps=None)
    assert_same(back, buf)
    assert [episode.attrs for episode in back.episodes()] == [{"task": task} for task in TASKS]
    assert packets_of(*videos_of(out)) == packets_of(*videos_of(sample))
    info = info_of(out)
    assert (info["fps"], info["robot_type"], info["splits"]) == (10, "toy", {"train": "0:3"})
    assert info["features"].keys() == info_of(sample)["features"].keys()
    assert info["features"]["action"]["names"] == ["left", "right"]


@pytest.mark.parametrize(("compress", "kind"), [("video", "video"), ("jpeg", "image"), (True, "image")])
def test_a_recording_with_no_rewards_loses_nothing(out, compress, kind):
    buf = recorded(compress=compress)
    back = there_and_back(buf, out)
    assert_same(back, buf)
    assert [(len(own), own.attrs) for own in back.episodes()] == [
        (len(own), own.attrs) for own in buf.episodes()
    ]
    assert info_of(out)["features"]["observation.images.top"]["dtype"] == kind


@pytest.mark.parametrize("compress", ["jpeg", True])
def test_any_camera_can_become_a_video(out, compress):
    back = there_and_back(recorded(compress=compress), out, video=True)
    assert (back.fields[TOP].compress, numbers_in(rows_of(back)[TOP])) == ("video", ROWS)


@pytest.mark.parametrize("seed", range(4))
def test_a_camera_that_repeats_frames_loses_nothing(out, seed):
    buf = stuttering(seed)
    back = there_and_back(buf, out, task="wait")
    assert_same(back, buf)
    assert_same(there_and_back(back, out.with_name("again")), buf)


def test_a_camera_with_next_observations_from_two_streams(out):
    buf = rdb.Buffer(None, fields={"obs": rdb.Field(compress="video")})
    for step, stream in itertools.product(range(9), range(2)):
        now = 100 * stream + step + 10 * (step // 3)
        buf.add(
            obs=picture(now), next_obs=picture(now + 1), action=now, truncated=step % 3 == 2, stream=stream
        )
    with pytest.warns(SourceWarning, match="Left out 'next_obs'"):
        rows = rows_of(there_and_back(buf, out, task="wait"))
    assert numbers_in(rows["observation/image"]) == rows["action"].tolist()
    order = np.argsort(rows_of(buf)["action"])
    assert_array_equal(rows["observation/image"], rows_of(buf)["obs"][order])


@pytest.mark.parametrize("shape", [(47, 63, 3), (48, 64, 1)])
def test_cameras_that_are_odd_or_grey(out, shape):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = rows_of(there_and_back(recorded(shape=shape), out))
    assert (rows[TOP].shape[1:], numbers_in(rows[TOP])) == (shape, ROWS)


@pytest.mark.parametrize("make", [rdb.import_from, lambda _: recorded()])
@pytest.mark.parametrize("seed", range(4))
def test_any_rows_keep_their_frames(v3, out, make, seed):
    buf = make(v3)
    is_kept = np.random.default_rng(seed).random(len(buf)) < 0.7
    chosen = buf.select(buf.ids()[is_kept])
    back = there_and_back(chosen, out)
    top = next(name for name in buf.fields if name.endswith("top"))
    assert_array_equal(rows_of(back)[TOP], rows_of(chosen)[top])
    rows = rows_of(back)
    assert rows["index"].tolist() == list(range(is_kept.sum()))
    assert rows["observation/state"][:, 0].tolist() == np.flatnonzero(is_kept).tolist()
    for episode in back.episodes():  # None has a hole.
        assert (np.diff(back.get(episode.ids)["action"][:, 0]) == 1).all()


def test_a_flag_that_is_raised_before_the_end_ends_nothing(v3, out):
    early = [row in (5, 6, 9, 10) for row in ROWS]  # As in LeRobot's Push-T.
    change_column(*v3.glob("data/*/*"), "next.done", lambda _: early)
    back = there_and_back(rdb.import_from(v3), out)
    assert [(len(own), own.terminated) for own in back.episodes()] == [(7, True), (4, True), (6, False)]
    assert rows_of(back)["next/done"].tolist() == early
    assert info_of(out)["features"].keys() == info_of(v3)["features"].keys()


def test_chosen_episodes_are_numbered_anew(v3, out):
    buf = rdb.import_from(v3)
    back = there_and_back(buf.select(buf.episodes()[1:]), out)
    assert rows_of(back)["episode_index"].tolist() == [0] * 4 + [1] * 6
    assert numbers_in(rows_of(back)[WRIST]) == [100 + row for row in ROWS[7:]]
    assert [episode.attrs["task"] for episode in back.episodes()] == TASKS[1:]


def test_large_datasets_span_files(out, monkeypatch):
    monkeypatch.setattr(lerobot_export, "_DATA_FILE_MB", 0)
    monkeypatch.setattr(lerobot_video_export, "VIDEO_FILE_MB", 0)
    monkeypatch.setattr(lerobot_video_export, "FILES_A_CHUNK", 2)
    buf = recorded()
    assert_same(there_and_back(buf, out), buf)
    assert (
        len(videos_of(out))
        == len(list(out.glob("data/*/*")))
        == len(list(out.glob("meta/episodes/*/*")))
        == 3
    )


def test_transitions_and_partitions(out):
    buf, steps = rdb.Buffer(None), np.arange(6, dtype=np.float32)
    for partition in "train", "val":
        flags = {"terminated": steps == 2, "truncated": steps == 5}
        buf.extend(
            obs=steps,
            action=steps.astype(int),
            reward=steps,
            next_obs=steps + 1,
            **flags,
            partition=partition,
        )
    back = there_and_back(buf, out, task="balance")
    assert info_of(out)["splits"] == {"train": "0:2", "val": "2:4"}
    assert [(own.partition, own.terminated, own.attrs["task"]) for own in back.episodes()] == [
        (own.partition, own.terminated, "balance") for own in buf.episodes()
    ]
    rows = rows_of(back)
    assert rows["next/reward"].tolist() == rows["observation/state"].tolist() == steps.tolist() * 2
    assert_array_equal(rows["next/observation/state"], rows["observation/state"] + 1)


def test_attrs_come_back(out):
    buf = recorded(compress=True)
    attrs = {"seed": 7, "length": 2.5, "tags": ["a", 1], "score": None}
    buf.annotate(buf.episodes()[1], **attrs)
    del attrs["score"]
    assert there_and_back(buf, out).episodes()[1].attrs == {"task": TASKS[1], "success": False, **attrs}


def test_a_new_task_replaces_the_imported_one(v3, out):
    buf = rdb.import_from(v3)
    buf.annotate(buf.episodes()[0], task="wave")
    assert [own.attrs["task"] for own in there_and_back(buf, out).episodes()] == ["wave", *TASKS[1:]]


def test_the_statistics_are_those_of_lerobot(v3, out):
    there_and_back(rdb.import_from(v3), out)
    ours, theirs = (json.loads((root / "meta/stats.json").read_text()) for root in (out, v3))
    assert ours.keys() == theirs.keys()
    for key, found in theirs.items():
        assert ours[key].keys() == found.keys()
        for name in "min", "max", "mean", "std":
            near = 0.15 if key.endswith(("top", "wrist")) else 2 if key.endswith("depth") else 1e-3
            assert np.shape(ours[key][name]) == np.shape(found[name]), key
            assert_allclose(ours[key][name], np.float64(found[name]), atol=near, err_msg=f"{key} {name}")
    [episodes] = out.glob("meta/episodes/*/*")
    assert pq.read_table(episodes)["stats/action/mean"].to_pylist() == [[3.5] * 2, [9.0] * 2, [14.0] * 2]


def test_statistics_of_more_values_than_are_kept(monkeypatch):
    monkeypatch.setattr(lerobot_stats, "_KEPT_VALUES", 20_000)
    values, tally = np.arange(200_000.0).reshape(-1, 2), lerobot_stats.Tally()
    for block in np.array_split(values, 77):
        tally.add(block)
    found = tally.stats(len(values), (-1,), 1)
    assert_allclose([found["mean"], found["std"]], [values.mean(axis=0), values.std(axis=0)])
    assert_allclose(found["q50"], np.median(values, axis=0), rtol=0.05)


def test_what_is_guessed_is_said(out):
    buf = rdb.Buffer(None)
    buf.extend(action=np.zeros((3, 2)))
    with (
        pytest.warns(SourceWarning, match="30 steps a second"),
        pytest.warns(SourceWarning, match="task of 1 episode is empty"),
    ):
        rdb.export_to(buf, out, format="lerobot")
    assert [(len(own), own.attrs) for own in rdb.import_from(out).episodes()] == [(3, {"task": ""})]


def test_a_recorded_timestamp_tells_the_rate_and_is_kept(out):
    buf = rdb.Buffer(None)
    buf.extend(action=np.zeros(5), timestamp=1000 + np.arange(5) / 50)
    with pytest.warns(SourceWarning, match="recorded.timestamp"):
        back = there_and_back(buf, out, fps=None, task="wait")
    assert info_of(out)["fps"] == 50
    assert_array_equal(rows_of(back)["recorded/timestamp"], rows_of(buf)["timestamp"])


@pytest.mark.parametrize(
    ("row", "field", "options", "error", "message"),
    [
        (np.zeros((2, 3)), rdb.Field(shape=(None, 3)), {}, rdb.SchemaError, "'x'.*fixed shape.*exclude"),
        (1j, rdb.Field(), {}, rdb.SchemaError, "cannot hold complex"),
        ([1, 2], rdb.Field(dtype=object), {}, rdb.SchemaError, "only as plain text"),
        (1, rdb.Field(), {"fps": 0}, ValueError, "fps is a positive number"),
        (1, rdb.Field(), {"fps": float("nan")}, ValueError, "fps is a positive number"),
        (1, rdb.Field(), {"task": 3}, TypeError, "task is a str"),
        (1, rdb.Field(), {"env": "Lift"}, ValueError, "no option 'env'"),
    ],
)
def test_a_bad_request_writes_nothing(out, row, field, options, error, message):
    buf = rdb.Buffer(None, fields={"x": field})
    buf.add(x=row)
    with pytest.raises(error, match=message):
        rdb.export_to(buf, out, format="lerobot", **{"fps": 10, "task": "wait"} | options)
    assert not os.listdir(out.parent)
