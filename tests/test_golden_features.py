"""The golden stores that `tests/every_feature.py` wrote open whole. Never write them again."""

import json
import shutil

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.format.manifest import FEATURES
from tests import every_feature
from tests.every_feature import EPISODE, ROWS_EACH
from tests.test_golden import GOLDEN

GONE_FROM_THE_FIRST = {0, 2, 6, 12, 13, 20, 21, 22, 25, 26, 30, 32, 37, 39}
HIGHEST = {i for i in range(80) if every_feature.priority(i) >= 7} | {73}  # The newest of the next highest.
HELD = {
    1: [i for i in range(40) if i not in GONE_FROM_THE_FIRST],
    2: [i for i in range(80) if i in HIGHEST and i % 13 and i not in GONE_FROM_THE_FIRST],
    3: [i for i in range(90, 120) if i % 13],
}
NEXT_BATCH = {1: [4, 36, 10, 15, 31, 15], 2: [48, 58, 3, 56, 64, 23], 3: [105, 93, 97, 111, 102, 97]}


@pytest.fixture
def store(tmp_path):
    pytest.importorskip("av")
    return shutil.copytree(GOLDEN / "v2-features", tmp_path / "store")


def test_it_uses_every_feature_that_all_platforms_have():
    manifests = (GOLDEN / "v2-features" / "checkpoints").glob("*.json")
    used = {name for path in manifests for name in json.loads(path.read_bytes())["requires"]}
    assert used == FEATURES.keys() - {"quad"}
    assert maintenance.verify(GOLDEN / "v2-features").ok


@pytest.mark.parametrize("number", HELD)
def test_every_row_of_each_checkpoint_reads_back(store, number):
    with rdb.open(store, readonly=True, checkpoint=number) as buf:
        assert buf.ids().tolist() == HELD[number]
        assert buf.meta["tensor"].tolist() == [number - 1, number, number + 1]
        assert every_feature.ROLES.items() <= buf.roles.items()
        for i in HELD[number]:
            found, given = buf.get([i]), every_feature.row(i)
            assert found["i"] == i and found["bonus"] == given.get("bonus", 7)
            assert found["value"].tolist() == [[-1, -1] if i % 3 else [number - 1, 1]]
            assert found.alive[0].tolist() == [agent in given["r"] for agent in buf.roles["agents"]]
            for name in ("s", "s2", "r", "terminated"):
                assert all((own == given[name].get(agent, 0)).all() for agent, own in found[name].items())
            for name in ("photo", "film"):
                assert np.abs(found[name][0] - given[name].astype(float)).mean() < 4
            assert found.attrs["number"] == i // EPISODE
            assert found.attrs["task"] == f"täsk {i // EPISODE % 2}"
            assert buf.priorities(i) == every_feature.priority(i)
        assert buf.sample(6).ids.tolist() == NEXT_BATCH[number]


def test_returns_stop_at_an_agents_end_and_before_a_removed_row(store):
    with rdb.open(store, readonly=True) as buf:
        batch = buf.get([110, 115], view=rdb.NStep(4, 0.5))
        assert batch.steps.tolist() == [[4, 3, 4], [2, 2, 2]]
        assert batch["r"][1].tolist() == [111 + 112 / 2 + 113 / 4, 116 + 117 / 2]


def test_the_run_goes_on(store):
    torch = pytest.importorskip("torch")
    progress, rng = {"step": 0, "weights": torch.zeros(3, dtype=torch.bfloat16)}, np.random.default_rng(5)
    with rdb.open(store) as buf:
        assert buf.track(progress=progress, rng=rng)
        assert progress["step"] == 3 * ROWS_EACH
        assert torch.equal(progress["weights"], torch.full([3], 4.5, dtype=torch.bfloat16))
        assert rng.random() == np.random.default_rng(0).random(4)[3]
        assert buf.sample(2, sampler=rdb.Queue()).ids.tolist() == [95, 96]
        for i in range(120, 124):
            buf.add(every_feature.row(i))
        assert buf.ids()[0] == 95  # A whole episode has gone.
        buf.checkpoint()
    assert maintenance.verify(store).ok


def test_a_device_buffer_resumes(tmp_path):
    pytest.importorskip("torch")
    store = shutil.copytree(GOLDEN / "v2-device", tmp_path / "store")
    with rdb.open(store, readonly=True) as buf:
        assert buf.priorities(buf.ids()).tolist() == [3 if i in (7, 13, 16) else 1 for i in range(6, 24)]
    with every_feature.open_on_device(store) as buf:
        batch = buf.sample(6)
        assert (len(buf), buf.meta, batch.ids.tolist()) == (18, {"step": 8}, [14, 20, 11, 16, 16, 19])
        for name, values in batch.items():
            assert values.tolist() == [
                every_feature.device_step(i // 3)[name][i % 3] for i in batch.ids.tolist()
            ]


def test_a_jax_device_buffer_resumes(tmp_path):
    jax = pytest.importorskip("jax")
    from replaydb.integrations.jax import DeviceBuffer

    def check(batch):
        ids = batch.ids.tolist()
        for name in example:
            assert batch[name].tolist() == [every_feature.device_step(i // 3)[name][i % 3] for i in ids]
        return ids

    store = shutil.copytree(GOLDEN / "v2-device", tmp_path / "store")
    example = {name: values[0] for name, values in every_feature.device_step(0).items()}
    with DeviceBuffer(18, store, num_envs=3) as buf:
        state, held = buf.init(example), list(range(6, 24))
        assert (buf.meta, check(buf.get(state, held))) == ({"step": 8}, held)
        assert buf.priorities(state, held).tolist() == [3 if i in (7, 13, 16) else 1 for i in held]
        state = buf.extend(state, every_feature.device_step(8))
        assert set(check(buf.sample(state, jax.random.key(0), 400))) == set(range(9, 27))
        buf.checkpoint(state)
    with rdb.open(store, readonly=True) as buf:
        assert check(buf.get(buf.ids())) == list(range(9, 27))
        assert buf.priorities(buf.ids()).tolist() == [
            3 if i in (13, 16) or i > 23 else 1 for i in range(9, 27)
        ]
