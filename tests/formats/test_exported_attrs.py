"""Attrs, roles and episodes' ends come back from an export."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import replaydb as rdb
from replaydb.formats import FormatError, SourceWarning, _source
from tests.systems import needs_share


def demos(*each):
    buf = rdb.Buffer(None)
    for attrs in each:
        obs = np.arange(4.0)
        buf.extend(
            obs=obs[:-1], action=obs[:-1], reward=np.ones(3), next_obs=obs[1:], terminated=obs[1:] == 3
        )
        buf.end_episode(attrs=attrs)
    return buf


def attrs_in(path, **options):
    with rdb.import_from(path, **options) as back:
        assert not any(name.startswith("replaydb") for name in back.fields)
        return [episode.attrs for episode in back.episodes()]


@pytest.mark.parametrize("name", ["out.npz", "out.hdf5"])
def test_attrs_come_back(tmp_path, monkeypatch, name):
    pytest.importorskip("h5py")
    monkeypatch.setattr(_source, "BLOCK_BYTES", 100)
    each = [
        {
            "task": "défi",
            "ok": True,
            "goal": np.ones(2),
            "mixed": 1,
            "../a\\%41": 0.5,
            "nul": "a\0",
            "self": 1,
        },
        {},
        {"task": "", "ok": False, "goal": np.zeros(2), "mixed": "x", "tree": {"a": [1, None]}, "big": 2**70},
    ]
    rdb.export_to(demos(*each), tmp_path / name)
    assert_equal(attrs_in(tmp_path / name), each)
    pieces = [each[0], each[0], {}, {}, each[2], each[2]]
    assert_equal(attrs_in(tmp_path / name, max_episode_steps=2), pieces)


def test_numpy_alone_reads_them(tmp_path):
    buf = demos({"ok": True, "raw": b"x"}, {"ok": False}, {"ok": True})
    buf.remove([7])
    with pytest.warns(SourceWarning, match="Left out the attrs 'raw'"):
        rdb.export_to(buf, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as file:
        assert_array_equal(
            file["replaydb/attrs/ok"][file["replaydb/episode"]], buf.get(buf.ids()).attrs["ok"]
        )


def test_a_minari_episodes_own_notes_become_attrs(tmp_path):
    pytest.importorskip("minari")
    each = [{"task": "lift", "ok": True}, {}, {"goal": {"x": 1.5}}]
    rdb.export_to(demos(*each), tmp_path / "demos-v0")
    assert attrs_in(tmp_path / "demos-v0") == each


@pytest.mark.parametrize(
    "arrays",
    [
        {"attrs/a": 1},
        {"attrs/a": [1, 2], "attr_episodes/a": [0]},
        {"attrs/a": [1], "attr_episodes/a": [0.5]},
        {"json_attrs/a": ["{"]},
        {"attrs/a": [1], "episode": np.zeros(3)},
        {"roles": "[1]"},
    ],
)
def test_malformed_arrays_are_named(tmp_path, arrays):
    arrays = {"episode": np.zeros(3, int)} | arrays
    np.savez(tmp_path / "in.npz", reward=np.ones(3), **{f"replaydb/{name}": arrays[name] for name in arrays})
    with pytest.raises(FormatError, match="'replaydb/"):
        rdb.import_from(tmp_path / "in.npz")


def test_episodes_stay_apart_without_their_flags(tmp_path):
    rdb.export_to(demos({}, {}), tmp_path / "out.npz", fields=["action"])
    assert attrs_in(tmp_path / "out.npz") == [{}, {}]


def test_missing_agents_are_kept_or_warned_of(tmp_path):
    buf = rdb.Buffer(None)
    for _ in range(2):
        buf.add(obs={"a": 1.0, "b": 1.0}, action=0, reward=0, terminated={"a": False, "b": True})
        buf.add(obs={"a": 1.0}, action=0, reward=0, terminated={"a": True})
    with pytest.warns(SourceWarning, match="agents 'b' are missing"):
        rdb.export_to(buf, tmp_path / "out.hdf5")
    rdb.export_to(buf, tmp_path / "out.npz")
    assert rdb.import_from(tmp_path / "out.npz").count(agent="b") == 2
    assert rdb.export_to(buf.select([0, 2]), tmp_path / "whole.hdf5") == 2


@needs_share
def test_a_connections_subset_is_exported(tmp_path):
    with demos({"n": 0}, {"n": 1}, {"n": 2}) as buf, buf.share().connect() as connection:
        assert rdb.export_to(connection.select(connection.episodes()[::2]), tmp_path / "out.npz") == 6
    assert attrs_in(tmp_path / "out.npz") == [{"n": 0}, {"n": 2}]
