from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import replaydb as rdb
from replaydb.cli import main
from tests.marks import has


@pytest.fixture
def run():
    """Runs the command, and checks its exit code. Anything that would be a traceback is raised."""

    def run(*arguments, exit_code=0):
        runner = CliRunner() if has("click", "8.2") else CliRunner(mix_stderr=False)
        result = runner.invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)
        output = result.output if has("click", "8.2") else result.stdout + result.stderr
        assert result.exit_code == exit_code, output
        return SimpleNamespace(output=output, stdout=result.stdout, stderr=result.stderr)

    return run


@pytest.fixture
def store(tmp_path):
    """Two checkpoints. Episodes last 10 steps, and pay 1 a step in "reach" and 2 in partition 7."""
    rng = np.random.default_rng(0)
    with rdb.Buffer(1000, tmp_path / "store", sampler=rdb.Prioritized()) as buf:
        for partition, n, reward in (("reach", 300, 1.0), (7, 100, 2.0)):
            buf.extend(
                obs=rng.random((n, 64), np.float32),
                action=np.arange(n) % 3,
                reward=np.full(n, reward, np.float32),
                terminated=np.arange(n) % 10 == 9,
                partition=partition,
            )
            buf.checkpoint({"step": len(buf), "loss": float("nan"), "weights": np.zeros((4, 5))})
    return tmp_path / "store"
