import json
import os

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaydb as rdb
from tests.formats.lerobot.pictures import numbers_in, picture
from tests.formats.lerobot.samples import LENGTHS, ROWS, TASKS, recorded, rows_of, unpacked

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.hdf5"


def there_and_back(rows, out, **options):
    assert rdb.export_to(rows, out, format="robomimic", **options) == len(rows)
    return rdb.import_from(out)


def contents(path):
    found = {}

    def note(name, node):
        found[name] = dict(node.attrs), node[()].tolist() if isinstance(node, h5py.Dataset) else None

    with h5py.File(path) as file:
        file.visititems(note)
    return found


@pytest.mark.parametrize("compress", ["video", "jpeg", True])
def test_a_recording_with_no_rewards(out, compress):
    buf = recorded(compress=compress)
    back = there_and_back(buf, out)
    names = {"obs/images/top": "obs/images_top", "obs/images/wrist": "obs/images_wrist", "action": "actions"}
    rows = rows_of(back)
    assert len(rows) == len(buf.fields)
    for name, values in rows_of(buf).items():
        assert_array_equal(rows[names.get(name, name)], values, strict=True)
    assert [(len(own), own.attrs) for own in back.episodes()] == [
        (len(own), own.attrs) for own in buf.episodes()
    ]
    with h5py.File(out) as file:
        assert (file["data"].attrs["total"], "mask" in file) == (17, False)
        assert [demo.attrs["num_samples"] for demo in file["data"].values()] == LENGTHS


def test_transitions_partitions_and_the_environment(out):
    buf, steps = rdb.Buffer(None), np.arange(6, dtype=np.float32)
    for partition in "train", "valid":
        flags = {"terminated": steps == 2, "truncated": steps == 5}
        buf.extend(obs=steps, action=steps, reward=steps, next_obs=steps + 1, **flags, partition=partition)
    env_args = {"env_name": "Lift", "type": 1, "env_kwargs": {"robots": ["Panda"]}}
    back = there_and_back(buf, out, env_args=env_args)
    assert [(len(own), own.partition, own.terminated) for own in back.episodes()] == [
        (len(own), own.partition, own.terminated) for own in buf.episodes()
    ]
    found = contents(out)
    assert json.loads(found["data"][0]["env_args"]) == env_args
    assert found["mask/valid"][1] == [b"demo_2", b"demo_3"]
    assert found["data/demo_1/next_obs/state"][1] == [[4], [5], [6]]
    assert (found["data/demo_0/rewards"][1], found["data/demo_0/dones"][1]) == ([0, 1, 2], [0, 0, 1])


def test_an_import_goes_back_as_it_came(tmp_path, out):
    with h5py.File(tmp_path / "lift.hdf5", "w") as file:
        file.create_group("data").attrs.update(total=12, env_args='{"env_name": "Lift"}')
        for k in range(3):
            demo, steps = file.create_group(f"data/demo_{k}"), 10.0 * k + np.arange(4)
            demo.attrs.update(num_samples=4, model_file=f"<mujoco {k}/>")
            demo.update(actions=steps[:, None], states=-steps[:, None], rewards=steps, dones=[0, 0, 1, 1])
            demo.update({"obs/eef": steps[:, None], "next_obs/eef": steps[:, None] + 1})
            demo["initial_state/pose"] = [[k, k]]
        masks = {"train": [b"demo_0", b"demo_1"], "valid": [b"demo_2"], "better": [b"demo_1", b"demo_2"]}
        file.update({f"mask/{name}": np.array(demos) for name, demos in masks.items()})
    there_and_back(rdb.import_from(tmp_path / "lift.hdf5"), out)
    assert contents(out) == contents(tmp_path / "lift.hdf5")


def test_chosen_episodes_of_a_lerobot_dataset(tmp_path, out):
    buf = rdb.import_from(unpacked("v3", tmp_path))
    back = there_and_back(buf.select(buf.episodes()[1:]), out)
    assert numbers_in(rows_of(back)["obs/images_top"]) == rows_of(back)["rewards"].tolist() == ROWS[7:]
    assert [episode.attrs["task"] for episode in back.episodes()] == TASKS[1:]


def test_channels_go_last(out):
    buf = rdb.Buffer(None)
    buf.add(obs=picture(5).transpose(2, 0, 1), action=0)
    assert_array_equal(rows_of(there_and_back(buf, out))["obs/image"], [picture(5)])


@pytest.mark.parametrize(
    ("row", "options", "error", "message"),
    [
        ({"obs": 1}, {}, rdb.SchemaError, "no action"),
        ({"action": 1, "obs": {"a": {"b": 1}, "a_b": 2}}, {}, rdb.SchemaError, "clash"),
        ({"action": 1, "partition": "a/b"}, {}, rdb.SchemaError, "cannot name a mask"),
        ({"action": 1}, {"env_args": "Lift"}, TypeError, "env_args is a dict"),
    ],
)
def test_a_bad_request_writes_nothing(out, row, options, error, message):
    buf = rdb.Buffer(None)
    buf.add(**row)
    with pytest.raises(error, match=message):
        rdb.export_to(buf, out, format="robomimic", **options)
    assert not os.listdir(out.parent)
