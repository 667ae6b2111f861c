import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.compat.multi_agent import ReplayBuffer
from replaydb.formats import SkippedFileWarning
from tests.compat.support import failing_disk, spellings
from tests.formats.legacy_cases import assert_same, cases, contents, copy_case, expected

pytestmark = pytest.mark.filterwarnings("ignore::replaydb.formats.SourceWarning")

ARRAYS = {"obs": "obses", "action": "actions", "reward": "rewards", "next_obs": "next_obses", "done": "dones"}
AGENTS = np.array([[0.0], [0.5]])


def add(buffer, counters):
    for c in counters:
        obs = c + AGENTS.repeat(3 if c % 4 else 1, axis=1)  # Every fourth has to be broadcast.
        buffer.add(obs, np.full((2, 2), -c, np.float32), c + 0.25, obs + 1, [[False], [c % 2 == 1]])
    return buffer


def filled(counters=(), capacity=8, reward_shape=(2, 1)):
    return add(ReplayBuffer((2, 3), (2, 2), reward_shape, (2, 1), capacity, "cpu"), counters)


def loaded(folder, capacity=8, **options):
    buffer = filled(capacity=capacity)
    buffer.load(folder, **options)
    return buffer


def slots_by_age(buffer):
    return (np.arange(len(buffer)) + buffer.idx * buffer.full) % buffer.capacity


def by_age(buffer):
    return buffer.obses[slots_by_age(buffer), 0, 0].astype(int).tolist()


def test_a_sample_has_the_originals_types_and_draws():
    buffer = filled(range(11))
    np.random.seed(3)
    sample = buffer.sample(5)
    np.random.seed(3)
    slots = np.random.randint(0, 8, size=5)
    assert type(sample) is tuple and {tensor.dtype for tensor in sample} == {torch.float32}
    for tensor, attribute in zip(sample, ARRAYS.values(), strict=True):
        assert_same(tensor.numpy(), getattr(buffer, attribute)[slots])
    assert buffer.obses[:, 1, 2].tolist() == [8.5, 9.5, 10.5, 3.5, 4.5, 5.5, 6.5, 7.5]
    assert buffer.dones[1].tolist() == [[0], [1]]
    assert (len(buffer), buffer.idx, buffer.full, buffer.capacity, buffer.device) == (8, 3, True, 8, "cpu")


def test_an_empty_buffer_is_falsy_and_cannot_be_sampled():
    assert not filled()
    with pytest.raises(ValueError, match="empty"):
        filled().sample(1)


@pytest.mark.parametrize("case", cases("multi-agent-npz"))
def test_loads_the_originals_files_and_leaves_them(case, tmp_path):
    facts, arrays = expected(case)
    source = copy_case(case, tmp_path / "data")
    before = contents(source)
    shapes = [arrays[name].shape[1:] for name in ("obs", "action", "reward", "done")]
    for _ in ("from the arrays", "from its own save"):
        buffer = ReplayBuffer(*shapes, max(facts["capacity"], facts["rows"]), "cpu")
        buffer.load(source)
        for name, attribute in ARRAYS.items():
            assert_same(getattr(buffer, attribute)[slots_by_age(buffer)], arrays[name])
        buffer.save(source, facts["step"])
    assert before.items() <= contents(source).items()


def test_the_highest_step_wins_in_either_format(tmp_path):
    source = copy_case("multi-agent-npz/several-steps", tmp_path / "data")
    filled([1]).save(source, 99)
    assert len(loaded(source, 16)) == 16
    filled([2]).save(source, 101)
    assert by_age(loaded(source)) == [2]
    for segment in (source / "buffer/101/replaydb/segments").iterdir():
        segment.write_bytes(b"")
    with pytest.warns(SkippedFileWarning, match="101"):
        assert len(loaded(source, 16)) == 16


def test_defect_1_agent_0_is_one_agent():
    buffer = filled([4])
    assert [buffer.sample(2, nth)[0].tolist() for nth in (0, 1, -1)] == [[[v] * 3] * 2 for v in (4, 4.5, 4.5)]
    assert [tensor.shape for tensor in buffer.sample(5, nth=0)] == [(5, 3), (5, 2), (5, 1), (5, 3), (5, 1)]


def test_defect_2_load_finds_what_save_wrote(tmp_path, monkeypatch):
    folder, others = spellings(tmp_path, monkeypatch)
    with pytest.raises(FileNotFoundError):
        loaded(folder)
    filled(range(11)).save(folder, 100)
    filled(range(2)).save(folder, 20)
    for spelling in (folder, *others):
        assert (by_age(loaded(spelling)), loaded(spelling).idx) == (list(range(3, 11)), 3)
    assert by_age(loaded(folder, step=20)) == [0, 1]
    assert by_age(loaded(copy_case("multi-agent-npz/flat", tmp_path / "flat"))) == list(range(100, 106))


def test_defect_3_only_real_rows_are_saved(tmp_path):
    filled(range(3), capacity=100_000).save(tmp_path, 1)
    with rdb.open(tmp_path / "buffer" / "1" / "replaydb", readonly=True) as store:
        assert len(store) == 3
    assert sum(len(data) for data, _ in contents(tmp_path).values()) < 50_000


@pytest.mark.parametrize(("rows", "step"), [(3, 100), (8, 1)])
def test_defect_4_the_step_is_not_a_count(rows, step, tmp_path):
    filled(range(rows)).save(tmp_path, step)
    assert (len(loaded(tmp_path)), loaded(tmp_path).full) == (rows, rows == 8)
    assert len(loaded(copy_case("multi-agent-npz/step-above-capacity", tmp_path / "old"))) == 3


@pytest.mark.parametrize("own", [0, 2, 11])
def test_defect_5_append_adds_the_real_rows_oldest_first(own, tmp_path):
    filled(range(98, 105), capacity=5).save(tmp_path, 1)
    old = copy_case("multi-agent-npz/part-filled", tmp_path / "old")
    for folder in (tmp_path / "buffer" / "1", old / "buffer" / "5"):
        buffer = filled(range(own))
        buffer.append_data(folder)
        add(buffer, [50])
        assert by_age(buffer) == [*range(own), *range(100, 105), 50][-8:]
        assert (buffer.capacity, buffer.idx) == (8, (own + 6) % 8)


def test_defect_6_load_keeps_the_capacity_and_the_newest_rows(tmp_path):
    filled(range(100, 105)).save(tmp_path, 1)
    for folder in (tmp_path, copy_case("multi-agent-npz/part-filled", tmp_path / "old")):
        assert (loaded(folder, 3).capacity, by_age(loaded(folder, 3))) == (3, [102, 103, 104])


def test_defect_7_any_integer_step_is_saved_and_a_failed_save_is_passed_over(tmp_path):
    filled([1]).save(tmp_path, "final")
    assert by_age(loaded(tmp_path)) == [1]
    filled([2]).save(tmp_path, np.int64(7))
    with failing_disk():
        filled([3]).save(tmp_path, 8)
    with failing_disk():
        filled([4]).save(tmp_path, 7)
    assert by_age(loaded(tmp_path)) == [2]
    with pytest.raises(ValueError, match="cannot name a folder"):
        filled().save(tmp_path, "../up")


def test_defect_8_a_rejected_add_changes_nothing():
    buffer = filled(range(8))
    with pytest.raises(ValueError, match="done"):
        buffer.add(9, 9, 9, 9, np.zeros(3))
    assert (buffer.idx, by_age(buffer)) == (0, list(range(8)))


def test_defect_9_a_field_without_the_agent_axis_is_named():
    buffer = filled([1], reward_shape=(1,))
    with pytest.raises(IndexError, match=r"reward has shape \(1,\)"):
        buffer.sample(2, nth=1)
    assert buffer.sample(2)[2].shape == (2, 1)
