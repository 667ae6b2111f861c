import json
import os
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.formats import FormatError, SourceWarning, _source
from replaydb.formats._zip_member import open_member


def steps(n=6, **more):
    return {
        "observations": np.arange(n, dtype=np.float32)[:, None] * np.ones(2, np.float32),
        "actions": np.arange(n),
        "rewards": np.arange(n, dtype=np.float32),
        **more,
    }


@pytest.fixture
def load(tmp_path):
    def load(arrays, **options):
        np.savez(tmp_path / "data.npz", **arrays)
        return rdb.import_from(tmp_path / "data.npz", **options)

    return load


def everything(buf):
    return buf.get(buf.ids())


def lengths(buf):
    return [len(episode) for episode in buf.episodes()]


def test_names_and_dtypes_are_kept(load):
    arrays = steps(terminals=np.arange(6) == 1, timeouts=np.arange(6) == 4, extra=np.ones((6, 3), np.float16))
    buf = load(arrays)
    assert list(buf.fields) == list(arrays)
    for name, values in arrays.items():
        assert_array_equal(everything(buf)[name], values, strict=True)
    assert lengths(buf) == [2, 3, 1]


def test_column_rewards_and_float_flags(load):
    flags = np.array([[0.0], [1.0], [0.0], [0.0], [0.0], [1.0]])
    buf = load(steps(rewards=np.arange(6.0)[:, None], dones=flags))
    assert_array_equal(everything(buf)["rewards"], np.arange(6.0), strict=True)
    assert_array_equal(everything(buf)["dones"], flags[:, 0] == 1, strict=True)
    assert lengths(buf) == [2, 4]


@pytest.mark.parametrize("value", [0.99, 2])
def test_a_flag_that_is_not_0_or_1_is_refused(load, value):
    with pytest.raises(FormatError, match=r"'dones'.* in row 3"):
        load(steps(dones=np.array([0, 0, 0, value, 0, 0])))


def test_standard_names_make_the_views_work(load):
    arrays = steps(terminals=np.arange(6) == 1, timeouts=np.arange(6) == 3)
    buf = load(arrays | {"next_observations": arrays["observations"] + 1}, standard_names=True)
    assert set(buf.fields) == {"obs", "action", "reward", "next_obs", "terminated", "truncated"}
    batch = buf.sample(6, replace=False, view=rdb.NStep(3, 0.5))
    order = np.argsort(batch.ids)
    assert batch["reward"][order].tolist() == [0.5, 1, 3.5, 3, 6.5, 5]
    assert batch.discount[order].tolist() == [0, 0, 0.25, 0.5, 0.25, 0.5]


def test_hidden_time_limits_are_pointed_out(load):
    with pytest.warns(SourceWarning, match="max_episode_steps"):
        assert lengths(load(steps(terminals=np.zeros(6)))) == [6]


def test_the_time_limit_counts_from_each_episodes_start(load):
    buf = load(steps(9, terminals=np.arange(9) == 1), max_episode_steps=3)
    assert lengths(buf) == [2, 3, 3, 1]
    assert np.flatnonzero(everything(buf)["timeouts"]).tolist() == [4, 7]


@pytest.mark.parametrize("name", ["next_observations", "next_obs", "obs2"])
def test_an_unflagged_reset_is_found_from_the_next_observations(load, name):
    arrays = steps()
    following = arrays["observations"] + 1
    following[2] = 50
    assert lengths(load(arrays | {name: following})) == [3, 3]


def test_episode_starts(load):
    assert lengths(load(steps(episode_starts=np.array([1, 0, 0, 0, 1, 0], bool)))) == [4, 2]


def test_one_more_observation_than_steps_gives_the_next_ones(load, monkeypatch):
    monkeypatch.setattr(_source, "BLOCK_BYTES", 50)
    batch = everything(load(steps(observations=np.arange(7.0))))
    assert batch["observations"].tolist() == [0, 1, 2, 3, 4, 5]
    assert batch["next_observations"].tolist() == [1, 2, 3, 4, 5, 6]


def test_add_next_never_takes_an_observation_from_another_episode(load):
    arrays = steps(8, terminals=np.arange(8) == 1, timeouts=np.arange(8) == 4)
    with pytest.warns(SourceWarning, match="2 rows were left out"):
        buf = load(arrays, add_next=True, standard_names=True)
    batch = everything(buf)
    assert batch["obs"][:, 0].tolist() == [0, 1, 2, 3, 5, 6]
    assert batch["next_obs"][:, 0].tolist() == [1, 1, 3, 4, 6, 7]
    assert batch["truncated"].tolist() == [0, 0, 0, 1, 0, 0]
    starts = buf.sample(200, view=rdb.Window(2, cross_episodes=True))["obs"][:, 0, 0]
    assert set(starts.tolist()) == {0, 1, 2, 5}


@pytest.mark.filterwarnings("ignore::replaydb.formats.SourceWarning")
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text("...Tt", min_size=1, max_size=14), st.none() | st.integers(1, 4), st.integers(1, 5))
def test_episodes_do_not_depend_on_the_block_size(tmp_path_factory, endings, limit, block_rows):
    n = len(endings)
    terminals, timeouts = (np.array([ending == mark for ending in endings]) for mark in "Tt")
    path = tmp_path_factory.getbasetemp() / "blocks.npz"
    np.savez(path, obs=np.arange(n), terminals=terminals, timeouts=timeouts)
    expected, episode = [], []
    for i in range(n):
        episode.append(i)
        if endings[i] != "." or len(episode) == limit or i == n - 1:
            pairs = [(j, j + 1) for j in episode[:-1]] + [(i, i)] * (endings[i] == "T")
            expected += [pairs] * bool(pairs)
            episode = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_source, "BLOCK_BYTES", 10 * block_rows)
        buf = rdb.import_from(path, max_episode_steps=limit, add_next=True)
    batches = [buf.get(episode.ids) for episode in buf.episodes()]
    assert [list(zip(batch["obs"], batch["next_obs"], strict=True)) for batch in batches] == expected


def test_a_part_of_the_wrong_length_is_refused(load):
    with pytest.raises(FormatError, match=r"'actions'.* 5 rows, but 'rewards' has 6"):
        load(steps(actions=np.arange(5)))


def test_what_is_not_per_step_goes_to_meta(load, tmp_path):
    with pytest.warns(SourceWarning, match="'episode_returns'"):
        buf = load(
            steps(episode_returns=np.array([1.0, 2.0]), env="Hopper-v2", seed=3), path=tmp_path / "store"
        )
    with buf:
        assert list(buf.fields) == ["observations", "actions", "rewards"]
        metadata = buf.meta["metadata"]
        assert (metadata["env"], metadata["seed"], metadata["episode_returns"].tolist()) == (
            "Hopper-v2",
            3,
            [1, 2],
        )


def test_unusual_array_layouts(load):
    grid = np.arange(36.0).reshape(6, 2, 3)
    pose = np.zeros(6, [("xy", "f4", 2), ("held", "?")])
    pose["xy"] = grid[:, :, 0]
    arrays = {
        "fortran": np.asfortranarray(grid),
        "big": grid.astype(">f8"),
        "pose": pose,
        "task": list("abcdéf"),
    }
    batch = everything(load(arrays))
    assert_array_equal(batch["fortran"], grid)
    assert_array_equal(batch["big"], grid, strict=True)
    assert_array_equal(batch["pose"]["xy"], grid[:, :, 0])
    assert batch["task"] == list("abcdéf")


def test_pickled_dicts_and_ragged_arrays(load):
    clouds = np.empty(3, object)
    clouds[:] = [np.ones((n, 3), np.float32) for n in (2, 0, 4)]
    arrays = {
        "obs": [{"goal": np.full(2, i), "t": float(i)} for i in range(3)],
        "action": {"arm": np.arange(3)},
        "cloud": clouds,
        "infos": [{}, {"success": True}, {}],
    }
    buf = load(arrays)
    batch = everything(buf)
    assert batch["obs"]["goal"].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert batch["action"]["arm"].tolist() == [0, 1, 2]
    assert buf.fields["cloud"].shape == (None, 3)
    assert [len(cloud) for cloud in batch["cloud"]] == [2, 0, 4]
    assert batch["infos"] == arrays["infos"]


def test_a_pickle_that_names_code_is_not_run(load, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([MakesAFolder()] * 6)
    with pytest.warns(SourceWarning, match=r"'infos'.*mkdir"):
        assert "infos" not in load(steps(infos=objects)).fields
    with pytest.raises(FormatError, match=r"'actions'.*mkdir"):
        load(steps(actions=objects))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_file_is_refused_and_leaves_no_store(tmp_path, save, damage):
    path = tmp_path / "data.npz"
    save(path, obs=np.random.default_rng(0).random((2000, 4)))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes({"cut": content[:5000], "flipped": content, "empty": b""}[damage])
    with pytest.raises(FormatError, match="damaged"):
        rdb.import_from(path, tmp_path / "store")
    assert os.listdir(tmp_path) == ["data.npz"]


@pytest.mark.parametrize("first", [0, 100, 30_000, 70_000])
def test_a_members_checksum_is_compared_wherever_reading_starts(first, tmp_path):
    content, path = np.random.default_rng(0).bytes(80_000), tmp_path / "data.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("member", content)

    def read():
        with zipfile.ZipFile(path) as archive, open_member(archive, archive.getinfo("member")) as file:
            assert (file.seek(first), len(file.read(9000))) == (first, 9000)
            file.seek(-8000, os.SEEK_CUR)
            return file.read()

    assert read() == content[first + 1000 :]
    path.write_bytes(path.read_bytes().replace(content[20_000:20_008], bytes(8)))
    with pytest.raises(zipfile.BadZipFile, match="CRC"):
        read()


def test_a_header_that_claims_more_than_is_there_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("obs.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
        )
    with pytest.raises(FormatError, match="does not match its shape"):
        rdb.import_from(tmp_path / "data.npz")


def test_large_files_stream_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr(_source, "BLOCK_BYTES", 1 << 18)
    np.savez_compressed(tmp_path / "in.npz", obs=np.zeros((4000, 4000), np.uint8))
    tracemalloc.start()
    try:
        buf = rdb.import_from(tmp_path / "in.npz")
        held, peak_in = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        rdb.export_to(buf, tmp_path / "out.npz")
        peak_out = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(peak_in, peak_out) - held < 4_000_000
    assert np.load(tmp_path / "out.npz")["obs"].shape == (4000, 4000)


def test_numpy_reads_an_export_with_no_extra_arrays(tmp_path):
    rows = {"obs": np.arange(12.0).reshape(6, 2), "z": np.arange(6) * 1j, "done": np.arange(6) % 3 == 2}
    buf = rdb.Buffer(None)
    buf.extend(rows)
    assert rdb.export_to(buf, tmp_path / "out.npz") == 6
    with np.load(tmp_path / "out.npz") as file:
        assert file.files == list(rows)
        for name, values in rows.items():
            assert_array_equal(file[name], values, strict=True)


def test_partitions_can_be_read_without_replaydb(tmp_path):
    buf = rdb.Buffer(None)
    buf.extend(x=np.arange(4), partition=["push", 1, "push", "1"])
    rdb.export_to(buf, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as file:
        names = json.loads(str(file["replaydb/partition_names"]))
        assert [names[code] for code in file["replaydb/partition"]] == ["push", "push", 1, "1"]
        assert file["x"].tolist() == [0, 2, 1, 3]
