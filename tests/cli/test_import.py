"""The import command's options, summary and dry run."""

import os

import numpy as np
import pytest

import replaydb as rdb
from tests.formats import robot_writers as writers
from tests.formats.robot_writers import ROWS


def test_a_dry_run_prints_the_imports_summary_and_writes_nothing(run, tmp_path):
    folder = writers.aloha(tmp_path)
    files, pattern = sorted(folder.iterdir()), folder / "*.hdf5"
    dry = [
        run("import", *paths, "--dry-run").stdout.splitlines()
        for paths in ([folder], [folder, tmp_path / "store"], files, [pattern], [files[0], pattern])
    ]
    assert os.listdir(tmp_path) == ["episodes"]
    *summary, last = run("import", folder, tmp_path / "store").stdout.splitlines()
    assert summary[0] == f"Read {ROWS} rows in 12 episodes from 12 files, as aloha."
    assert dry == [[*summary, "Nothing was written."]] * 5
    assert last.startswith(f"Imported {ROWS} rows")


def test_a_forgotten_destination_harms_no_source(run, tmp_path):
    files = sorted(writers.aloha(tmp_path).iterdir())
    before = files[-1].read_bytes()
    assert "already exists" in run("import", *files, exit_code=1).stderr
    assert "DEST" in run("import", files[0], exit_code=2).stderr
    assert files[-1].read_bytes() == before


@pytest.mark.parametrize(
    ("how", "kept"),
    [
        ("video", "video"),
        ("*=none", False),
        ("none", False),
        ("lossless", True),
        ("obs/image=jpeg:95", "jpeg"),
        ("obs=small", "small"),
    ],
)
def test_compress(run, tmp_path, how, kept):
    path = writers.maniskill(tmp_path)
    run("import", path, tmp_path / "store", "--compress", how, "--exclude", "obs/depth")
    with rdb.open(tmp_path / "store") as buf:
        assert buf.fields["obs/image"].compress == kept
        assert (
            np.abs(buf.get(buf.ids())["next_obs"]["image"] - 1.0 * writers.frames(1 + np.r_[:ROWS])).max() < 8
        )


@pytest.mark.parametrize("option", [("--compress", "obs=gif"), ("--compress", "jpeg:500"), ("--rename", "r")])
def test_a_misspelt_option_is_a_usage_error(run, tmp_path, option):
    assert option[0] in run("import", tmp_path, tmp_path / "store", *option, exit_code=2).stderr


def test_the_shape_options_reach_the_reader(run, tmp_path):
    seen = np.arange(12.0).reshape(3, 4)
    np.savez(path := tmp_path / "a.npz", obs=seen, a=seen, debug=seen)
    options = "--axes episode,step --reset-row --rename a=action --exclude debug --partition 7 --rows 2"
    run("import", path, tmp_path / "store", *options.split())
    with rdb.open(tmp_path / "store") as buf:
        rows = {name: values.tolist() for name, values in buf.get(buf.ids(7)).items()}
    assert rows == {"obs": [0, 1, 2, 4, 5, 6], "action": [1, 2, 3, 5, 6, 7], "next_obs": [1, 2, 3, 5, 6, 7]}


def test_names_from_a_file_cannot_drive_the_terminal(run, tmp_path):
    name = "\x1b[2Jx"
    np.savez(tmp_path / "a.npz", **{name: np.ones(2), "done": np.ones(2)})
    writers.write_hdf5(tmp_path / "a.h5", {f"{name}/y": np.ones(2)})
    assert "\x1b[2J" not in run("import", tmp_path / "a.npz", "--dry-run").output
    assert "\x1b[2J" not in run("import", tmp_path / "a.h5", "--dry-run", exit_code=1).output


@pytest.mark.parametrize(("how", "kept"), [("video", True), ("*=video", "video")])
def test_a_field_with_a_codecs_name_is_still_kept_losslessly(run, tmp_path, how, kept):
    np.savez(path := tmp_path / "a.npz", video=writers.frames(np.arange(4)), done=np.arange(4) == 3)
    run("import", path, tmp_path / "store", "--compress", how)
    with rdb.open(tmp_path / "store") as buf:
        assert buf.fields["video"].compress == kept
