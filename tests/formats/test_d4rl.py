import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.formats import FormatError, SourceWarning

N = 8


def write(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, compression="gzip" if np.ndim(values) else None)
    return path


def read(path):
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: arrays.update({name: item[()]}) if hasattr(item, "shape") else None
        )
    return arrays


@pytest.fixture
def hopper():
    observations = np.arange(N * 3, dtype=np.float32).reshape(N, 3)
    return {
        "observations": observations,
        "next_observations": observations + 3,
        "actions": np.linspace(-1, 1, N * 2, dtype=np.float32).reshape(N, 2),
        "rewards": np.arange(N, dtype=np.float32),
        "terminals": np.arange(N) == 2,
        "timeouts": np.arange(N) == 6,
        "infos/qpos": np.ones((N, 4)),
        "metadata/algorithm": "SAC",
        "metadata/iteration": 20,
        "metadata/policy/fc0/weight": np.ones((N, 3), np.float32),
    }


def test_import_and_export_give_the_same_file(tmp_path, hopper):
    source = write(tmp_path / "in.hdf5", hopper)
    with rdb.import_from(source, tmp_path / "store") as buf:
        assert [len(episode) for episode in buf.episodes()] == [3, 4, 1]
        assert_array_equal(buf.get(buf.ids())["infos"]["qpos"], hopper["infos/qpos"])
        assert buf.meta["metadata"]["algorithm"] == "SAC"
        # These weights have as many rows as there are steps, and still are no field.
        assert not any("weight" in name for name in buf.fields)
    rdb.export_to(tmp_path / "store", tmp_path / "out.h5")
    before, after = read(source), read(tmp_path / "out.h5")
    assert before.keys() == after.keys()
    for name in before:
        assert_array_equal(after[name], before[name], strict=True)


def test_an_old_file_with_column_arrays_and_no_timeouts(tmp_path, hopper):
    old = {
        "observations": hopper["observations"],
        "actions": hopper["actions"],
        "rewards": hopper["rewards"][:, None],
        "terminals": hopper["terminals"][:, None].astype(np.float32),
    }
    buf = rdb.import_from(write(tmp_path / "no suffix", old), max_episode_steps=4, standard_names=True)
    batch = buf.get(buf.ids())
    assert_array_equal(batch["reward"], hopper["rewards"], strict=True)
    assert_array_equal(batch["terminated"], hopper["terminals"], strict=True)
    assert_array_equal(batch["truncated"], hopper["timeouts"], strict=True)


def test_chunks_are_read_in_numeric_order_and_never_joined(tmp_path):
    arrays = {}
    for number in (10, 2):
        arrays |= {
            f"virtual/{number}/observations": np.full(3, number),
            f"virtual/{number}/rewards": np.ones(3),
        }
    buf = rdb.import_from(write(tmp_path / "chunks.hdf5", arrays))
    assert [buf.get(each.ids)["observations"].tolist() for each in buf.episodes()] == [[2] * 3, [10] * 3]


def test_chunks_beside_the_whole_arrays_are_not_read_twice(tmp_path, hopper):
    buf = rdb.import_from(write(tmp_path / "both.hdf5", hopper | {"virtual/0/rewards": hopper["rewards"]}))
    assert len(buf) == N
    assert not any(name.startswith("virtual") for name in buf.fields)


def test_links_text_ragged_and_compound_arrays(tmp_path, hopper):
    path = write(tmp_path / "odd.hdf5", hopper)
    with h5py.File(path, "a") as file:
        file.attrs["env"] = "Hopper-v2"
        file["alias"] = file["rewards"]
        file["broken"] = h5py.SoftLink("/nowhere")
        file["infos/loop"] = file["/"]
        file["task"] = [f"é{i}" for i in range(N)]
        file["pose"] = np.ones(N, [("xy", "f4", 2), ("held", "i1")])
        contacts = file.create_dataset("contacts", (N,), h5py.vlen_dtype(np.int32))
        contacts[1] = [4, 5]
    with pytest.warns(SourceWarning, match="'broken'"):
        buf = rdb.import_from(path, tmp_path / "store")
    with buf:
        batch = buf.get([0, 1])
        assert buf.meta["metadata"]["env"] == "Hopper-v2"
    assert batch["alias"].tolist() == [0, 1]
    assert batch["task"] == ["é0", "é1"]
    assert batch["pose"]["xy"].tolist() == [[1, 1], [1, 1]]
    assert [row.tolist() for row in batch["contacts"]] == [[], [4, 5]]


def test_another_kind_of_hdf5_file_is_refused_with_what_it_holds(tmp_path):
    with pytest.raises(FormatError, match=r"not a D4RL-style file.*only: data"):
        rdb.import_from(write(tmp_path / "demos.hdf5", {"data/run_0/actions": np.ones(3)}))


def test_a_cut_download_is_refused(tmp_path, hopper):
    path = write(tmp_path / "cut.hdf5", hopper)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(FormatError, match="cannot be read as HDF5"):
        rdb.import_from(path)


def test_export_untangles_streams_and_flags_every_episodes_end(tmp_path):
    buf = rdb.Buffer(None)
    for step in range(3):
        obs = np.array([step, 100 + step])
        done = np.array([False, step == 1])
        buf.extend(obs=obs, action=-obs, reward=obs / 2, done=done, logp=obs, stream=[0, 1])
    rdb.export_to(buf, tmp_path / "out.hdf5")
    arrays = read(tmp_path / "out.hdf5")
    assert arrays["observations"].tolist() == arrays["infos/logp"].tolist() == [0, 1, 2, 100, 101, 102]
    assert arrays["terminals"].tolist() == [0, 0, 0, 0, 1, 0]
    assert arrays["timeouts"].tolist() == [0, 0, 1, 0, 0, 0]


def test_done_at_a_time_limit_is_not_exported_as_terminal(tmp_path):
    buf = rdb.Buffer(None)
    buf.extend(obs=[0, 1], action=[0, 0], reward=[0, 0], done=[True, True], truncated=[True, False])
    rdb.export_to(buf, tmp_path / "out.hdf5")
    arrays = read(tmp_path / "out.hdf5")
    assert (arrays["terminals"].tolist(), arrays["timeouts"].tolist()) == ([0, 1], [1, 0])
