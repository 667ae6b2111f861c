"""The loader with a device, and the dataset under a real DataLoader."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import replaydb as rdb
from replaydb.integrations.torch import ReplayDataset
from tests.systems import WINDOWS

pytestmark = [
    pytest.mark.filterwarnings("ignore:os.fork"),  # JAX's, when another test has loaded it.
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

# A fork server is Python 3.14's default. With this, its workers need not each import torch.
multiprocessing.set_forkserver_preload(["replaydb.integrations.torch"])
WORKERS = {"num_workers": 2, "multiprocessing_context": "spawn" if WINDOWS else "forkserver"}


def rows(start, stop):
    steps = np.arange(start, stop)
    return {"obs": {"step": steps}, "reward": steps.astype(np.float32), "next_obs": {"step": steps + 1}}


@pytest.fixture
def store(tmp_path):
    with rdb.Buffer(1000, tmp_path / "store", seed=0) as buf:
        buf.extend(rows(0, 1000))
    return tmp_path / "store"


def draws(batches, count=None):
    return [tuple(batch["obs"]["step"].tolist()) for batch in itertools.islice(batches, count)]


def test_the_loader_yields_tensors_on_its_device(store):
    with rdb.open(store, readonly=True) as buf:
        batch = next(buf.loader(8, device="cpu", view=rdb.NStep(2, gamma=0.5)))
        assert isinstance(batch["reward"], torch.Tensor)
        assert isinstance(batch.discount, torch.Tensor)
        assert batch["obs"]["step"].tolist() == batch.ids.tolist()
        assert next(buf.loader(8, device="meta"))["obs"]["step"].device.type == "meta"
        assert isinstance(next(buf.loader(8))["reward"], np.ndarray)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("prefetch", [1, 4])
def test_a_prefetching_loader_resumes_exactly(store, device, prefetch):
    with rdb.open(store) as buf:
        loader = buf.loader(16, prefetch=prefetch, device=device)
        first_ten = draws(loader, 10)
        number = buf.checkpoint().number
        second_ten = draws(loader, 10)
    np.random.seed(123)
    with rdb.open(store, checkpoint=number) as buf:
        assert draws(buf.loader(16, prefetch=prefetch, device=device), 10) == second_ten
    assert len(set(first_ten + second_ten)) == 20


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_keep_their_fields_and_attributes_through_a_dataloader(store, workers):
    dataset = ReplayDataset(store, 8, batches=5, view=rdb.NStep(1, gamma=0.5))
    loader = DataLoader(dataset, batch_size=None, num_workers=workers)
    batches = list(loader)
    assert len(batches) == len(loader) == 5
    for batch in batches:
        assert torch.equal(batch["obs"]["step"] + 1, batch["next_obs"]["step"])
        assert batch["reward"].tolist() == batch.ids.tolist()
        assert torch.equal(batch.discount, torch.full((8,), 0.5))
        assert batch.mask is None


@pytest.mark.parametrize("options", [{}, WORKERS, WORKERS | {"persistent_workers": True}])
def test_workers_and_passes_draw_differently_but_follow_the_torch_seed(store, options):
    def two_passes():
        torch.manual_seed(0)
        loader = DataLoader(ReplayDataset(store, 8, batches=4), batch_size=None, **options)
        return draws(loader) + draws(loader)

    drawn = two_passes()
    assert len(set(drawn)) == 8
    assert two_passes() == drawn


def test_distributed_ranks_with_one_seed_draw_differently(store, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    drawn = []
    for rank in (0, 1, 0):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        torch.manual_seed(0)
        drawn.append(draws(ReplayDataset(store, 8), 2))
    assert drawn[0] == drawn[2] != drawn[1]


def join_group(monkeypatch, rank):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)


@pytest.mark.parametrize("told_by", ["group", "RANK", "SLURM_PROCID"])
@pytest.mark.parametrize("options", [{}, WORKERS, WORKERS | {"persistent_workers": True}])
def test_ranks_differ_though_the_dataset_was_made_before_they_were_known(
    store, told_by, options, monkeypatch
):
    dataset = ReplayDataset(store, 8, batches=2)

    def two_passes(rank):
        if told_by == "group":
            join_group(monkeypatch, rank)
        else:
            monkeypatch.setenv(told_by, str(rank))
        torch.manual_seed(0)
        loader = DataLoader(dataset, batch_size=None, generator=torch.Generator().manual_seed(0), **options)
        return draws(loader) + draws(loader)

    assert len(set(two_passes(0) + two_passes(1))) == 8


def test_a_dataset_from_another_process_goes_by_this_ones_rank(store, monkeypatch):
    sent = pickle.dumps(ReplayDataset(store, 8, batches=2))

    def drawn(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(0)
        return draws(DataLoader(pickle.loads(sent), batch_size=None, **options))

    for options in ({}, WORKERS, *[{"num_workers": 1, "multiprocessing_context": "fork"}] * (not WINDOWS)):
        assert drawn(1, **options) == drawn(1, **options) != drawn(2, **options)


def test_a_spawned_worker_draws_as_the_rank_that_started_it(store, monkeypatch):
    def first_batch(dataset):
        torch.manual_seed(0)
        return draws(dataset, 1)

    dataset, expected, sent = ReplayDataset(store, 8), [], []
    for rank in (0, 1):
        with monkeypatch.context() as in_group:
            join_group(in_group, rank)
            expected.append(first_batch(dataset))
            sent.append(pickle.dumps(dataset))
    assert [first_batch(pickle.loads(each)) for each in sent] == expected
    assert expected[0] != expected[1]
    join_group(monkeypatch, 1)  # As when rank 0 sends its dataset to the others.
    assert first_batch(pickle.loads(sent[0])) == expected[1]


def test_passes_differ_though_each_worker_sets_a_fixed_seed(store):
    dataset = ReplayDataset(store, 8, batches=2)
    torch.manual_seed(0)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, worker_init_fn=torch.random.manual_seed)
    assert len(set(draws(loader) + draws(loader))) == 4


@pytest.mark.parametrize(("start_method", "keep"), [("fork", 1), ("spawn", 4)])
def test_workers_read_the_same_checkpoint_while_a_writer_moves_on(store, start_method, keep):
    dataset = ReplayDataset(store, 64, batches=4)
    with rdb.Buffer(1000, store, keep=keep) as writer:
        for lap in range(1, 4):
            writer.extend(rows(1000 * lap, 1000 * lap + 1000))
            writer.checkpoint()
        loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=start_method)
        steps = np.array(draws(loader))
    assert steps.shape == (4, 64)
    assert steps.max() < 1000


def test_a_worker_whose_checkpoint_is_gone_takes_the_newest_unless_one_was_chosen(store):
    newest = pickle.dumps(ReplayDataset(store, 64))
    chosen = pickle.dumps(ReplayDataset(rdb.open(store, checkpoint=1, readonly=True), 64))
    with rdb.Buffer(1000, store, keep=1) as writer:
        writer.extend(rows(1000, 2000))
    with pytest.warns(RuntimeWarning, match="samples the newest"):
        assert np.min(draws(pickle.loads(newest), 1)) >= 1000
    with pytest.raises(FileNotFoundError, match="no checkpoint 1"):
        pickle.loads(chosen)


SAMPLE_UNTIL_KILLED = """
import sys
import numpy as np
from torch.utils.data import DataLoader
import replaydb as rdb
from replaydb.integrations.torch import ReplayDataset

buf = rdb.Buffer(1000, sys.argv[1])
buf.extend(step=np.arange(500))
buf.checkpoint()
buf.extend(step=np.arange(500, 510))
dataset = ReplayDataset(sys.argv[1], 8)
loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
for count, _ in enumerate(loader):
    if count == 4:
        print("sampling", flush=True)
"""


def test_the_store_is_whole_after_a_writer_and_its_two_workers_are_killed(tmp_path):
    command = [sys.executable, "-c", SAMPLE_UNTIL_KILLED, tmp_path / "store"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            assert process.stdout.readline() == "sampling\n"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.stdout.read()  # Ends when the workers are dead too.
    with rdb.open(tmp_path / "store") as buf:
        assert buf.get(buf.ids())["step"].tolist() == list(range(500))
        assert buf.sample(8)["step"].max() < 500


def test_misuse_is_refused_before_any_worker_starts(store, tmp_path):
    with pytest.raises(ValueError, match=r"buf\.loader"):
        ReplayDataset(rdb.Buffer(10), 8)
    with pytest.raises(FileNotFoundError):
        ReplayDataset(tmp_path / "missing", 8)
    with pytest.raises(rdb.SchemaError, match="nothing"):
        ReplayDataset(store, 8, fields=["nothing"])
    with pytest.raises(ValueError, match="batches"):
        ReplayDataset(store, 8, batches=-1)
    with pytest.raises(TypeError, match="never ends"):
        len(ReplayDataset(store, 8))


def test_a_dataset_has_every_views_attributes_and_refuses_a_queue(tmp_path):
    with rdb.Buffer(None, tmp_path) as buf:
        buf.extend(reward=np.ones(9))
    batch = next(iter(ReplayDataset(tmp_path, 50, view=[rdb.Offsets({"reward": [-1]}), rdb.NStep(1, 1)])))
    assert batch.masks["reward"][:, 0].tolist() == (batch.ids > 0).tolist()
    assert batch.steps.tolist() == [[1]] * 50
    with pytest.raises(ValueError, match="Queue cannot serve"):
        ReplayDataset(tmp_path, 4, sampler=rdb.Mixture({rdb.Queue(): 1, rdb.Uniform(): 1}))
