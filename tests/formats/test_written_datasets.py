"""imitation, d3rlpy, OGBench and Dopamine, from files that they wrote, and some that are hand-made."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from replaydb.formats import SkippedFileWarning, SourceWarning, preview_import
from tests.formats.written.reading import (
    WRITTEN,
    check_partial_downloads,
    check_refused,
    copy_of,
    endings,
    read,
)

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")


@pytest.mark.parametrize("name", ["imitation", "imitation.pkl", "d3rlpy1.h5", "d3rlpy2.h5", "ogbench.npz"])
def test_rows_are_those_that_the_library_reads(name):
    expected = dict(np.load(WRITTEN / f"{name.partition('.')[0]}.expected.npz"))
    buf = read(WRITTEN / name, standard_names=True)
    kinds = np.where(expected.pop("terminated"), "terminated", "truncated")
    assert endings(buf) == list(zip(expected.pop("lengths"), kinds, strict=True))
    for key, values in expected.items():
        assert_array_equal(buf.get(buf.ids())[key], values)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("imitation", "imitation/data-00000-of-00001.arrow"),
        ("imitation", "imitation/state.json"),
        ("dopamine", "dopamine/$store$_observation_ckpt.0.gz"),
        ("dopamine", "dopamine/episode_end_indices_ckpt.1.gz"),
        *((name, name) for name in ("imitation.pkl", "d3rlpy2.h5", "ogbench.npz")),
    ],
)
def test_partial_downloads_are_refused(tmp_path, name, file):
    check_partial_downloads(copy_of(name, tmp_path), tmp_path / file)


def test_imitation_keeps_its_infos():
    for name in ("imitation", "imitation.pkl"):
        buf = read(WRITTEN / name)
        assert [info["t"] for info in buf.get(buf.ids())["infos"]] == [0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4]


def test_imitation_npz_tells_time_limits_by_infos_or_by_the_option(tmp_path):
    def save(infos):
        arrays = {"obs": np.arange(11.0), "acts": np.arange(8), "rews": np.ones(8), "infos": np.array(infos)}
        np.savez(tmp_path / "rollouts.npz", **arrays, indices=[3, 5], terminal=[True] * 3)
        return tmp_path / "rollouts.npz"

    buf = read(save([{}] * 7 + [{"TimeLimit.truncated": True}]))
    assert endings(buf) == [(3, "terminated"), (2, "terminated"), (3, "truncated")]
    assert_array_equal(buf.get(buf.ids())["next_obs"], [1, 2, 3, 5, 6, 8, 9, 10])
    assert "max_episode_steps=3" in preview_import(source := save([{}] * 8)).notes[0]
    assert endings(read(source, max_episode_steps=3)) == [
        (3, "truncated"),
        (2, "terminated"),
        (3, "truncated"),
    ]


def test_d3rlpy_observations_may_be_tuples():
    buf = read(WRITTEN / "d3rlpy2_tuple.h5")
    seen = buf.get(buf.ids())["observations"]
    assert_array_equal(seen["0"], np.load(WRITTEN / "d3rlpy2.expected.npz")["obs"])
    assert_array_equal(seen["1"], seen["0"][:, :1] + 1)


def test_d3rlpy_skips_a_bad_episode(tmp_path):
    with h5py.File(source := copy_of("d3rlpy2.h5", tmp_path), "r+") as file:
        del file["rewards_1"]
    check_refused(source, r"rewards_1.*skip_bad")
    with pytest.warns(SkippedFileWarning):
        assert endings(read(source, skip_bad=True)) == [(4, "terminated"), (5, "terminated")]


def test_early_d3rlpy_rewards_lie_with_the_observation_that_they_led_to(tmp_path):
    with h5py.File(source := copy_of("d3rlpy1.h5", tmp_path), "r+") as file:
        del file["version"]
        rewards, actions = file["rewards"][:], file["actions"][:]
    with pytest.warns(SourceWarning, match="before d3rlpy 1.1"):
        buf = read(source)
    assert endings(buf) == [(3, "terminated"), (1, "truncated"), (4, "terminated")]
    rows = buf.get(buf.ids()[:3])
    assert_array_equal(rows["rewards"], rewards[1:4])
    assert_array_equal(rows["actions"], actions[:3])
    assert len(read(source, move_rewards=False)) == 11


def test_ogbench_splits_become_partitions(tmp_path):
    copy_of("ogbench.npz", tmp_path).rename(tmp_path / "maze-v0-val.npz")
    copy_of("ogbench.npz", tmp_path).rename(tmp_path / "maze-v0.npz")
    assert preview_import(tmp_path).partitions == {"train": 8, "val": 8}


@pytest.mark.parametrize(("ends", "format"), [([2, 5], "ogbench"), ([1, 5], "npz"), ([2], "npz")])
def test_without_a_simulators_state_ogbench_is_known_by_episodes_of_one_length(tmp_path, ends, format):
    x = np.arange(1.0, 7)
    np.savez(tmp_path / "a.npz", observations=x, actions=x, terminals=np.isin(np.arange(6), ends))
    assert preview_import(tmp_path / "a.npz", max_episode_steps=9).format == format


@pytest.mark.parametrize("lengths", [(3, 3), (3, 2)])
def test_her_demonstrations(tmp_path, lengths):
    def saved(episodes):
        return np.array(episodes, None if len(set(lengths)) == 1 else object)

    obs = [
        [{"observation": np.full(2, n + t / 8), "desired_goal": np.ones(3)} for t in range(n + 1)]
        for n in lengths
    ]
    acs = [[[0, 0.5 * t] for t in range(n)] for n in lengths]
    info = [
        [{"is_success": 0.0}] * (n - 1) + [{"is_success": 1.0, "TimeLimit.truncated": True}] for n in lengths
    ]
    np.savez_compressed(tmp_path / "fetch.npz", acs=saved(acs), obs=saved(obs), info=saved(info))
    buf = read(tmp_path / "fetch.npz")
    assert len(buf.episodes()) == 2
    for k, episode in enumerate(buf.episodes()):
        rows = buf.get(episode.ids)
        assert_array_equal(rows["actions"], acs[k])
        assert_array_equal(rows["next_obs"]["observation"], [own["observation"] for own in obs[k][1:]])
        assert list(rows["info"]) == info[k] and episode.attrs == {"is_success": 1}


@pytest.mark.parametrize(("checkpoint", "steps"), [(0, (1, 8)), (1, (1, 12)), (2, (9, 22)), (None, (1, 22))])
def test_dopamine_gives_each_step_once_without_the_rows_of_zeros(checkpoint, steps):
    buf = read(WRITTEN / "dopamine", checkpoint=checkpoint)
    rows, numbers = buf.get(buf.ids()), np.arange(steps[0], steps[1] + 1)
    assert_array_equal(rows["observation"][:, 0, 0], numbers)
    assert_array_equal(rows["reward"], numbers / 2)
    assert_array_equal(rows["terminal"], np.isin(numbers, [4, 11, 15, 22]))
    assert_array_equal(rows["timeout"], np.isin(numbers, [6, 17]))
    assert buf.meta["dopamine"] == {"stack_size": 4}
    if checkpoint is None:
        assert [len(episode) for episode in buf.episodes()] == [4, 2, 5, 4, 2, 5]
    else:
        sampled = np.load(WRITTEN / f"dopamine{checkpoint}.expected.npz")
        newest = sampled["state"][:, 0, 0, -1].astype(int)
        assert_array_equal(rows["action"][newest[newest > 0] - steps[0]], sampled["action"][newest > 0])


def test_dopamine_skips_a_checkpoint_that_is_not_whole(tmp_path):
    source = copy_of("dopamine", tmp_path)
    (source / "$store$_reward_ckpt.2.gz").unlink()
    check_refused(source, r"reward_ckpt\.2\.gz is missing.*skip_bad")
    check_refused(source, "no checkpoint 7, only 0, 1, 2", checkpoint=7)
    with pytest.warns(SkippedFileWarning, match="Checkpoint 2"):
        assert len(read(source, skip_bad=True)) == 12


@pytest.mark.parametrize("name", ["dopamine_jax", "dopamine_jax_plain"])
def test_dopamine_jax(tmp_path, name):
    buf = read(WRITTEN / name, standard_names=True)
    for key, values in np.load(WRITTEN / "dopamine_jax.expected.npz").items():
        assert_array_equal(buf.get(buf.ids())[key], values)
    source = copy_of(name, tmp_path)
    check_partial_downloads(source, source / "3" / "replay" / "checkpoint.msgpack")
