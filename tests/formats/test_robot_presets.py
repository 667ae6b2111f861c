"""robomimic, ManiSkill, Diffusion Policy, ACT, DrQ and Dreamer: rows, episodes, frames and bad input."""

import json
import os
import shutil
import sys

import cv2
import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import replaydb as rdb
from replaydb.formats import FormatError, SkippedFileWarning, SourceWarning, _source, preview_import
from replaydb.formats._columns import flatten
from tests.formats import robot_writers as writers
from tests.formats.robot_writers import LENGTHS, ROWS, WRITERS, frames
from tests.marks import needs

pytestmark = pytest.mark.filterwarnings(
    "error::replaydb.formats.SourceWarning", "ignore:.*(has no step|became a ragged field)"
)
STEPS, LAST = np.arange(ROWS), np.cumsum(LENGTHS) - 1


def in_order(buf):
    """Every row, by its action, and the ids."""
    ids = buf.ids()
    name = "action" if "action" in buf.fields else "actions"
    ids = ids[np.argsort(buf.get(ids, fields=[name])[name][:, 0])]
    return buf.get(ids), ids


def episodes(buf):
    rank = {row: k for k, row in enumerate(in_order(buf)[1].tolist())}
    return sorted(buf.episodes(), key=lambda episode: rank[episode.ids[0]])


def picture(obs):
    return obs["image"] if isinstance(obs, dict) else obs[:, -3:].transpose(0, 2, 3, 1)


def terminal_rows(buf):
    batch = buf.sample(len(buf), replace=False, view=rdb.NStep(1, 0.5))
    name = "action" if "action" in buf.fields else "actions"
    return sorted(batch[name][batch.discount == 0, 0].astype(int).tolist())


@pytest.mark.parametrize("block_bytes", [1 << 24, 10_000])
@pytest.mark.parametrize("name", WRITERS)
def test_rows_episodes_and_frames_line_up(name, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(_source, "BLOCK_BYTES", block_bytes)
    with rdb.import_from(WRITERS[name](tmp_path), tmp_path / "store", standard_names=True) as buf:
        rows, _ = in_order(buf)
        assert_array_equal(rows["action"][:, 0], STEPS)
        assert tuple(map(len, episodes(buf))) == LENGTHS
        assert_allclose(picture(rows["obs"]), frames(STEPS), atol=2 * (name == "aloha-jpeg"))
        if "next_obs" in rows:
            assert_array_equal(picture(rows["next_obs"]), frames(STEPS + 1))
        camera = buf.fields["obs" if name == "drq" else "obs/image"]
        assert (camera.compress == "jpeg") if name == "aloha-jpeg" else (camera.compress is True)


@pytest.mark.parametrize("name", WRITERS)
def test_a_preview_says_what_the_import_says(name, tmp_path, capsys):
    source = WRITERS[name](tmp_path)
    summary = preview_import(source)
    rdb.import_from(source)
    assert capsys.readouterr().err == f"{summary}\n"
    assert (summary.rows, sorted(summary.lengths)) == (ROWS, sorted(LENGTHS))


@pytest.mark.parametrize("name", ["drq", "dreamer-episodes", "dreamer-chunks"])
def test_after_a_reset_row_each_reward_lies_with_its_action(name, tmp_path):
    buf = rdb.import_from(WRITERS[name](tmp_path))
    rows, _ = in_order(buf)
    assert_array_equal(rows["reward"], STEPS + 0.5)
    assert_array_equal(rows.get("logprob", -STEPS), -STEPS)
    assert terminal_rows(buf) == LAST[::2].tolist()


def test_a_file_that_is_only_named_like_drqs_keeps_its_rows(tmp_path):
    values = writers.column([1, 2, 3], 1)
    np.savez(tmp_path / "episode_0_3.npz", observation=values, action=values, reward=values, discount=values)
    buf = rdb.import_from(tmp_path, episodes=True, roles={"discount": None})
    assert_array_equal(buf.get(buf.ids())["action"], values)
    with pytest.warns(SourceWarning):
        assert len(rdb.import_from(tmp_path)) == 3


def test_dreamer_chunks_that_a_glob_names_are_joined_too(tmp_path):
    buf = rdb.import_from(writers.dreamer_chunks(tmp_path) / "*.npz")
    assert tuple(map(len, episodes(buf))) == LENGTHS


def test_a_lost_dreamer_chunk_is_never_bridged(tmp_path):
    folder = writers.dreamer_chunks(tmp_path)
    (lost,) = folder.glob("*F000000-0bx*")
    lost.write_bytes(lost.read_bytes()[:200])
    with pytest.raises(FormatError, match=r"0bx.*partly downloaded.*skip_bad"):
        rdb.import_from(folder)
    with pytest.warns(SkippedFileWarning, match="0bx"):
        rows, _ = in_order(rdb.import_from(folder, skip_bad=True))
    steps = rows["action"][:, 0].astype(int)
    assert set(STEPS) - set(steps) == set(range(6, 13))
    assert_array_equal(rows["next_image"], frames(steps + 1))


def test_robomimics_dones_end_no_demonstration_early(tmp_path):
    buf = rdb.import_from(writers.robomimic(tmp_path))
    assert in_order(buf)[0]["dones"].sum() == 2 * len(LENGTHS)
    assert terminal_rows(buf) == LAST.tolist()
    assert buf.meta["robomimic"]["env_args"] == '{"env_name": "Lift"}'


def test_robomimics_masks_become_partitions_and_attrs(tmp_path):
    buf = rdb.import_from(path := writers.robomimic(tmp_path))
    assert [len(buf.ids(name)) for name in ("train", "valid")] == [sum(LENGTHS[:10]), sum(LENGTHS[10:])]
    assert episodes(buf)[10].attrs == {"model_file": "<mujoco 10/>", "masks": ["better", "valid"]}
    assert [len(own) for own in episodes(rdb.import_from(path, mask="better"))] == [5, 2, 5]
    with pytest.raises(FormatError, match=r"no mask 'best'\. Its masks are: better, train, valid"):
        rdb.import_from(path, mask="best")


def test_a_simulators_state_is_not_the_observation(tmp_path):
    arrays = {"data/demo_1/actions": np.ones((3, 2)), "data/demo_1/states": np.ones((3, 9))}
    summary = preview_import(writers.write_hdf5(tmp_path / "demo.hdf5", arrays), standard_names=True)
    assert (list(summary.fields), summary.roles) == (["action", "states"], {"action": "action"})


def test_a_libero_suite_keeps_its_tasks_and_states(tmp_path):
    with pytest.warns(SourceWarning, match="'states' differs in shape"):
        buf = rdb.import_from(writers.libero(tmp_path))
    assert [own.attrs["task"] for own in episodes(buf)] == ["task 0"] * 6 + ["task 1"] * 6
    assert [len(row) for row in buf.get(buf.ids()[[0, -1]])["states"]] == [4, 5]


def test_isaac_labs_initial_state_and_success_are_attrs(tmp_path):
    with pytest.warns(SourceWarning, match="demo_12.* has no step"):
        buf = rdb.import_from(writers.isaac_lab(tmp_path))
    attrs = episodes(buf)[10].attrs
    assert (attrs["success"], attrs["seed"]) == (True, 10)
    assert_array_equal(attrs["initial_state/articulation/robot/root_pose"], [10] * 7)


def test_maniskills_json_and_final_states(tmp_path):
    buf = rdb.import_from(path := writers.maniskill(tmp_path))
    assert episodes(buf)[11].attrs == {"episode_id": 11, "episode_seed": 77, "success": False}
    assert_array_equal(in_order(buf)[0]["next_env_states"]["actors"]["cube"][:, 0], STEPS + 1)
    assert terminal_rows(buf) == LAST[::2].tolist()
    path.with_suffix(".json").write_text('{"episodes": [')
    with pytest.raises(FormatError, match=r"rgb\.json is damaged"):
        rdb.import_from(path)
    path.with_suffix(".json").unlink()
    with pytest.warns(SourceWarning, match="no trajectory.rgb.json"):
        assert len(rdb.import_from(path)) == ROWS


def test_zarrs_older_format_and_a_zipped_folder(tmp_path):
    folder = writers.diffusion_policy(tmp_path, zarr_format=2)
    archive = shutil.make_archive(tmp_path / "pusht", "zip", tmp_path, folder.name)
    for source in (folder, archive):
        buf = rdb.import_from(source)
        assert_array_equal(in_order(buf)[0]["image"], frames(STEPS))
        assert [own.attrs["operator"] for own in episodes(buf)] == list(range(12))


@needs("zarr", "3")
def test_a_sharded_zarr_lacks_nothing(tmp_path):
    root = zarr.open_group(writers.diffusion_policy(tmp_path), mode="a")
    root.create_array("data/force", data=writers.column(STEPS + 1), chunks=(4, 2), shards=(16, 2))
    assert_array_equal(in_order(rdb.import_from(tmp_path))[0]["force"][:, 0], STEPS + 1)


def test_a_partly_downloaded_zarr_is_named(tmp_path):
    folder = writers.diffusion_policy(tmp_path, zarr_format=2)
    (folder / "data/image/1.0.0.0").unlink()
    with pytest.warns(SourceWarning, match="'data/image'.* lacks 1 of its 3 chunks"):
        rdb.import_from(folder)
    (folder / "data/image/.zarray").unlink()
    with pytest.raises(FormatError, match=r"'data/image'.*partly downloaded"):
        rdb.import_from(folder)


def test_videos_beside_a_zarr_are_not_passed_over_in_silence(tmp_path):
    writers.diffusion_policy(tmp_path, "replay_buffer.zarr")
    (tmp_path / "videos/0").mkdir(parents=True)
    (tmp_path / "videos/0/0.mp4").touch()
    with pytest.warns(SourceWarning, match="videos are not imported"):
        assert len(rdb.import_from(tmp_path)) == ROWS


def test_a_missing_zarr_codec_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    folder = writers.diffusion_policy(tmp_path, zarr_format=2)
    header = json.loads((folder / "data/image/.zarray").read_text())
    (folder / "data/image/.zarray").write_text(json.dumps(header | {"compressor": {"id": "imagecodecs_x"}}))
    with pytest.raises(FormatError, match="pip install imagecodecs"):
        rdb.import_from(folder)


@pytest.mark.parametrize(("library", "name"), [("zarr", "diffusion-policy"), ("h5py", "aloha")])
def test_a_missing_library_gives_the_install_command(library, name, tmp_path, monkeypatch):
    source = WRITERS[name](tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"needs {library}.*pip install"):
        rdb.import_from(source, tmp_path / "store")
    assert os.listdir(tmp_path) == [source.name]


def test_a_missing_hdf5_filter_names_its_package(tmp_path):
    with h5py.File(path := writers.robomimic(tmp_path), "a") as file:
        del file["data/demo_2/states"]
        options = {"chunks": (2, 5), "compression": 32999, "allow_unknown_filter": True}
        file.create_dataset("data/demo_2/states", (2, 5), "f4", **options).id.write_direct_chunk((0, 0), b"x")
    with pytest.raises(FormatError, match=r"demo_2/states.*filter 32999.*pip install hdf5plugin"):
        rdb.import_from(path)
    assert len(rdb.import_from(path, exclude="states")) == ROWS


def test_jpeg_frames_read_as_acts_own_loader_reads_them(tmp_path):
    folder = writers.aloha(tmp_path, ".jpg")
    with h5py.File(folder / "episode_0.hdf5") as file:
        loaded = np.stack([cv2.imdecode(row, 1) for row in file["observations/image"]])
    for options, expected in (({}, loaded), ({"opencv": False}, loaded[..., ::-1])):
        buf = rdb.import_from(folder, **options)
        assert_array_equal(buf.get(buf.ids()[:3])["observations"]["image"], expected)
    assert buf.episodes()[0].attrs == {"sim": False}


def test_opencvs_colours_stay_right_in_a_copy_a_scaled_read_and_an_export(tmp_path):
    buf = rdb.import_from(writers.aloha(tmp_path, ".jpg"), standard_names=True)
    buf.save(tmp_path / "copy")
    with rdb.open(tmp_path / "copy") as copy:
        small = copy.get(copy.ids(), resize={"obs/image": (8, 12)})["obs"]["image"]
    assert_allclose(small.astype(int), frames(STEPS)[:, :8, :12], atol=2)
    rdb.export_to(buf, tmp_path / "out", format="lerobot", fps=50, task="lift")
    back = rdb.import_from(tmp_path / "out")
    (camera,) = (name for name, field in back.fields.items() if len(field.shape) == 3)
    assert_allclose(flatten(back.get(back.ids()))[camera].astype(int), frames(STEPS), atol=12)


@pytest.mark.parametrize("codec", ["jpeg", "video", True, False])
@pytest.mark.parametrize("name", ["aloha", "aloha-jpeg", "aloha-png", "maniskill", "drq"])
def test_compress_transcodes_every_camera(name, codec, tmp_path):
    buf = rdb.import_from(WRITERS[name](tmp_path), standard_names=True, compress=codec)
    assert buf.fields["obs" if name == "drq" else "obs/image"].compress == codec
    assert_allclose(
        picture(in_order(buf)[0]["obs"]).astype(int), frames(STEPS), atol=7 if codec == "video" else 3
    )
    if name == "maniskill":
        assert_array_equal(in_order(buf)[0]["obs"]["depth"], frames(STEPS)[..., :1])


def test_float_frames_stay_exact_unless_a_field_says_otherwise(tmp_path):
    source = writers.diffusion_policy(tmp_path, dtype=np.float32)
    exact = in_order(rdb.import_from(source))[0]["image"]
    assert exact.dtype == np.float32 and np.array_equal(exact, frames(STEPS))
    buf = rdb.import_from(source, fields={"image": rdb.Field(compress="jpeg", quality=95)})
    assert (buf.fields["image"].dtype, buf.fields["image"].quality) == (np.uint8, 95)
    assert_allclose(in_order(buf)[0]["image"].astype(int), frames(STEPS), atol=2)


def replace(path, name, change):
    with h5py.File(path, "a") as file:
        values = change(file[name][()])
        del file[name]
        if values is not None:
            file[name] = values


def blanked(rows):
    rows[-1, 20:] = 0
    return rows


DAMAGE = {
    "fewer frames": (lambda path: replace(path, "observations/image", lambda v: v[:-1]), "rows, but"),
    "a missing camera": (lambda path: replace(path, "observations/image", lambda _: None), "lacks"),
    "another shape": (lambda path: replace(path, "action", lambda v: v[:, :1]), r"float32\[1\]"),
    "a damaged frame": (lambda path: replace(path, "observations/image", blanked), "cannot be decoded"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:3000]), "partly downloaded"),
    "empty": (lambda path: path.write_bytes(b""), "cannot be read"),
    "lfs": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "a dead link": (lambda path: (path.unlink(), path.symlink_to("gone")), "download is partial"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("bad", [0, 3])
def test_one_bad_episode_is_named_or_skipped_whole(damage, bad, tmp_path):
    folder, (spoil, cause) = writers.aloha(tmp_path, ".jpg"), DAMAGE[damage]
    spoil(folder / f"episode_{bad}.hdf5")
    with pytest.raises(FormatError, match=rf"(?s)(?=.*episode_{bad}\.hdf5)(?=.*{cause}).*skip_bad=True"):
        rdb.import_from(folder, tmp_path / "store")
    assert os.listdir(tmp_path) == ["episodes"]
    with pytest.warns(SkippedFileWarning, match=rf"episode_{bad}\.hdf5") as said:
        buf = rdb.import_from(folder, skip_bad=True)
    assert len(said) == 1
    rows, kept = in_order(buf)[0], np.delete(STEPS, writers.spans()[bad])
    assert_array_equal(rows["action"][:, 0], kept)
    assert_allclose(rows["observations"]["image"], frames(kept), atol=2)
