"""`rename`, `exclude`, `compress` and `fields` change only what they name, whatever the format."""

import pickle
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replaydb as rdb
from replaydb.formats import SourceWarning, preview_import
from replaydb.formats._columns import flatten, renamed
from tests.formats import robot_writers as writers
from tests.formats.robot_writers import LENGTHS, ROWS, WRITERS, column, frames

pytestmark = pytest.mark.filterwarnings(
    "error::replaydb.formats.SourceWarning", "ignore:.*(has no step|became a ragged field)"
)
WRITTEN = Path(__file__).parent / "written"


def source_of(name, folder):
    return WRITERS[name](folder) if name in WRITERS else WRITTEN / name


def rows_of(buf):
    return flatten(buf.get(buf.ids()))


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("drq", ["observation", "action", "reward", "discount"]),
        ("dreamer-chunks", ["action", "reward", "is_first", "is_terminal"]),
        ("libero", ["obs", "rewards", "dones"]),
        ("maniskill", ["obs", "actions", "rewards", "truncated"]),
        ("ogbench.npz", ["observations", "actions"]),
        ("d3rlpy1.h5", ["terminals"]),
        ("dopamine", ["terminal", "reward"]),
        ("sb3.pkl", ["observations", "next_observations", "rewards", "timeouts"]),
    ],
)
def test_renamed_fields_keep_their_values_and_roles(tmp_path, name, old):
    source, rename = source_of(name, tmp_path), {own: f"field{k}" for k, own in enumerate(old)}
    plain, named = rdb.import_from(source), rdb.import_from(source, rename=rename)
    new_names = {f"next_{own}": f"next_{new}" for own, new in rename.items()} | rename
    expected, found = {renamed(n, new_names): own for n, own in rows_of(plain).items()}, rows_of(named)
    assert found.keys() == expected.keys()
    for key in found.keys() - {"states"}:
        assert_array_equal(found[key], expected[key], key)
    assert named.roles.keys() == plain.roles.keys()
    for key in "length", "terminated", "return":
        assert_array_equal(named.episode_table()[key], plain.episode_table()[key], key)


def test_a_new_name_with_a_role_of_its_own_wins(tmp_path):
    steps = np.arange(6)
    np.savez(tmp_path / "a.npz", obs=column(steps), rewards=steps, bonus=-steps, dones=steps % 3 == 2)
    rename = {"dones": "timeouts", "rewards": "sparse", "bonus": "reward"}
    summary = preview_import(tmp_path / "a.npz", rename=rename)
    assert summary.roles == {"obs": "obs", "reward": "reward", "truncated": "timeouts"}


def test_a_minari_dataset_keeps_its_roles_under_other_names(tmp_path):
    buf = rdb.import_from(WRITTEN / "sb3.pkl")
    rdb.export_to(buf, tmp_path / "saved-v0")
    named = rdb.import_from(tmp_path / "saved-v0", rename={"terminations": "fell", "rewards": "r"})
    assert named.roles["reward"] == "r" and named.episode_table()["terminated"].sum() == 3


@pytest.mark.parametrize(
    ("name", "exclude"),
    [
        ("ogbench.npz", ["actions"]),
        ("maniskill", ["actions", "rewards"]),
        ("isaac-lab", ["actions"]),
        ("libero", ["obs/image"]),
    ],
)
def test_what_is_left_out_changes_no_episode(tmp_path, name, exclude):
    source = source_of(name, tmp_path)
    whole, part = preview_import(source), preview_import(source, exclude=exclude)
    assert part.fields.keys() == whole.fields.keys() - set(exclude)
    assert (part.lengths.tolist(), part.endings) == (whole.lengths.tolist(), whole.endings)


@pytest.mark.parametrize(
    ("name", "flag", "warning"),
    [("d3rlpy1.h5", "terminals", "counts as a termination"), ("dopamine", "terminal", "may be joined")],
)
def test_leaving_out_a_flag_that_is_needed_warns(name, flag, warning):
    with pytest.warns(SourceWarning, match=f"Without '{flag}', .*{warning}"):
        rdb.import_from(WRITTEN / name, exclude=[flag])


@pytest.mark.parametrize("format", ["robomimic", "lerobot"])
def test_a_flag_that_is_raised_early_has_a_standard_name_and_is_exported(tmp_path, format):
    source = writers.robomimic(tmp_path)
    raised = rows_of(rdb.import_from(source))["dones"]
    options = {"fps": 10, "task": "lift"} if format == "lerobot" else {}
    for name in "first", "second":
        buf = rdb.import_from(source, standard_names=True, exclude=["next_obs"] * (name == "first"))
        assert_array_equal(rows_of(buf)["done_in_file"], raised)
        assert np.flatnonzero(rows_of(buf)["done"]).tolist() == (np.cumsum(LENGTHS) - 1).tolist()
        rdb.export_to(buf, source := tmp_path / name, format=format, **options)


def test_every_observation_goes_under_obs_where_nothing_else_has_a_role(tmp_path):
    steps = np.arange(5)
    arrays = {"data/state": column(steps), "data/image": frames(steps), "meta/episode_ends": np.array([2, 5])}
    summary = preview_import(writers.write_zarr(tmp_path / "a.zarr", arrays), standard_names=True)
    assert set(summary.fields) == {"obs/state", "obs/image"}


@pytest.mark.parametrize("compress", [True, "jpeg"])
def test_a_declaration_keeps_the_stack_that_the_importer_found(tmp_path, compress):
    source = writers.drq(tmp_path)
    buf = rdb.import_from(source, fields={"observation": rdb.Field(compress=compress)})
    for name in "observation", "next_observation":
        assert (buf.fields[name].compress, buf.fields[name].stack_size) == (compress, 3)
        assert_allclose(rows_of(buf)[name], rows_of(rdb.import_from(source))[name], atol=3)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("options", [{"compress": "jpeg"}, {"fields": {"obs": rdb.Field(compress="jpeg")}}])
def test_frames_after_an_axis_for_time_are_transcoded(tmp_path, depth, options):
    stacks = [frames(np.arange(k, k + depth)) for k in range(5)]
    steps = [{"obs": stacks[k], "next_obs": stacks[k + 1], "reward": 0.0, "done": k == 3} for k in range(4)]
    (tmp_path / "demos.pkl").write_bytes(pickle.dumps(steps))
    buf = rdb.import_from(tmp_path / "demos.pkl", **options)
    assert buf.fields["obs"].compress == buf.fields["next_obs"].compress == "jpeg"
    assert_allclose(rows_of(buf)["next_obs"], np.array(stacks[1:], float), atol=3)


def test_compress_says_what_it_could_not_do(tmp_path):
    steps = np.arange(4)
    np.savez(tmp_path / "a.npz", obs=frames(steps) / 255, done=steps == 3, timeouts=steps < 0)
    with pytest.warns(SourceWarning, match="'obs' was not compressed as video"):
        buf = rdb.import_from(tmp_path / "a.npz", compress="video")
    assert_array_equal(rows_of(buf)["obs"], frames(steps) / 255)
    with pytest.warns(SourceWarning, match="has no images"):
        rdb.import_from(WRITTEN / "sb3.pkl", compress="jpeg")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Depth is meant to stay lossless.
        assert len(rdb.import_from(writers.maniskill(tmp_path), compress="jpeg")) == ROWS


def test_the_summary_tells_how_libero_pairs_observations_with_actions(tmp_path):
    path = writers.robomimic(tmp_path)
    assert not any("LIBERO" in note for note in preview_import(path).notes)
    with h5py.File(path, "a") as file:
        file["data"].attrs["macros_image_convention"] = "opengl"
    summary = preview_import(path)
    assert summary.lengths.tolist() == list(LENGTHS) and "after its row's action" in str(summary)
