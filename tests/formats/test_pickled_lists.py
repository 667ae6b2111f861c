"""Home-made pickles: lists of steps, lists of episodes and dicts of arrays."""

import gzip
import os
import pickle
import tracemalloc
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.formats import SkippedFileWarning, SourceWarning, preview_import
from tests.formats.written.reading import check_partial_downloads, check_refused, endings, read

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")
ENDINGS = [(3, "terminated"), (2, "truncated")]


def saved(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def serl_steps(side=4):
    def seen(t):
        return {"state": np.full((1, 3), t, "f4"), "wrist": np.full((1, side, side, 3), t, "u1")}

    return [
        {
            "observations": seen(t),
            "actions": [t, 0.5],
            "next_observations": seen(t + 1),
            "rewards": 1 if t == 2 else 0.25,
            "masks": float(t != 2),
            "dones": t in (2, 4),
            "infos": {"succeed": True, "frame": seen(t)["wrist"]} if t == 2 else {},
        }
        for t in range(5)
    ]


def as_arrays(steps):
    names = ("actions", "rewards", "masks", "dones")
    states = {
        key: np.array([own[key]["state"] for own in steps]) for key in ("observations", "next_observations")
    }
    return {key: np.array([own[key] for own in steps]) for key in names} | states


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("shape", [list, deque, lambda steps: [steps[:3], steps[3:]]])
def test_steps_as_serl_records_them(tmp_path, shape, protocol):
    buf = read(saved(tmp_path / "demos.pkl", shape(serl_steps(side=80)), protocol))
    rows = buf.get(buf.ids())
    assert endings(buf) == ENDINGS
    assert_array_equal(rows["next_observations"]["wrist"][:, 0, 7, 7, 0], [1, 2, 3, 4, 5])
    assert_array_equal(rows["actions"], [[t, 0.5] for t in range(5)])
    assert_array_equal(rows["rewards"], [0.25, 0.25, 1, 0.25, 0.25])
    assert rows["infos"][2]["frame"].shape == (1, 80, 80, 3) and rows["infos"][3] == {}
    assert buf.fields["observations/wrist"].compress is True


def test_masks_tell_terminations_from_time_limits(tmp_path):
    steps = serl_steps()
    arrays = as_arrays(steps)
    np.savez(tmp_path / "flat.npz", **arrays)
    np.savez(
        tmp_path / "jaxrl.npz", **{name.replace("dones", "dones_float"): own for name, own in arrays.items()}
    )
    saved(tmp_path / "flat.pkl", arrays)
    saved(tmp_path / "episodes.pkl", [as_arrays(steps[:3]), as_arrays(steps[3:])])
    for source in tmp_path.iterdir():
        buf = read(source)
        assert endings(buf) == ENDINGS
        assert_array_equal(buf.get(buf.ids(), view=rdb.NStep(1, 0.5)).discount, [0.5, 0.5, 0, 0.5, 0.5])


def test_masks_that_mean_something_else_get_no_role(tmp_path):
    np.savez(tmp_path / "rnn.npz", **as_arrays(serl_steps()) | {"masks": [0, 1, 1, 0, 1]})
    with pytest.warns(SourceWarning, match="'masks' has no role"):
        summary = preview_import(tmp_path / "rnn.npz")
    assert "continues" not in summary.roles


def test_episodes_with_values_of_their_own_and_one_that_is_bad(tmp_path):
    def episode(n, observed):
        return {
            "obs": np.arange(observed * 2.0).reshape(-1, 2),
            "action": np.ones(n),
            "reward": [1] * n,
            "seed": n,
        }

    source = saved(tmp_path / "paths.pkl", [episode(3, 4), episode(6, 2), episode(2, 3)])
    check_refused(source, r"episode 1 .* has 2 rows.*skip_bad")
    with pytest.warns(SkippedFileWarning):
        buf = read(source, skip_bad=True)
    assert [(len(own), own.attrs) for own in buf.episodes()] == [(3, {"seed": 3}), (2, {"seed": 2})]
    assert_array_equal(buf.get(buf.ids())["next_obs"][:, 0], [2, 4, 6, 2, 4])


def test_tuples_are_named_by_position(tmp_path):
    source = saved(
        tmp_path / "memory.pkl", [(np.full(2, t), 1, 0.5, np.full(2, t + 1), t == 1) for t in range(4)]
    )
    names = dict(zip("01234", ("obs", "action", "reward", "next_obs", "done"), strict=True))
    assert endings(read(source, rename=names)) == [(2, "terminated"), (2, "neither")]


def test_a_folder_of_pickles_may_be_gzipped_and_have_settings_too(tmp_path):
    (tmp_path / "a.pkl.gz").write_bytes(gzip.compress(pickle.dumps(serl_steps())))
    saved(tmp_path / "b.pkl", serl_steps())
    saved(tmp_path / "settings.pkl", {"seed": 1, "layers": [64, 64]})
    assert endings(read(tmp_path)) == ENDINGS * 2


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    source = saved(tmp_path / "demos.pkl", [{**own, "extra": Call()} for own in serl_steps()])
    assert endings(read(source)) == ENDINGS and not (tmp_path / "made").exists()
    check_partial_downloads(source, source)
    check_refused(saved(source, Call()), "in no known format")


def test_frames_stay_in_the_file_until_their_turn(tmp_path):
    steps = [
        {"obs": np.full((300, 300, 3), t % 256, "u1"), "action": t, "done": t == 599} for t in range(600)
    ]
    source = saved(tmp_path / "demos.pkl", steps)
    del steps
    tracemalloc.start()
    with read(source, path=tmp_path / "store") as buf:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert buf.get(buf.ids()[-1:])["obs"].max() == 599 % 256
    assert peak < source.stat().st_size * 0.6
