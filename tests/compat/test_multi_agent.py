import copy
import json
import pickle
from collections import UserList
from itertools import pairwise

import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.compat.multi_agent import ReplayBuffer
from replaydb.formats import FormatError, SkippedFileWarning, SourceWarning
from tests.compat.support import failing_disk, folder_bytes, in_forked_child, released, spellings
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


def test_appending_more_rows_than_fit_ends_where_adding_them_would(tmp_path):
    filled(range(7)).save(tmp_path, 1)
    buffer = filled(capacity=5)
    buffer.append_data(tmp_path / "buffer/1")
    assert (buffer.idx, buffer.obses[:, 0, 0].tolist()) == (2, [5, 6, 2, 3, 4])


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


@pytest.mark.parametrize(
    "nth",
    [
        [0, 1],
        [1, 0],
        [0],
        (1, 1, -2),
        UserList([1]),
        range(2),
        slice(1, None),
        np.array([1, 0]),
        [False, True],
    ],
)
def test_a_sequence_of_agents_keeps_their_axis(nth):
    buffer = filled([3])
    for tensor, attribute in zip(buffer.sample(1, nth), ARRAYS.values(), strict=True):
        assert_same(tensor.numpy(), getattr(buffer, attribute)[:1][:, nth])
        assert tensor.is_contiguous()


def test_an_empty_sequence_takes_every_agent_and_an_absent_agent_is_named():
    buffer = filled([3])
    assert {buffer.sample(5, nth)[0].shape for nth in ([], (), UserList(), False)} == {(5, 2, 3)}
    with pytest.raises(IndexError, match=r"no agent \[0, 2\]"):
        buffer.sample(5, [0, 2])


def write_old(folder, buffer, **info):
    """As the original saves."""
    folder.mkdir(parents=True)
    for name, attribute in zip(
        ("state", "action", "reward", "next_state", "done"), ARRAYS.values(), strict=True
    ):
        np.savez_compressed(folder / name, getattr(buffer, attribute))
    counts = {"capacity": buffer.capacity, "idx": buffer.idx, "size": len(buffer), "step": 1}
    (folder / "info.txt").write_text(json.dumps(counts | info))
    return folder


def test_with_a_capacity_of_0_append_grows_and_load_takes_the_snapshots(tmp_path):
    old = write_old(tmp_path / "old/buffer/1", filled(range(11)))
    filled([20, 21]).save(tmp_path / "new", 1)
    buffer = filled(capacity=0)
    assert (len(buffer), buffer.capacity, buffer.full, buffer.idx) == (0, 0, False, 0)
    for folder in (old, tmp_path / "new/buffer/1", old):
        buffer = copy.deepcopy(buffer)
        buffer.append_data(folder)
    assert buffer.obses[:, 0, 0].tolist() == [*range(3, 11), 20, 21, *range(3, 11)]
    buffer.save(tmp_path / "joined", 1)
    assert by_age(loaded(tmp_path / "joined", 0)) == by_age(buffer)
    for name, rows, idx in (("old", range(3, 11), 3), ("new", [20, 21], 2)):
        buffer.load(tmp_path / name)
        assert (by_age(buffer), buffer.capacity, buffer.idx) == (list(rows), 8, idx)


def test_what_the_original_saved_after_appending_to_a_capacity_of_0_loads(tmp_path):
    write_old(tmp_path / "buffer/1", filled(range(8)), capacity=0, idx=7, size=7)
    assert by_age(loaded(tmp_path, 0)) == list(range(8))


def test_append_takes_arrays_without_an_info_file_and_says_so(tmp_path):
    (write_old(tmp_path / "data", filled(range(8))) / "info.txt").unlink()
    buffer = filled(capacity=0)
    with pytest.warns(SourceWarning, match="no info.txt"):
        buffer.append_data(tmp_path / "data")
    assert by_age(buffer) == list(range(8))


def test_damage_that_only_the_checksum_shows_changes_nothing(tmp_path):
    write_old(tmp_path / "buffer/1", filled([1]))
    folder = write_old(tmp_path / "buffer/2", source := filled([5, 6], capacity=1000))
    np.savez(folder / "state", source.obses)  # Uncompressed, and longer than what opening it reads.
    data = (folder / "state.npz").read_bytes()
    (folder / "state.npz").write_bytes(data.replace(np.float32(6).tobytes(), np.float32(7).tobytes(), 1))
    buffer = filled([0])
    with pytest.raises(FormatError, match="CRC"):
        buffer.append_data(folder)
    assert by_age(buffer) == [0]
    with pytest.warns(SkippedFileWarning, match="CRC"):
        assert by_age(loaded(tmp_path)) == [1]


@pytest.mark.parametrize("capacity", [0, 8])
def test_an_empty_save_hides_no_rows_and_is_restored_where_there_are_none(capacity, tmp_path):
    filled([1, 2]).save(tmp_path / "new", 1)
    write_old(tmp_path / "old/buffer/1", filled([1, 2]))
    for name, rows in (("new", [1, 2]), ("old", [1, 2]), ("none", [])):
        for step in (1, 2):
            filled(capacity=capacity).save(tmp_path / name, step)
        buffer = filled([9])
        buffer.load(tmp_path / name)
        assert (by_age(buffer), len(loaded(tmp_path / name, step=2))) == (rows, 0)


def test_a_float_step_and_an_empty_folder_name_will_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    filled([1]).save("", 5e4)
    filled([2]).save("", 9)
    assert (by_age(loaded("")), by_age(loaded(tmp_path, step=5e4))) == ([1], [1])


def wide(observations):
    buffer = ReplayBuffer(observations.shape[1:], (2, 1), (2, 1), (2, 1), len(observations), "cpu")
    for obs, next_obs in pairwise(observations):
        buffer.add(obs, 1, 0, next_obs, False)
    return buffer


def test_a_snapshot_of_sparse_observations_is_no_larger_than_the_originals(tmp_path):
    observations = np.zeros((101, 2, 10056), np.float32)
    observations[:, :, :96] = np.random.default_rng(0).integers(2, size=(101, 2, 96))
    buffer = wide(observations)
    buffer.save(tmp_path / "new", 1)
    assert folder_bytes(tmp_path / "new") < folder_bytes(write_old(tmp_path / "old", buffer))
    buffer.load(tmp_path / "new")
    assert_same(buffer.next_obses[:100], observations[1:])


def test_saving_a_loaded_step_again_writes_only_the_new_rows(tmp_path):
    observations = np.random.default_rng(0).random((101, 2, 500), np.float32)
    wide(observations).save(tmp_path, 1)
    before, buffer = folder_bytes(tmp_path), wide(observations)
    buffer.load(tmp_path)
    buffer.add(observations[100], 1, 0, 7, True)
    buffer.save(tmp_path, 1)
    buffer.load(tmp_path)
    assert folder_bytes(tmp_path) < 1.1 * before
    assert_same(buffer.obses, observations)


def test_a_forked_child_can_sample():
    buffer = filled([4])
    assert in_forked_child(lambda: buffer.sample(1, [1])[0].tolist()) == [[[4.5] * 3]]


@pytest.mark.parametrize(("release", "kind"), [("1.0", "snapshot"), ("1.1", "snapshot"), ("1.1", "pickle")])
def test_what_a_release_saved_loads_and_goes_on(release, kind, tmp_path):
    folder = released("multi_agent", tmp_path, release)
    buffer = loaded(folder) if kind == "snapshot" else pickle.loads((folder / "buffer.pkl").read_bytes())
    assert (by_age(buffer), buffer.idx) == (list(range(3, 11)), 3)
    for name in ARRAYS.values():
        assert_same(getattr(buffer, name), getattr(filled(range(11)), name))
    add(buffer, [11]).save(folder, 11)
    assert set(buffer.sample(300)[0][:, 0, 0].tolist()) == set(range(4, 12))
    assert by_age(loaded(folder)) == list(range(4, 12))
