"""The options for home-made files, the kinds of source, and what an import says."""

import bz2
import gzip
import lzma
import os
import re
import shutil
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.formats import FormatError, SkippedFileWarning, SourceWarning, _source, preview_import
from tests.formats.robot_writers import LENGTHS, column, write_hdf5, write_zarr

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")


def episode(k, length):
    """Step t of episode k sees 100 k + t, and that is also its action and reward."""
    seen = 100 * k + np.arange(length + 1.0)
    return {"obs": column(seen), "action": seen[:-1], "reward": seen[:-1]}


def transitions(k, length):
    own = episode(k, length)
    return own | {"obs": own["obs"][:-1], "next_obs": own["obs"][1:], "done": np.arange(length) == length - 1}


def with_reset_row(own):
    return own | {name: np.append(0, own[name]) for name in ("action", "reward")}


def combined(episodes, join=np.concatenate, **options):
    return {name: join([own[name] for own in episodes], **options) for name in episodes[0]}


def save(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return path


def check(buf, lengths):
    found = sorted((buf.get(own.ids) for own in buf.episodes()), key=lambda rows: rows["action"][0])
    assert [len(rows["action"]) for rows in found] == list(lengths)
    for k, (rows, length) in enumerate(zip(found, lengths, strict=True)):
        for name in ("obs", "action", "reward", "next_obs"):
            assert_array_equal(rows[name], transitions(k, length)[name])


def in_groups(folder, episodes):
    arrays = {f"runs/run_{k}/{name}": own[name] for k, own in enumerate(episodes) for name in own}
    return write_hdf5(folder / "a.h5", arrays), {"episodes": "runs/run_*"}


def in_files(folder, episodes):
    for k, own in enumerate(episodes):
        save(folder / f"run_{k}.npz", own)
    return folder, {"episodes": "run_*.npz"}


def with_index(folder, episodes):
    ends = np.cumsum([len(own["action"]) for own in episodes])
    return save(folder / "a.npz", combined(episodes) | {"meta/ends": ends}), {"episode_ends": "meta/ends"}


def in_object_arrays(folder, episodes):
    arrays = combined(episodes, lambda parts: np.fromiter(parts, object, len(parts)))
    return save(folder / "a.npz", arrays), {"axes": ("episode", "step")}


@settings(max_examples=60)
@given(
    st.sampled_from([in_groups, in_files, with_index, in_object_arrays]),
    st.lists(st.integers(1, 6), min_size=1, max_size=12),
    st.booleans(),
    st.sampled_from([1, 100, 1 << 20]),
)
def test_every_shape_gives_the_same_episodes(tmp_path_factory, write, lengths, reset_row, block_bytes):
    episodes = [episode(k, length) for k, length in enumerate(lengths)]
    episodes = list(map(with_reset_row, episodes)) if reset_row else episodes
    source, options = write(tmp_path_factory.mktemp("shape"), episodes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_source, "BLOCK_BYTES", block_bytes)
        check(rdb.import_from(source, reset_row=reset_row, **options), lengths)


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize("axes", [("episode", "step"), ("env", "step"), ("step", "env"), None])
def test_two_leading_axes_and_environments_in_turn(axes, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(_source, "BLOCK_BYTES", block_bytes)
    steps_first = axes is None or axes[0] == "step"
    arrays = combined([transitions(k, 5) for k in range(3)], np.stack, axis=int(steps_first))
    if axes is None:
        arrays = {name: own.reshape(15, *own.shape[2:]) for name, own in arrays.items()}
    options = {"axes": axes} if axes else {"num_envs": 3}
    check(rdb.import_from(save(tmp_path / "a.npz", arrays), **options), [5] * 3)


def test_next_observations_prove_which_axis_is_the_step(tmp_path):
    path = save(tmp_path / "a.npz", combined([transitions(k, 5) for k in range(4)], np.stack))
    check(rdb.import_from(path), [5] * 4)
    assert "axes=('episode', 'step')" in preview_import(path).notes[0]
    envs = [combined([transitions(k, 4), transitions(k + 1, 6)]) for k in (0, 2)]
    check(rdb.import_from(save(path, combined(envs, np.stack))), [4, 6] * 2)


def test_an_axis_of_agents_or_stacked_frames_is_not_taken_for_steps(tmp_path):
    sliding = np.arange(7.0)[:, None] + np.arange(4)
    for shape in ((6,), (6, 4)):
        done = np.zeros(shape, bool)
        done[-1] = True
        arrays = {"obs": sliding[:-1], "next_obs": sliding[1:], "reward": np.ones(shape), "done": done}
        assert len(rdb.import_from(save(tmp_path / "a.npz", arrays))) == 6


def test_environments_in_no_stated_order_are_sorted_into_streams(tmp_path):
    arrays = combined([transitions(k, 40) for k in range(3)])
    order = np.arange(120).reshape(3, 20, 2).transpose(1, 0, 2).ravel()  # Two rows each.
    path = save(tmp_path / "a.npz", {name: own[order] for name, own in arrays.items()})
    with pytest.warns(SourceWarning, match="interleaved.* 3 streams"):
        check(rdb.import_from(path), [40] * 3)


def test_an_episodes_own_values_become_attrs(tmp_path):
    arrays = {f"run_{k}/{name}": own for k in (0, 1) for name, own in (episode(k, 4) | {"seed": k}).items()}
    path = write_hdf5(tmp_path / "a.h5", arrays, {"run_0": {"task": "push"}, "/": {"robot": "arm"}})
    buf = rdb.import_from(path, episodes="run_*")
    assert [own.attrs for own in buf.episodes()] == [{"task": "push", "seed": 0}, {"seed": 1}]
    assert buf.meta["metadata"] == {"robot": "arm"}


def test_an_attr_may_have_any_name_that_is_text(tmp_path):
    attrs = {"ids": 1, "self": 2, "length": 3, "a/b": 4}
    arrays = {f"run_0/{name}": own for name, own in episode(0, 4).items()}
    path = write_hdf5(tmp_path / "a.h5", arrays, {"run_0": attrs | {b"\xff": 5}})
    assert rdb.import_from(path, episodes="run_*").episodes()[0].attrs == attrs


def test_the_summary_names_the_field_that_begins_episodes(tmp_path):
    path = save(tmp_path / "a.npz", {"action": np.ones(6), "episode_starts": np.arange(6) % 2 == 0})
    assert preview_import(path).endings == {"by episode_starts": 2, "not ended": 1}


def test_rename_exclude_partition_and_rows(tmp_path):
    arrays = combined([transitions(k, 4) for k in range(3)])
    arrays |= {"r": arrays.pop("reward"), "debug/a": np.ones(12), "left_depth": np.ones(12)}
    path = save(tmp_path / "a.npz", arrays)
    buf = rdb.import_from(path, rename={"r": "reward"}, exclude=["debug", "*_depth"], partition="x", rows=8)
    check(buf, [4, 4])
    assert (list(buf.partitions), len(buf.fields), buf.roles["reward"]) == (["x"], 5, "reward")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"rename": {"r": "x"}}, ValueError, "rename names 'r', but the source has only: obs"),
        ({"rename": {"action": "reward"}}, ValueError, "both be called 'reward'"),
        ({"rename": ["r"]}, TypeError, "maps old names"),
        ({"exclude": "depth"}, ValueError, "exclude names 'depth'"),
        ({"axes": ("time", "env")}, ValueError, "axes is one of"),
        ({"axes": ("step", "env"), "num_envs": 2}, ValueError, "Pass only one"),
        ({"num_envs": 3}, FormatError, "8 rows, which 3 environments"),
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"rows": -1}, ValueError, "rows"),
        ({"episodes": "run_*"}, FormatError, "No group"),
        ({"episodes": 3}, TypeError, "pattern"),
        ({"episode_ends": "ends"}, FormatError, "no array 'ends'"),
        ({"episode_ends": [5, 3, 8]}, FormatError, "do not rise"),
        ({"episode_ends": [2, 6]}, FormatError, "end at row 6.*rows=6"),
        ({"episode_ends": [2.5, 8]}, FormatError, "whole numbers"),
        ({"reset_row": True}, FormatError, "Leave out reset_row"),
        ({"compress": "gif"}, rdb.SchemaError, "gif"),
    ],
)
def test_a_wrong_option_is_named_and_leaves_nothing(options, error, words, tmp_path):
    path = save(tmp_path / "a.npz", transitions(0, 8))
    with pytest.raises(error, match=words):
        rdb.import_from(path, tmp_path / "store", **options)
    assert os.listdir(tmp_path) == ["a.npz"]


@pytest.fixture
def runs(tmp_path):
    for k, length in enumerate(LENGTHS):
        save(tmp_path / "runs" / f"run_{k}.npz", transitions(k, length))
    return tmp_path / "runs"


def test_folders_globs_and_lists_are_read_in_natural_order(runs):
    (runs / "notes.txt").write_text("not data")
    expected = np.concatenate([episode(k, length)["action"] for k, length in enumerate(LENGTHS)])
    for source in (runs, runs.parent, f"{runs}/run_*.npz", sorted(runs.glob("*.npz"), reverse=True)):
        buf = rdb.import_from(source)
        assert_array_equal(buf.get(buf.ids())["action"], expected)
    for nothing in ([], f"{runs}/*.h5"):
        with pytest.raises(FileNotFoundError, match="nothing to import"):
            rdb.import_from(nothing)


def test_no_episode_runs_from_one_file_into_the_next(tmp_path):
    for k in (0, 1):
        save(tmp_path / f"{k}.npz", {"obs": np.ones(3), "action": np.ones(3)})
    assert preview_import(tmp_path).endings == {"by the end of a file": 2}


def test_folders_named_for_splits_become_partitions(tmp_path):
    for k, split in enumerate(("train", "train", "val")):
        save(tmp_path / split / f"{k}.npz", transitions(k, 3))
    assert preview_import(tmp_path).partitions == {"train": 6, "val": 3}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_unpacked_and_nothing_of_it_stays(kind, runs, tmp_path):
    archive = shutil.make_archive(tmp_path / "out" / "runs", kind, tmp_path, "runs")
    with rdb.import_from(archive, tmp_path / "out" / "store") as buf:
        check(buf, LENGTHS)
    os.truncate(archive, os.path.getsize(archive) // 2 + 1)
    with pytest.raises(FormatError, match=r"runs\.(zip|tar).*partly downloaded"):
        rdb.import_from(archive, tmp_path / "out" / "other")
    assert sorted(os.listdir(tmp_path / "out")) == [os.path.basename(archive), "store"]


def test_a_tar_file_cut_between_two_members_is_refused(runs, tmp_path):
    archive = shutil.make_archive(tmp_path / "runs", "tar", runs)
    with tarfile.open(archive) as tar:
        os.truncate(archive, tar.getmembers()[5].offset)
    with pytest.raises(FormatError, match="partly downloaded"):
        rdb.import_from(archive)


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_a_compressed_file(suffix, library, tmp_path):
    plain = write_hdf5(tmp_path / "a.hdf5", transitions(0, 4))
    (packed := tmp_path / f"b.hdf5{suffix}").write_bytes(library.compress(plain.read_bytes()))
    check(rdb.import_from(packed), [4])
    packed.write_bytes(library.compress(plain.read_bytes()[:900]))
    with pytest.raises(FormatError, match=rf"^{packed} cannot be read as HDF5"):
        rdb.import_from(packed)


def test_an_archives_names_stay_inside_its_folder(runs, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(runs / "run_0.npz", "../../../out.npz")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(runs / "run_0.npz", "../../../out.npz")
    for kind in ("zip", "tar"):
        with rdb.import_from(tmp_path / f"a.{kind}", runs / "deep" / kind) as buf:
            check(buf, LENGTHS[:1])
    assert not list(tmp_path.rglob("out.npz"))


def test_an_archives_names_that_a_system_cannot_have_lose_no_rows(runs, tmp_path):
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        archive.add(runs / "run_0.npz", "aux./nul.npz")
        archive.add(runs / "run_1.npz", "why?.npz")
    check(rdb.import_from(tmp_path / "odd.tar"), LENGTHS[:2])
    with zipfile.ZipFile(tmp_path / "case.zip", "w") as archive:
        archive.write(runs / "run_0.npz", "a/run.npz")
        archive.write(runs / "run_1.npz", "a/RUN.npz")
    if (tmp_path / "CASE.zip").exists():
        with pytest.raises(FormatError, match="but for case"):
            rdb.import_from(tmp_path / "case.zip")
    else:
        assert len(rdb.import_from(tmp_path / "case.zip")) == sum(LENGTHS[:2])


def test_an_unfinished_download_among_the_files(runs):
    (runs / "run_11.npz").rename(runs / "run_11.npz.part")
    with pytest.raises(FormatError, match=r"run_11\.npz\.part is a download that has not finished"):
        rdb.import_from(runs)
    with pytest.warns(SkippedFileWarning):
        check(rdb.import_from(runs, skip_bad=True), LENGTHS[:-1])


def test_zarr_groups_and_folders_of_npy_files(tmp_path):
    arrays = combined([transitions(k, 3) for k in range(2)])
    check(rdb.import_from(write_zarr(tmp_path / "a.zarr", arrays)), [3, 3])
    (tmp_path / "npy").mkdir()
    for name, values in arrays.items():
        np.save(tmp_path / "npy" / name, values)
    check(rdb.import_from(tmp_path / "npy"), [3, 3])


def test_the_summary(tmp_path, capsys):
    arrays = combined([transitions(k, length) for k, length in enumerate((2, 3, 7, 4))])
    arrays |= {"done": np.arange(16) == 1, "timeouts": np.arange(16) == 4}
    path = save(tmp_path / "a.npz", arrays)
    rdb.import_from(path, quiet=True)
    assert capsys.readouterr() == ("", "")
    rdb.import_from(path)
    assert capsys.readouterr().err.splitlines()[:4] == [
        "Read 16 rows in 4 episodes, as npz.",
        "  Lengths    2 to 7 steps, median 3",
        "  Endings    1 terminated, 1 truncated, 1 cut where a row does not follow on, 1 not ended",
        "  Roles      obs=obs, action=action, reward=reward, truncated=timeouts, done=done, "
        "next.obs=next_obs",
    ]


def shuffled():
    order = np.random.default_rng(0).permutation(30)
    return {name: own[order] for name, own in transitions(0, 30).items()}


def unfilled():
    return {name: np.concatenate([own, np.zeros_like(own)]) for name, own in transitions(1, 10).items()}


@pytest.mark.parametrize("read", [rdb.import_from, preview_import])
@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (episode(0, 9), "No episode boundary was found: 9 rows"),
        (episode(0, 9) | {"ends": np.array([4, 9])}, "No episode boundary.*episode_ends='ends'"),
        (combined([episode(k, 5) for k in range(3)], np.stack, axis=1), r"No episode boundary.*axes="),
        (shuffled(), "Most rows are cut off.*num_envs"),
        (unfilled(), "last 10 of 20 rows are all zeros.*rows=10"),
        (transitions(0, 3) | {"masks": np.ones(3)}, """'masks' has no role.*{"continues": "masks"}"""),
    ],
)
def test_what_looks_wrong_is_warned_of(read, arrays, words, tmp_path):
    with pytest.warns(SourceWarning) as said:
        read(save(tmp_path / "a.npz", arrays))
    assert sum(bool(re.search(words, str(own.message))) for own in said) == 1


def test_a_declared_mask_tells_a_time_limit_from_a_termination(tmp_path):
    arrays = combined([transitions(k, 3) for k in (0, 1)]) | {"masks": 1.0 * (np.arange(6) < 5)}
    summary = preview_import(save(tmp_path / "a.npz", arrays), roles={"continues": "masks"})
    assert summary.endings == {"terminated": 1, "truncated": 1}


def test_a_refusal_shows_the_tree_and_the_option_that_reads_it(tmp_path):
    path, options = in_groups(tmp_path, [episode(k, length) for k, length in enumerate(LENGTHS)])
    with pytest.raises(FormatError) as error:
        rdb.import_from(path)
    assert str(error.value).splitlines()[1:] == [
        "It holds:",
        "  runs/",
        "    run_0/",
        "      action  float64[3]",
        "      obs  float32[4, 2]",
        "      reward  float64[3]",
        "    ... 11 more, up to run_11",
        f"Try episodes={options['episodes']!r} (--episodes).",
    ]


def test_groups_in_a_npz_are_not_taken_for_fields(tmp_path):
    arrays = {f"run_{k}/{name}": own for k in range(3) for name, own in transitions(k, 4).items()}
    with pytest.warns(SourceWarning, match=r"episodes='run_\*'"):
        rdb.import_from(save(tmp_path / "a.npz", arrays))


@pytest.mark.parametrize("options", [{}, {"skip_bad": True}])
def test_memory_does_not_grow_with_an_episode(options, tmp_path, monkeypatch):
    monkeypatch.setattr(_source, "BLOCK_BYTES", 1 << 18)
    demo = {"actions": np.ones(2000), "obs/image": np.ones((2000, 64, 64, 3), np.uint8)}
    path = write_hdf5(tmp_path / "a.h5", {f"data/demo_{k}/{n}": demo[n] for k in (0, 1) for n in demo})
    tracemalloc.start()
    try:
        with rdb.import_from(path, tmp_path / "store", **options) as buf:
            assert len(buf) == 4000
        assert tracemalloc.get_traced_memory()[1] < demo["obs/image"].nbytes / 3
    finally:
        tracemalloc.stop()
