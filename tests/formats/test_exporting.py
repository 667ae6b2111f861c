import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.formats import FormatError


def transitions(n=4, start=0):
    obs = np.arange(start, start + n, dtype=np.float32)
    return {"obs": obs, "action": np.zeros(n, int), "reward": obs, "next_obs": obs + 1}


@pytest.fixture
def buf():
    buf = rdb.Buffer(None)
    buf.extend(transitions())
    return buf


@pytest.mark.parametrize("name", ["out.npz", "out.hdf5"])
def test_every_kind_of_field_and_boundary_comes_back(tmp_path, name):
    fields = {"obs/cloud": rdb.Field(shape=(None, 3)), "obs/order": rdb.Field(dtype=object)}
    buf = rdb.Buffer(20, fields=fields)
    for i in range(30):
        obs = {"cloud": np.full((i % 4, 3), i, np.float32), "order": "é" * (i % 3), "t": np.uint16(i)}
        where = {"partition": ["a", 7][i % 2], "stream": i % 3}
        buf.add(obs=obs, action=i, reward=1.0, terminated=i % 7 == 0, truncated=False, **where)
        if i == 20:
            buf.end_episode(**where)
    rdb.export_to(buf, tmp_path / name)
    back = rdb.import_from(tmp_path / name, standard_names=True)

    def episodes(buf):
        found = []
        for episode in buf.episodes():
            obs = buf.get(episode.ids)["obs"]
            found.append(
                (obs["t"].tolist(), obs["order"], [c.tolist() for c in obs["cloud"]], episode.partition)
            )
        return sorted(found)

    assert episodes(back) == episodes(buf)
    assert back.fields["obs/cloud"] == buf.fields["obs/cloud"]


def test_windows_do_not_join_streams_after_a_round_trip(tmp_path):
    buf = rdb.Buffer(None)
    for stream, start in enumerate((0, 100)):
        buf.extend(transitions(2, start), terminated=[False, True], stream=stream)
    rdb.export_to(buf, tmp_path / "out.npz")
    windows = rdb.import_from(tmp_path / "out.npz").sample(50, view=rdb.Window(2, cross_episodes=True))
    assert set(windows["obs"][:, 0].tolist()) == {0, 100}


def test_a_store_exports_beside_its_writer(tmp_path):
    with rdb.Buffer(None, tmp_path / "store") as writer:
        writer.extend(transitions())
        writer.checkpoint()
        writer.extend(transitions(3, 4))
        assert rdb.export_to(tmp_path / "store", tmp_path / "new folder/ö.npz") == 4
    assert np.load(tmp_path / "new folder/ö.npz")["obs"].tolist() == [0, 1, 2, 3]


def test_one_partition_and_some_fields(buf, tmp_path):
    buf.extend(transitions(2, 50), partition="demo")
    rdb.export_to(buf, tmp_path / "out.npz", partition="demo", fields=["obs"])
    back = rdb.import_from(tmp_path / "out.npz")
    assert (list(back.fields), back.partitions) == (["obs"], {"demo": 2})
    assert_array_equal(back.get(back.ids())["obs"], [50, 51])


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("out.csv", {}, FormatError, "does not tell the format"),
        ("out.npz", {"format": "csv"}, FormatError, "d4rl, lerobot, minari, mp4, npz, robomimic"),
        ("out.npz", {"env": "CartPole-v1"}, ValueError, "no option 'env'"),
        ("out.npz", {"partition": "demo"}, rdb.NotEnoughRows, "The partitions are: 0"),
        ("out.npz", {"fields": ["ob"]}, rdb.SchemaError, "no field 'ob'"),
        ("out.h5", {"fields": ["obs"]}, rdb.SchemaError, "no action and no reward"),
    ],
)
def test_a_bad_request_names_the_cause_and_writes_nothing(buf, tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        rdb.export_to(buf, tmp_path / "new" / name, **options)
    assert not os.listdir(tmp_path)


def test_an_existing_file_is_replaced_only_on_request_and_on_success(buf, tmp_path):
    path = tmp_path / "out.npz"
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        rdb.export_to(buf, path)
    unfit = rdb.Buffer(None, fields={"note": rdb.Field(dtype=object)})
    unfit.add(x=1, note=[1, "two"])
    with pytest.raises(rdb.SchemaError, match="'note': it holds a value of type list"):
        rdb.export_to(unfit, path, overwrite=True)
    assert (os.listdir(tmp_path), path.read_text()) == (["out.npz"], "mine")
    rdb.export_to(unfit, path, overwrite=True, exclude=["note"])
    assert np.load(path).files == ["x"]


@pytest.mark.parametrize("name", ["out-v0", "out.npz"])
def test_a_folder_is_never_replaced(buf, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "thesis.tex").touch()
    with pytest.raises(FileExistsError):
        rdb.export_to(buf, tmp_path / name, overwrite=True)
    assert os.listdir(tmp_path / name) == ["thesis.tex"]


@pytest.mark.parametrize("dest", ["out.hdf5", "out-v0"])
def test_no_field_hides_another_among_the_infos(tmp_path, dest):
    buf = rdb.Buffer(None)
    buf.extend(transitions(), info=[1] * 4, logp=[2] * 4, infos={"logp": {"arm": [3] * 4}})
    with pytest.raises(rdb.SchemaError, match=r"'infos/logp/arm'.* clash with the field 'logp'"):
        rdb.export_to(buf, tmp_path / dest)
    rdb.export_to(buf, tmp_path / dest, exclude=["infos"])
    assert rdb.import_from(tmp_path / dest).get([0])["infos"] == {"info": [1], "logp": [2]}


@pytest.mark.parametrize("dest", ["out.npz", "out.hdf5", "out-v0"])
@pytest.mark.parametrize("name", ["../up", "a\\b", "nul\0"])
def test_a_field_name_never_becomes_a_path_elsewhere(tmp_path, dest, name):
    buf = rdb.Buffer(None)
    buf.extend(transitions() | {name: np.ones(4)})
    with pytest.raises(rdb.SchemaError, match="cannot be a path"):
        rdb.export_to(buf, tmp_path / dest)
