import gc
import io
import os
import shutil
import subprocess
import sys

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replaydb as rdb
from replaydb.formats import FormatError, SkippedFileWarning, SourceWarning, preview_import
from replaydb.formats._datasets import lerobot_export
from replaydb.formats._media import stills
from replaydb.formats._media.parquet import Parquet
from tests.formats.lerobot.pictures import numbers_in, picture
from tests.formats.lerobot.samples import (
    LENGTHS,
    ROWS,
    STILL,
    TASKS,
    TOP,
    WRIST,
    change_column,
    change_info,
    frames_of,
    rows_of,
    videos_of,
    write_video,
)

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 1234\n"
WITHOUT_THE_SECOND = ROWS[:7] + ROWS[11:]


def tables_of(root):
    return sorted(root.glob("data/*/*.parquet"))


def assert_holds(buf, numbers):
    rows = rows_of(buf)
    assert rows["observation/state"][:, 0].tolist() == numbers
    for name, first in (TOP, 0), (WRIST, 100), (STILL, 200):
        assert numbers_in(rows[name]) == [first + number for number in numbers], name


def assert_refused(source, message, error=FormatError, **options):
    before = os.listdir(source.parent)
    with pytest.raises(error, match=message):
        rdb.import_from(source, source.parent / "store", **options)
    assert os.listdir(source.parent) == before


def test_values_episodes_and_tasks(sample, tmp_path):
    rdb.import_from(sample, tmp_path / "store").close()
    with rdb.open(tmp_path / "store") as buf:
        rows = rows_of(buf)
        assert_holds(buf, ROWS)
        assert [(len(own), own.attrs, own.terminated) for own in buf.episodes()] == [
            (length, {"task": task}, True) for length, task in zip(LENGTHS, TASKS, strict=True)
        ]
        assert (buf.partitions, buf.roles["reward"]) == ({"train": 17}, "next/reward")
    assert_array_equal(rows["action"], np.float32([[row + 0.5] * 2 for row in ROWS]), strict=True)
    assert_array_equal(rows["observation/pose"], np.float64([[[row] * 2] * 2 for row in ROWS]), strict=True)
    assert_array_equal(rows["next/reward"], np.float32(ROWS), strict=True)
    assert_array_equal(rows[STILL], [picture(200 + row) for row in ROWS])
    assert rows["note"] == [f"row {row}" for row in ROWS]


def test_videos_lose_nothing_more(sample):
    buf = rdb.import_from(sample)
    assert [buf.fields[name].compress for name in (TOP, STILL)] == ["video", True]
    assert_array_equal(rows_of(buf)[TOP], frames_of(*videos_of(sample)))


def test_depth_comes_in_its_units(v3):
    rows = rows_of(rdb.import_from(v3))
    assert rows["observation/images/depth"].dtype == np.uint16
    assert_allclose(rows["observation/images/depth"][:, 9, 9, 0], 500 + 100 * np.array(ROWS), atol=2)
    assert_array_equal(rows["observation/images/range"][:, 0, 0, 0], np.float32(ROWS) / 4, strict=True)


@pytest.mark.parametrize("codec", ["jpeg", "video", True, False])
def test_every_camera_can_be_transcoded(sample, codec):
    buf = rdb.import_from(sample, compress=codec)
    assert {buf.fields[name].compress for name in (TOP, WRIST, STILL)} == {codec}
    assert_holds(buf, ROWS)


@pytest.mark.parametrize("options", [{"compress": "video"}, {"fields": {TOP: rdb.Field(compress="video")}}])
def test_asking_for_video_encodes_anew_only_what_is_slow_to_read(v3, tmp_path, options):
    rdb.export_to(buf := rdb.import_from(v3, **options), tmp_path / "out", format="lerobot")
    again = rdb.import_from(tmp_path / "out", **options)
    assert again.meta["lerobot"]["features"]["observation.images.top"]["info"]["video.codec"] == "h264"
    assert_array_equal(rows_of(again)[TOP], rows_of(buf)[TOP])


def test_one_camera_can_be_transcoded(v3):
    buf = rdb.import_from(v3, fields={TOP: rdb.Field(compress="jpeg", quality=95)})
    assert [buf.fields[name].compress for name in (TOP, WRIST, STILL)] == ["jpeg", "video", True]
    assert_holds(buf, ROWS)


def test_a_dry_run_tells_the_same(sample, capsys):
    rdb.import_from(sample)
    summary = str(preview_import(sample))
    assert summary == capsys.readouterr().err.strip()
    assert all(part in summary for part in ("17 rows", "3 episodes", "lerobot", "next/reward"))


def test_a_zipped_dataset(v3):
    assert_holds(rdb.import_from(shutil.make_archive(str(v3), "zip", v3)), ROWS)


def test_standard_names(v3):
    buf = rdb.import_from(v3, standard_names=True)
    assert {"obs/images/top", "obs/state", "action", "reward"} <= buf.fields.keys()
    assert numbers_in(buf.get(buf.ids())["obs"]["images"]["top"]) == ROWS


def test_splits_become_partitions(sample):
    change_info(sample, splits={"train": "0:2", "val": "2:3"})
    assert rdb.import_from(sample).partitions == {"train": 11, "val": 6}
    change_info(sample, splits={"train": "0:2"})
    with pytest.warns(SourceWarning, match="in no split"):
        assert rdb.import_from(sample).partitions == {"train": 11, 0: 6}


def test_a_task_that_changes_within_an_episode_is_a_field_too(v3):
    change_column(*tables_of(v3), "task_index", lambda own: [*own[:3], 1, *own[4:]])
    buf = rdb.import_from(v3)
    assert rows_of(buf)["task"][2:5] == TASKS
    assert [episode.attrs["task"] for episode in buf.episodes()] == TASKS


def test_jpeg_images_are_kept_as_they_are(v3):
    def as_jpeg(row):
        PIL.Image.fromarray(picture(200 + row)).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    change_column(*tables_of(v3), "observation.images.still", lambda _: [{"bytes": as_jpeg(k)} for k in ROWS])
    buf = rdb.import_from(v3)
    assert buf.fields[STILL].compress == "jpeg"
    assert_array_equal(rows_of(buf)[STILL], [stills.decoded(as_jpeg(row)) for row in ROWS])


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"g": "5", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}),
        ("libx265", {"x265-params": "keyint=4:bframes=3:b-adapt=0:scenecut=0:log-level=none"}),
        ("libvpx-vp9", {"g": "4"}),
        ("mpeg4", {"g": "6", "bf": "2"}),
    ],
)
def test_other_codecs_keep_their_frames_there_and_back(v3, tmp_path, codec, options):
    write_video(*videos_of(v3), ROWS, codec, **options)
    buf = rdb.import_from(v3)
    assert buf.fields[TOP].compress == "video"
    assert_array_equal(rows_of(buf)[TOP], frames_of(*videos_of(v3)))
    rdb.export_to(buf, tmp_path / "out", format="lerobot")
    assert_array_equal(rows_of(rdb.import_from(tmp_path / "out"))[TOP], rows_of(buf)[TOP])


def test_a_videos_tags_need_not_be_utf_8(v3):
    (video,) = videos_of(v3)
    frames, content = frames_of(video), video.read_bytes()
    assert b"VideoHandler" in content
    video.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert_array_equal(rows_of(rdb.import_from(v3))[TOP], frames)


def test_a_video_that_cannot_be_kept_is_stored_losslessly(v3):
    write_video(*videos_of(v3), ROWS, "mjpeg")
    with pytest.warns(SourceWarning, match="stored losslessly.*its codec is mjpeg"):
        buf = rdb.import_from(v3)
    assert_array_equal(rows_of(buf)[TOP], frames_of(*videos_of(v3)))


def test_rare_key_frames_are_pointed_out(v3):
    write_video(*videos_of(v3), ROWS, g="100", sc_threshold="0")
    with pytest.warns(SourceWarning, match="key frame only every 17 frames"):
        assert_holds(rdb.import_from(v3), ROWS)


def test_a_row_gets_the_frame_at_its_timestamp(v2):
    for camera, first in ("top", 0), ("wrist", 100):
        write_video(videos_of(v2, camera)[0], [first + row // 2 + 50 * (row % 2) for row in range(14)])
    change_column(tables_of(v2)[0], "timestamp", lambda own: [2 * time for time in own])
    assert_holds(rdb.import_from(v2), ROWS)


def test_timestamps_between_frames_need_a_tolerance(v2):
    change_column(tables_of(v2)[0], "timestamp", lambda own: [time + 0.04 for time in own])
    assert_refused(v2, "no frame at 0.0400 s.*tolerance_s")
    assert_refused(v2, "tolerance_s is a number", ValueError, tolerance_s=-1)
    assert_holds(rdb.import_from(v2, tolerance_s=0.05), ROWS)


def test_memory_does_not_grow_with_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_export, "_DATA_FILE_MB", 0)
    read, peaks = Parquet.read, []

    def noting(*arguments):
        peaks[-1] = max(peaks[-1], pa.total_allocated_bytes() - before)
        return read(*arguments)

    monkeypatch.setattr(Parquet, "read", noting)
    for files in 2, 20:
        buf = rdb.Buffer(None)
        buf.extend(
            action=np.random.default_rng(0).random((100 * files, 64)), done=np.arange(100 * files) % 100 == 99
        )
        rdb.export_to(buf, tmp_path / str(files), format="lerobot", fps=10, task="wait")
        gc.collect()
        gc.disable()  # In a long import, a full collection is rare.
        try:
            before = pa.total_allocated_bytes()
            peaks.append(0)
            rdb.import_from(tmp_path / str(files))
        finally:
            gc.enable()
    assert 0 < peaks[1] < 1.5 * peaks[0]


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size - 60])


def cut_in_its_frames(path):
    write_video(path, range(7, 11))
    cut_short(path)


@pytest.mark.parametrize(
    ("files", "damage", "message"),
    [
        (
            videos_of,
            os.remove,
            r"partial download:\n.*top video files that are missing: .*episode_000001.mp4",
        ),
        (tables_of, os.remove, r"data files that are missing: .*episode_000001.parquet"),
        (videos_of, lambda path: path.write_text(POINTER), "Git LFS pointers.*git lfs pull.*000001.mp4"),
        (tables_of, lambda path: path.write_text(POINTER), "Git LFS pointers.*000001.parquet"),
        (tables_of, cut_short, "000001.parquet is cut short"),
        (videos_of, lambda path: path.write_bytes(b""), "000001.mp4 is (cut short|empty)"),
        (videos_of, cut_in_its_frames, "000001.mp4 is truncated"),
        (
            videos_of,
            lambda path: write_video(path, range(7, 10)),
            "000001.mp4 has fewer frames than there are rows",
        ),
        (tables_of, lambda path: change_column(path, "task_index", lambda _: [9] * 4), "task_index 9"),
        (tables_of, lambda path: change_column(path, "timestamp", lambda _: [0] * 4), "do not rise"),
        (
            tables_of,
            lambda path: change_column(
                path, "observation.images.still", lambda own: [*own[:3], {"bytes": b"?"}]
            ),
            "damaged picture",
        ),
    ],
)
def test_a_bad_episode_is_named_and_can_be_skipped(v2, files, damage, message):
    damage(files(v2)[1])
    assert_refused(v2, f"(?s){message}.*skip_bad")
    with pytest.raises(FormatError, match=message):
        preview_import(v2)
    with pytest.warns(SkippedFileWarning, match=message):
        assert_holds(rdb.import_from(v2, skip_bad=True), WITHOUT_THE_SECOND)


def test_a_shared_video_that_ends_early_keeps_its_whole_episodes(v3):
    write_video(*videos_of(v3), ROWS[:-1])
    assert_refused(v3, "fewer frames than there are rows")
    with pytest.warns(SkippedFileWarning, match="episode 2"):
        assert_holds(rdb.import_from(v3, skip_bad=True), ROWS[:11])


def test_an_episode_never_takes_the_frames_of_the_next(v3):
    [episodes] = v3.glob("meta/episodes/*/*")
    change_column(episodes, "videos/observation.images.top/to_timestamp", lambda own: [0.6, *own[1:]])
    assert_refused(v3, "fewer frames than there are rows: 1 of 7")


def test_a_download_without_videos(sample):
    shutil.rmtree(sample / "videos")
    assert_refused(sample, r"(?s)partial download.*3 of its 3 episodes, without 'observation/images/top'")
    with pytest.warns(SkippedFileWarning, match="partial download"):
        buf = rdb.import_from(sample, skip_bad=True)
    assert (len(buf), TOP in buf.fields, STILL in buf.fields) == (17, False, True)
    assert len(rdb.import_from(sample, exclude=["observation/images"])) == 17


@pytest.mark.parametrize("name", ["info.json", "tasks.*", "episodes.jsonl"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [(os.remove, "is missing"), (cut_short, "cut short"), (lambda path: path.write_text(POINTER), "Git LFS")],
)
def test_bad_meta_is_named(v2, name, damage, message):
    [path] = v2.glob(f"meta/{name}")
    damage(path)
    assert_refused(v2, f"{path.name}.*{message}", skip_bad=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v1.6"}, "format v1.6"),
        ({"fps": 0}, "must be positive"),
        ({"data_path": "../{episode_index}.parquet"}, "outside it"),
        ({"data_path": "x" * 300}, "data files that are missing"),
        ({"video_path": "{video_key.__class__}"}, "cannot be filled in"),
    ],
)
def test_bad_info_is_named(v2, changes, message):
    change_info(v2, **changes)
    assert_refused(v2, message)


@pytest.mark.parametrize("package", ["pyarrow", "av"])
def test_a_missing_package_is_named(v2, package):
    hide = f"import sys; sys.modules[{package!r}] = None; from replaydb.cli import main; main()"
    command = [sys.executable, "-c", hide, "import", v2, v2.parent / "store"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, os.listdir(v2.parent)) == (1, ["v2"])
    assert f"This needs {package}" in done.stderr
    assert 'pip install "replaydb[' in done.stderr
