"""The TorchRL adapter against TorchRL's own buffers."""

import copy
import io
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from tensordict import NonTensorStack, TensorDict
from torchrl import data as stock
from torchrl.data import LazyTensorStorage
from torchrl.data.replay_buffers.samplers import prioritized
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import RenameTransform, RewardScaling

import replaydb as rdb
from replaydb.integrations import torchrl as adapter
from replaydb.integrations.torchrl import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer

PRIORITIZED = {"alpha": 0.7, "beta": 0.5}


class PlainTree:
    """Lets the stock sampler run where TorchRL's compiled extension does not load."""

    def __init__(self, size, reduce):
        self.values, self.reduce = torch.zeros(size), reduce

    def __getitem__(self, index):
        return self.values[index]

    def __setitem__(self, index, values):
        self.values[index] = torch.as_tensor(values).float()

    def query(self, start, stop):
        return self.reduce(self.values[start:stop]).item()

    def scan_lower_bound(self, masses):
        return self.values.cumsum(0).numpy().searchsorted(masses)


@pytest.fixture(autouse=True)
def trees(monkeypatch):
    if prioritized.SumSegmentTreeFp32 is None:
        for bits in (32, 64):
            monkeypatch.setattr(prioritized, f"SumSegmentTreeFp{bits}", partial(PlainTree, reduce=torch.sum))
            monkeypatch.setattr(prioritized, f"MinSegmentTreeFp{bits}", partial(PlainTree, reduce=torch.min))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


def steps(start, stop, length=5):
    """Episodes of that length, in which the observation counts the steps."""
    at = torch.arange(start, stop)[:, None]
    done = at % length == length - 1
    following = {"observation": at + 1.0, "reward": at.float(), "done": done, "terminated": done.clone()}
    following["truncated"] = torch.zeros_like(done)
    root = {"observation": at.float(), "is_init": at % length == 0, "truncated": torch.zeros_like(done)}
    return TensorDict(root | {"next": following}, [stop - start])


def rich_steps(start, stop):
    data, count = steps(start, stop), stop - start
    data["hidden"] = torch.randn(count, 2).bfloat16()
    data["pixels"] = torch.randint(256, (count, 3, 4, 4), dtype=torch.uint8)
    data["agents"] = TensorDict(action=torch.randn(count, 3, 2).bfloat16(), batch_size=[count, 3])
    data["task"] = NonTensorStack(*(f"task {at}" for at in range(start, stop)))
    return data


def both(size=12, **options):
    name = "TensorDictPrioritizedReplayBuffer" if "alpha" in options else "TensorDictReplayBuffer"
    return [
        getattr(library, name)(storage=LazyTensorStorage(size), **copy.deepcopy(options))
        for library in (adapter, stock)
    ]


def assert_equal(actual, expected):
    assert (actual.batch_size, actual.device, actual.names) == (
        expected.batch_size,
        expected.device,
        expected.names,
    )
    assert set(actual.keys()) - {"row_id"} == set(expected.keys())
    for key in list(expected.keys()):
        if isinstance(expected[key], TensorDict):
            assert_equal(actual[key], expected[key])
        elif isinstance(expected[key], torch.Tensor):
            torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)
        else:
            assert actual[key] == expected[key]


def observations(data):
    return data["observation"][..., 0].long()


def test_rows_indices_counts_and_samples_are_the_stock_buffers():
    ours, theirs = both(batch_size=6)
    for start, stop in [(0, 5), (5, 6), (6, 15), (15, 16), (16, 19), (19, 30), (30, 33)]:
        if start in (16, 30):
            for buffer in (ours, theirs):
                buffer.empty(empty_write_count=start == 30)
        data = rich_steps(start, stop)
        given = [data.clone(), data.clone()]
        if len(data) == 1:
            assert ours.add(given[0][0]) == theirs.add(given[1][0])
        else:
            assert torch.equal(ours.extend(given[0]), theirs.extend(given[1]))
            assert_equal(*given)
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        for index in (slice(None), 1, -1, slice(1, 3), torch.tensor([2, 0]), [[0], [1]]):
            assert_equal(ours[index], theirs[index])
        assert torch.equal(ours["next", "reward"], theirs["next", "reward"])
        results = []
        for buffer in (ours, theirs):
            torch.manual_seed(start)
            results.append([*buffer.sample(return_info=True), next(iter(buffer))])
        assert_equal(results[0][0], results[1][0])
        assert_equal(results[0][2], results[1][2])
        assert results[0][1].keys() == results[1][1].keys()
    assert ours.stats() == theirs.stats()
    with pytest.raises(IndexError, match="3 rows"):
        ours[3]


def test_transforms_prefetching_and_passes_without_replacement():
    pair = both(batch_size=5, prefetch=2, sampler=stock.SamplerWithoutReplacement(shuffle=False))
    for buffer in pair:
        buffer.append_transform(RewardScaling(1, 2, in_keys=[("next", "reward")]))
        buffer.append_transform(RenameTransform([], [], ["stored"], ["is_init"]))
        buffer.extend(steps(0, 12))
    passes = [list(buffer) for buffer in pair]
    assert [len(batch) for batch in passes[0]] == [5, 5, 2] and "stored" in pair[0].buffer.fields
    for actual, expected in zip(*passes, strict=True):
        assert_equal(actual, expected)


def test_keys_may_come_and_go():
    ours = TensorDictReplayBuffer(storage=stock.ListStorage(10))
    with pytest.raises(rdb.SchemaError, match="without pickle"):
        ours.extend(steps(0, 2).set_non_tensor("simulator", object()))
    ours.extend(steps(0, 2))
    later = steps(2, 4).set(("policy", "loc"), torch.ones(2, 3).bfloat16())
    with pytest.raises(rdb.SchemaError, match="observation"):
        ours.extend(later.clone().set("observation", torch.ones(2, 7)))
    assert "policy/loc" not in ours.buffer.fields
    ours.extend(later)
    with pytest.warns(match="lack the entry 'is_init'"):
        ours.extend(steps(5, 6).exclude("is_init"))
    assert ours["policy", "loc"].dtype == torch.bfloat16
    assert ours["policy", "loc"][:, 0].tolist() == [0, 0, 1, 1, 0]
    assert ours["is_init"][:, 0].tolist() == [True, False, False, False, False]


def assert_same_weights(ours, theirs):
    """And the same chances."""
    samples = [buffer.sample(3000) for buffer in (ours, theirs)]
    weights = [
        dict(zip(observations(s).tolist(), s["priority_weight"].tolist(), strict=True)) for s in samples
    ]
    assert weights[0] == pytest.approx(weights[1], rel=1e-4)
    assert chi2_contingency([each["index"].bincount().numpy() for each in samples]).pvalue > 1e-4
    few = ours.sample(2)  # Its weights are not relative to its own rows.
    assert few["priority_weight"].tolist() == pytest.approx(
        [weights[0][at] for at in observations(few).tolist()]
    )


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_priorities_give_the_stock_chances_and_weights(reduction):
    ours, theirs = pair = both(**PRIORITIZED, reduction=reduction)
    schedulers = [LinearScheduler(buffer, name, 0.9, 10) for buffer in pair for name in ("alpha", "beta")]
    for start in range(0, 40, 4):
        data = steps(start, start + 4).set("td_error", torch.rand(4) * 3 + 0.3)
        for buffer in pair:
            buffer.extend(data.clone(), update_priority=start % 8 == 0)
        assert_same_weights(ours, theirs)
        sample = ours.sample(1).set("td_error", torch.rand(1, 2) * 5 + 0.3)
        index, priority = torch.randperm(len(ours))[:3], torch.rand(3) * 2 + 0.2
        for buffer in pair:
            buffer.update_tensordict_priority(sample)
            buffer.update_priority(index, priority)
        assert_same_weights(ours, theirs)
        for scheduler in schedulers:
            scheduler.step()
    sample, info = ours.sample(4, return_info=True)
    assert info.keys() - {"row_id"} == theirs.sample(4, return_info=True)[1].keys()
    assert_equal(sample.exclude("priority_weight"), theirs[sample["index"]])


def test_a_late_update_does_not_land_on_a_newer_row():
    ours = TensorDictPrioritizedReplayBuffer(capacity=4, **PRIORITIZED)
    ours.extend(steps(0, 4))
    sample = ours.sample(64).set("td_error", torch.full([64], 0.5))
    ours.extend(steps(4, 6))
    ours.update_tensordict_priority(sample)
    assert ours.buffer.priorities([2, 3, 4, 5]).tolist() == [0.5, 0.5, 1, 1]


@pytest.mark.parametrize("layout", [{"slice_len": 3}, {"num_slices": 600, "output_layout": "batch_time"}])
def test_slices_are_the_stock_samplers(layout):
    pair = both(20, sampler=stock.SliceSampler(**layout), batch_size=1800)
    assert not pair[0].can_sample()
    for buffer in pair:
        buffer.extend(torch.cat([steps(0, 8, 8), steps(8, 10, 2), steps(12, 16, 4)]))
    assert pair[0].can_sample()
    samples = [buffer.sample() for buffer in pair]
    assert (samples[0].shape, samples[0].names) == (samples[1].shape, samples[1].names)
    slices = [sample.reshape(600, 3) for sample in samples]
    starts = [observations(each)[:, 0] for each in slices]
    assert starts[0].unique().tolist() == starts[1].unique().tolist() == [0, 1, 2, 3, 4, 5, 12, 13]
    assert chi2_contingency([each.unique(return_counts=True)[1].numpy() for each in starts]).pvalue > 1e-4
    for start in starts[0].unique():
        assert_equal(*(each[at == start][0] for each, at in zip(slices, starts, strict=True)))


def two_environments(start, stop):
    return torch.stack([steps(offset + start, offset + stop, 10) for offset in (0, 100)])


def with_ids(data):
    return data.set(("collector", "traj_ids"), observations(data) // 10)


def as_a_trainer_flattens(buffer, data):
    data["next", "truncated"][..., -1] = True
    buffer.extend(with_ids(data).reshape(-1))


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, data: buffer.extend(data),
        lambda buffer, data: buffer.extend(data.transpose(0, 1).refine_names("time", None)),
        lambda buffer, data: buffer.extend(with_ids(data).reshape(-1)),
        lambda buffer, data: buffer.extend(data.reshape(-1), stream=[0] * 4 + [1] * 4),
        lambda buffer, data: [buffer.add(step) for step in data.unbind(1)],
        as_a_trainer_flattens,
    ],
)
def test_n_step_returns_follow_each_environment_across_batches(write):
    ours = TensorDictReplayBuffer(capacity=100, view=rdb.NStep(3, gamma=0.5))
    for start in (0, 4, 8):
        write(ours, two_environments(start, start + 4))
    assert sorted(map(len, ours.buffer.episodes())) == [2, 2, 10, 10]
    sample, whole = ours.sample(300), two_environments(0, 12)
    expected = stock.MultiStep(0.5, 3)(whole.clone())
    for row in sample.unbind(0)[:60]:
        at = divmod(int(observations(row)), 100)
        assert row["steps_to_next_obs"] == expected["steps_to_next_obs"][at]
        for key in ("reward", "observation"):
            assert row["next", key] == expected["next", key][at]
        assert row["next", "terminated"] == (7 <= at[1] <= 9)
    assert sample["next", "truncated"].all() == (write is as_a_trainer_flattens)
    assert set(sample["next"].keys()) == set(whole["next"].keys())


def test_truncations_of_running_episodes_may_begin_later():
    ours = TensorDictReplayBuffer(capacity=100, view=rdb.NStep(2, gamma=1))
    ours.extend(steps(0, 2))
    ours.extend(steps(2, 4).set(("next", "truncated"), torch.ones(2, 1, dtype=torch.bool)))
    assert ours["next", "truncated"][:, 0].tolist() == [False, False, True, True]
    sample = ours.sample(50)
    assert torch.equal(sample["next", "truncated"][:, 0], observations(sample) > 0)
    assert len(ours.buffer.episodes()) == 1


def test_prioritized_windows_are_padded_and_updated_at_their_drawn_rows():
    ours = TensorDictPrioritizedReplayBuffer(
        capacity=20, view=rdb.Window(3, pad=True, before=1), **PRIORITIZED
    )
    ours.extend(rich_steps(0, 5))
    sample = ours.sample(64)
    assert sample.names == [None, "time"] and sample["agents"].shape == (64, 4, 3)
    last = sample[observations(sample)[:, 1] == 4][0]
    assert last["collector", "mask"].tolist() == [True, True, False, False]
    assert last["index"].tolist() == [3, 4, -1, -1] and last["task"][:2] == ["task 3", "task 4"]
    ours.update_tensordict_priority(sample.set("td_error", sample["row_id"] + torch.arange(4.0)))
    assert ours.buffer.priorities(range(5)).tolist() == [3, 4, 5, 6, 7]


def by_state_dict(source, target, folder):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return target


def by_dumps(source, target, folder):
    target.dumps(folder)
    source.dumps(folder)
    target.loads(folder)
    return target


@pytest.mark.parametrize("restore", [by_state_dict, by_dumps, lambda source, *_: copy.deepcopy(source)])
def test_a_restored_buffer_goes_on_as_the_stock_one(restore, tmp_path):
    ours, theirs = both(**PRIORITIZED)
    for start in (0, 10, 20):
        data = rich_steps(start, start + 10).set("td_error", torch.rand(10) * 3 + 0.5)
        for buffer in (ours, theirs):
            buffer.extend(data.clone())
    target = TensorDictPrioritizedReplayBuffer(capacity=12, alpha=0.1, beta=0.1, path=tmp_path / "store")
    target.extend(rich_steps(0, 3).set("td_error", torch.ones(3)))
    ours = restore(ours, target, tmp_path / "saved")
    data = rich_steps(30, 32).set("td_error", torch.ones(2))
    for buffer in (ours, theirs):
        buffer.extend(data.clone(), update_priority=False)
    assert ours.write_count == theirs.write_count
    assert_equal(ours[:], theirs[:])
    assert_same_weights(ours, theirs)
    target.close()


def test_a_state_that_does_not_fit_changes_nothing():
    ours, theirs = both()
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 3))
    other = TensorDictReplayBuffer(capacity=12)
    other.extend(rich_steps(0, 2))
    for source, problem in [(theirs, "not of replaydb"), (other, "hidden"), (both(5)[0], "capacity")]:
        with pytest.raises(ValueError, match=problem):
            ours.load_state_dict(source.state_dict())
    assert_equal(ours[:], theirs[:])


def test_a_killed_run_resumes_with_its_dtypes_and_priorities(tmp_path):
    options = {"capacity": 12, "checkpoint_every": 8, **PRIORITIZED}
    ours = TensorDictPrioritizedReplayBuffer(path=tmp_path / "run", **options)
    for start in (0, 8):
        ours.extend(rich_steps(start, start + 8).set("td_error", torch.arange(8.0) + 1))
    saved = ours[:]
    ours.extend(saved[:3].clone())
    shutil.copytree(tmp_path / "run", tmp_path / "killed")
    resumed = TensorDictPrioritizedReplayBuffer(path=tmp_path / "killed", **options)
    assert resumed.write_count == 16
    assert_equal(resumed[:], saved)
    resumed.extend(saved[:1].clone(), update_priority=False)
    assert resumed.buffer.priorities([8, 9, 16]).tolist() == [1, 2, 8]
    del ours, resumed  # Dropping a buffer saves it, and frees its store.
    assert TensorDictPrioritizedReplayBuffer(path=tmp_path / "run", **options).write_count == 19


def test_batches_are_on_the_device():
    ours = TensorDictReplayBuffer(capacity=10, device="meta", view=rdb.NStep(2, gamma=0.9))
    ours.extend(steps(0, 5))
    assert {value.device.type for value in ours.sample(2).values(True, True)} == {"meta"}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"capacity": None}, "capacity="),
        ({"capacity": None, "storage": stock.TensorStorage(torch.zeros(3))}, "TensorStorage"),
        ({"writer": stock.TensorDictMaxValueWriter(rank_key="a")}, "oldest row"),
        ({"sampler": stock.SliceSampler(slice_len=2, strict_length=False)}, "strict_length"),
        ({"sampler": stock.SliceSamplerWithoutReplacement(slice_len=2)}, "not SliceSamplerWithout"),
        ({"sampler": stock.SliceSampler(slice_len=2), "view": rdb.NStep(2, 0.9)}, "cannot be combined"),
        ({"view": rdb.Offsets({"observation": [0]})}, "view takes"),
        ({"consume_after_n_samples": 1}, "consume_after"),
        ({"dim_extend": 1}, "dim_extend"),
        ({"service_backend": "ray"}, "Ray"),
    ],
)
def test_unsupported_options_are_refused_before_a_store_is_made(options, problem, tmp_path):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=problem):
        TensorDictReplayBuffer(**{"capacity": 10, "path": tmp_path / "store"} | options)
    assert not (tmp_path / "store").exists()


def test_unsupported_calls_are_refused():
    ours = both()[0]
    with pytest.raises(RuntimeError, match="empty"):
        ours.sample(1)
    ours.extend(steps(0, 3))
    with pytest.raises(ValueError, match="several steps"):
        ours.extend(two_environments(0, 2))
    with pytest.raises(NotImplementedError, match="does not overwrite"):
        ours["observation"] = torch.zeros(3, 1)
    with pytest.raises(rdb.SchemaError, match="'/'"):
        ours.extend(steps(3, 4).set("a/b", torch.ones(1)))
    with pytest.raises(rdb.SchemaError, match="no one shape"):
        ours.extend(TensorDict.lazy_stack([TensorDict(observation=torch.ones(n)) for n in (1, 2)]))
    assert len(ours) == 3
    ours.buffer.remove([1])
    with pytest.raises(rdb.StateError, match="rows removed"):
        ours[0]
