"""Short runs of the examples that train or record, each as a user would start it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb

EXAMPLES = Path(__file__).parents[2] / "examples"


def environment(cwd):
    return os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(cwd)}


def run(script, *arguments, cwd):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(cwd), capture_output=True, text=True, check=False)


def test_a_killed_run_resumes_to_the_same_weights_and_the_demo_fails_if_it_did_not_learn(tmp_path):
    # No policy can beat 500, so this run passes every check but the last.
    result = run("kill_and_resume.py", "--steps=4000", "--min-return=500", cwd=tmp_path)

    killed_at = re.search(r"last checkpoint is at step ([\d,]+)", result.stdout)[1]
    assert 1_600 <= int(killed_at.replace(",", "")) < 4_000
    assert f"Resuming at step {killed_at} with {killed_at} rows" in result.stdout
    uninterrupted, resumed = re.findall(r"\b[0-9a-f]{64}\b", result.stdout)
    assert uninterrupted == resumed
    assert result.returncode == 1
    assert re.fullmatch(r"FAILED: the mean return is \d+, not above 500\n", result.stderr)
    assert list(tmp_path.iterdir()) == []


def test_a_finished_cartpole_run_is_not_trained_again(tmp_path):
    first = run("cartpole_dqn.py", "store", "--steps=1100", cwd=tmp_path)
    again = run("cartpole_dqn.py", "store", "--steps=1100", cwd=tmp_path)

    assert (first.returncode, again.returncode) == (0, 0), first.stderr + again.stderr
    assert again.stdout == "Resuming at step 1,100 with 1,100 rows\n" + first.stdout
    with rdb.open(tmp_path / "store", readonly=True) as buf:
        assert len(buf) == 1_100
        agent = {}
        assert buf.track(agent=agent)
        assert agent["updates"] == 50
        assert all(np.isfinite(array).all() for array in agent["weights"])


def test_cartpole_refuses_a_folder_that_is_not_a_store_without_a_traceback(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    result = run("cartpole_dqn.py", ".", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_killed_recording_goes_on_and_trains_a_policy(tmp_path):
    killed = run("record_cameras.py", "demos", "--kill-after=5", cwd=tmp_path)
    resumed = run("record_cameras.py", "demos", "--episodes=30", cwd=tmp_path)
    unbroken = run("record_cameras.py", "unbroken", "--episodes=30", cwd=tmp_path)
    assert (killed.returncode, resumed.returncode, unbroken.returncode) == (-9, 0, 0), resumed.stderr
    assert resumed.stdout.startswith("Found 5 episodes")
    with rdb.open(tmp_path / "demos") as first, rdb.open(tmp_path / "unbroken") as second:
        np.testing.assert_equal(dict(first.get(first.ids())), dict(second.get(second.ids())))

    trained = run("behaviour_cloning.py", "demos", "--steps=100", cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    losses = list(map(float, re.findall(r"episodes is ([\d.]+)", trained.stdout)))
    assert losses[-1] < losses[0] / 2


def test_pettingzoo(tmp_path):
    result = run("pettingzoo_parallel.py", "--episodes=3", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "75 rows in 3 episodes" in result.stdout
    assert "For a central critic: obs (32, 28), state (32, 28)" in result.stdout
    assert "For adversary_0: obs (32, 8), 3-step reward (32,)" in result.stdout
    assert "For agent_1: obs (32, 10), 3-step reward (32,)" in result.stdout


def test_sac_on_pendulum(tmp_path):
    result = run("sb3_sac_pendulum.py", "--steps=110", "--episodes=1", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"stock buffer: mean return -\d+.*\nreplaydb: mean return -\d+", result.stdout)
    assert "Saved 110 steps" in result.stdout


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("gymnax_dqn.py", ["--rounds=20", "--round-steps=100"]),
        ("vector_dqn_torch.py", ["--steps=600", "--checkpoint-every=50"]),
    ],
)
def test_a_device_agent_learns_and_resumes_to_the_same_weights_after_a_kill(script, options, tmp_path):
    command = [sys.executable, EXAMPLES / script, "killed", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(tmp_path), stdout=subprocess.PIPE) as victim:
        for _ in range(5):
            assert victim.stdout.readline().startswith(b"Step")
        victim.kill()
    resumed, unbroken = (run(script, path, *options, cwd=tmp_path) for path in ("killed", "unbroken"))
    assert (victim.returncode, resumed.returncode) == (-9, 0), resumed.stderr
    assert resumed.stdout.startswith("Resuming at step") and "\nStep " in resumed.stdout
    assert resumed.stdout.splitlines()[-1] == unbroken.stdout.splitlines()[-1]
    assert int(re.search(r"Mean return: (\d+)\. Weights: \w{16}", resumed.stdout)[1]) > 60
