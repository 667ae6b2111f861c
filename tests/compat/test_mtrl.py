import copy
import dataclasses
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb._store.local.directory import Directory
from replaydb.compat.mtrl import ReplayBuffer, ReplayBufferSample
from replaydb.formats import SkippedFileWarning
from tests.compat.support import (
    each_release,
    failing_disk,
    folder_bytes,
    in_forked_child,
    released,
    spellings,
)
from tests.formats.legacy_cases import assert_same, cases, contents, copy_case, expected
from tests.formats.legacy_writers import MakesFolder, write_chunk
from tests.systems import needs_links, needs_signals

pytestmark = pytest.mark.filterwarnings("ignore::replaydb.formats.SourceWarning")

ARRAYS = {
    "env_obs": "env_obses",
    "next_env_obs": "next_env_obses",
    "action": "actions",
    "reward": "rewards",
    "not_done": "not_dones",
    "task_obs": "task_obs",
}


def add(buffer, counters, task=None):
    for c in counters:
        obs, action = np.full(4, c, np.float64), np.array([c, -c], np.float32)
        buffer.add(obs, action, c + 0.25, obs + 1, c % 5 == 4, c % 3 if task is None else task)
    return buffer


def filled(counters=(), capacity=8):
    return add(ReplayBuffer((4,), (1,), (2,), capacity, 16, "cpu"), counters)


def loaded(folder, capacity=8):
    buffer = filled(capacity=capacity)
    buffer.load(folder)
    return buffer


def slots_by_age(buffer):
    return (
        (np.arange(buffer.capacity) + buffer.idx) % buffer.capacity if buffer.full else np.arange(buffer.idx)
    )


def by_age(buffer):
    return buffer.rewards[slots_by_age(buffer), 0].astype(int).tolist()


def test_a_sample_has_the_originals_types_and_draws():
    buffer = filled(range(11))
    np.random.seed(3)
    sample = buffer.sample()
    np.random.seed(3)
    assert_same(sample.buffer_index, np.random.randint(0, 8, size=16))
    assert type(sample) is ReplayBufferSample and not hasattr(sample, "__dict__")
    order = ["env_obs", "action", "reward", "next_env_obs", "not_done", "task_obs", "buffer_index"]
    assert [field.name for field in dataclasses.fields(sample)] == order
    c = np.array([8, 9, 10, 3, 4, 5, 6, 7], np.float32)[sample.buffer_index, None]
    assert_same(sample.env_obs.numpy(), c.repeat(4, 1))
    assert_same(sample.action.numpy(), np.hstack([c, -c]))
    assert_same(sample.reward.numpy(), c + 0.25)
    assert_same(sample.next_env_obs.numpy(), c.repeat(4, 1) + 1)
    assert_same(sample.not_done.numpy(), (c % 5 != 4).astype(np.float32))
    assert_same(sample.task_obs.numpy(), (c % 3).astype(np.int64))


def test_attributes():
    buffer = filled(range(3))
    assert (buffer.capacity, buffer.batch_size, buffer.device) == (8, 16, "cpu")
    assert (buffer.idx, buffer.last_save, buffer.full, hasattr(buffer, "__len__")) == (3, 0, False, False)
    assert_same(buffer.rewards[:, 0], np.array([0.25, 1.25, 2.25, 0, 0, 0, 0, 0], np.float32))
    with pytest.raises(ValueError, match="read-only"):
        buffer.env_obses[0] = 1
    with pytest.raises(ValueError, match="empty"):
        filled().sample()


def test_pixels_are_bytes_and_come_back_as_floats_on_the_device():
    buffer = ReplayBuffer((3, 4, 4), (1,), (2,), 4, 2, torch.device("cpu"))
    buffer.add(np.full((3, 4, 4), 255, np.uint8), 0.5, 1, np.uint8(7), np.False_, np.array([2]))
    assert buffer.env_obses.dtype == np.uint8
    assert_same(buffer.sample().env_obs.numpy(), np.full((2, 3, 4, 4), 255, np.float32))
    buffer.device = "meta"
    assert buffer.sample().task_obs.device.type == "meta"


def test_values_are_broadcast_whatever_came_before():
    buffer = filled(range(2))
    buffer.add(7, [1, 2], np.array([3.0]), torch.ones(4), np.array([True]), np.int8(2))
    add(buffer, range(3, 5))
    row = [getattr(buffer, attribute)[2].tolist() for attribute in ARRAYS.values()]
    assert (row, buffer.idx) == ([[7] * 4, [1] * 4, [1, 2], [3], [0], [2]], 5)


def test_it_can_be_copied_and_pickled():
    buffer = filled(range(11))
    for twin in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert (twin.idx, by_age(add(twin, [11]))) == (3, list(range(4, 12)))
    assert by_age(buffer) == list(range(3, 11))


def test_a_save_is_a_store_and_the_next_is_incremental(tmp_path, capsys):
    buffer = filled(range(5000), capacity=10_000)
    buffer.save(tmp_path, 100, -1)
    before = contents(tmp_path)
    add(buffer, [5000]).save(tmp_path, 0, -1)
    written = sum(len(data) for name, (data, _) in contents(tmp_path).items() if name not in before)
    assert written < sum(len(data) for data, _ in before.values()) / 10
    assert (buffer.last_save, len(capsys.readouterr().out.splitlines())) == (5001, 2)
    with rdb.open(tmp_path / "replaydb", readonly=True) as store:
        assert len(store) == 5001


@needs_links
def test_delete_from_filesystem_empties_the_folder_and_prints_failures(tmp_path, capsys, monkeypatch):
    filled(range(2)).save(tmp_path / "run", 0, -1)
    (tmp_path / "run" / "link").symlink_to(tmp_path)
    (tmp_path / "kept").touch()
    filled().delete_from_filesystem(tmp_path / "run")
    assert (os.listdir(tmp_path / "run"), (tmp_path / "kept").exists()) == ([], True)
    monkeypatch.setattr(Path, "unlink", lambda path: os.rmdir(path))
    filled().delete_from_filesystem(tmp_path)
    assert "Failed to delete" in capsys.readouterr().out


@pytest.mark.parametrize("case", cases("mtrl"))
def test_loads_the_originals_files_and_leaves_them(case, tmp_path):
    facts, arrays = expected(case)
    source = copy_case(case, tmp_path / "data")
    before = contents(source)
    for _ in ("from the chunks", "from its own save"):
        buffer = ReplayBuffer(arrays["env_obs"].shape[1:], (1,), (2,), facts["capacity"], 4, "cpu")
        buffer.load(source)
        for name, attribute in ARRAYS.items():
            assert_same(getattr(buffer, attribute)[slots_by_age(buffer)], arrays[name])
        buffer.save(source, 0, -1)
    assert before.items() <= contents(source).items()


def test_a_load_that_does_not_fit_changes_nothing(tmp_path):
    buffer = filled(range(3))
    with pytest.raises(rdb.SchemaError, match="env_obs"):
        buffer.load(copy_case("mtrl/pixels", tmp_path / "data"))
    with pytest.raises(FileNotFoundError):
        buffer.load(tmp_path / "nowhere")
    buffer.load(tmp_path)
    assert by_age(buffer) == [0, 1, 2]


def test_defect_1_a_full_ring_at_position_0_is_not_empty():
    assert [filled(range(rows)).is_empty() for rows in (0, 1, 8)] == [True, False, False]


def test_defect_2_reset_clears_everything(tmp_path):
    buffer = filled(range(11))
    buffer.save(tmp_path, 0, -1)
    buffer.sample_an_index(1, 3)
    buffer.reset()
    assert (buffer.is_empty(), buffer.full, buffer.idx, buffer.last_save) == (True, False, 0, 0)
    add(buffer, [50]).save(tmp_path, 0, -1)
    assert set(buffer.sample().reward.flatten().tolist()) == {50.25}
    assert set(buffer.sample_an_index(2, 3).reward.flatten().tolist()) == {50.25}
    assert by_age(loaded(tmp_path)) == [50]


def test_defect_3_a_rare_task_gives_a_whole_batch_and_an_absent_one_a_clear_error():
    buffer = add(add(filled(capacity=500), [1000, 1001], task=7), range(498), task=0)
    np.random.seed(0)
    sample = buffer.sample_an_index(7, 1)
    assert (sample.task_obs.tolist(), set(sample.buffer_index)) == ([[7]] * 16, {0, 1})
    add(buffer, [0], task=0)
    assert buffer.sample_an_index(7, 1).reward.tolist() == [[1001.25]] * 16
    with pytest.raises(ValueError, match="no row of task 7"):
        add(buffer, [0], task=0).sample_an_index(7, 1)


def test_defect_4_load_keeps_the_newest_row(tmp_path):
    buffer = loaded(copy_case("mtrl/part-filled", tmp_path / "data"), 32)
    assert (buffer.idx, buffer.last_save, by_age(add(buffer, [114]))) == (14, 14, list(range(100, 115)))


def test_defect_5_load_restores_full_and_the_position(tmp_path):
    filled(range(11)).save(tmp_path / "new", 0, -1)
    for folder in (tmp_path / "new", copy_case("mtrl/wrapped", tmp_path / "old")):
        assert (loaded(folder).full, loaded(folder).idx) == (True, 3)


def test_defect_6_load_after_a_wrap_gives_the_live_rows(tmp_path):
    buffer = filled()
    for start in range(0, 20, 5):
        add(buffer, range(start, start + 5)).save(tmp_path / "new", 2, -1)
    assert by_age(loaded(tmp_path / "new")) == list(range(12, 20))
    assert by_age(loaded(copy_case("mtrl/wrapped", tmp_path / "old"))) == list(range(103, 111))


@pytest.mark.parametrize("between", [8, 11])
def test_defect_7_whole_laps_between_saves_are_saved(between, tmp_path):
    buffer = filled(range(3))
    buffer.save(tmp_path, 0, -1)
    add(buffer, range(3, 3 + between)).save(tmp_path, 0, -1)
    assert by_age(loaded(tmp_path)) == list(range(between - 5, between + 3))


def test_defect_8_a_subset_has_that_many_distinct_rows_chosen_by_the_global_seed(tmp_path):
    buffer = filled(range(40), capacity=50)
    buffer.save(tmp_path, 0, -1)
    subsets = []
    for seed in (0, 0, 1):
        np.random.seed(seed)
        buffer.save(tmp_path, 0, 6)
        subsets.append(set(by_age(loaded(tmp_path, 50))))
    assert [len(subset) for subset in subsets] == [6, 6, 6]
    assert subsets[0] == subsets[1] != subsets[2]
    buffer.save(tmp_path, 0, -1)
    assert by_age(loaded(tmp_path, 50)) == by_age(buffer) == list(range(40))


def test_defect_9_a_larger_count_saves_all_rows_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    buffer = filled(range(3))
    buffer.save(tmp_path, 0, -1)
    add(buffer, range(3, 7)).save(tmp_path, 0, 100)
    assert (by_age(loaded(tmp_path)), (tmp_path / "notes.txt").read_text()) == (list(range(7)), "mine")


def test_defect_10_any_spelling_of_the_folder_will_do(tmp_path, monkeypatch):
    folder, others = spellings(tmp_path, monkeypatch)
    filled(range(5)).save(folder, 0, 100)
    assert [by_age(loaded(spelling)) for spelling in (folder, *others)] == [list(range(5))] * 4


def test_defect_11_no_empty_chunk_is_written_and_an_old_one_is_tolerated(tmp_path):
    filled(range(8)).save(tmp_path / "new", 0, -1)
    assert (list(tmp_path.rglob("*.pt")), by_age(loaded(tmp_path / "new"))) == ([], list(range(8)))
    assert by_age(loaded(copy_case("mtrl/exactly-full", tmp_path / "old"))) == list(range(100, 108))


def test_defect_12_strangers_are_ignored(tmp_path):
    source = copy_case("mtrl/wrapped", tmp_path / "data")
    for name in (".DS_Store", "model.pt", "._0_2.pt"):
        (source / name).write_text("stranger")
    assert by_age(loaded(source)) == list(range(103, 111))


def test_defect_13_damaged_chunks_are_reported_and_a_failed_save_harms_nothing(tmp_path):
    source = copy_case("mtrl/truncated-chunk", tmp_path / "data")
    for size in (100, 0):
        os.truncate(source / "3_5.pt", size)
        with pytest.warns(SkippedFileWarning, match="3_5.pt"):
            assert by_age(loaded(source)) == [100, 101, 102, 106, 107, 108]
    buffer = filled(range(3))
    buffer.save(tmp_path, 0, -1)
    with failing_disk():
        add(buffer, [3]).save(tmp_path, 0, -1)
    assert by_age(loaded(tmp_path)) == [0, 1, 2]


def test_defect_14_chunks_that_torch_refuses_are_read_and_code_is_not_run(tmp_path):
    source = copy_case("mtrl/wrapped", tmp_path / "data")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(source / "0_2.pt", weights_only=True)
    assert len(by_age(loaded(source))) == 8
    write_chunk(source / "0_2.pt", [MakesFolder(tmp_path / "ran")])
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        loaded(source)
    assert not (tmp_path / "ran").exists()


def test_defect_15_save_creates_the_folder(tmp_path):
    filled(range(2)).save(tmp_path / "a" / "b", 0, -1)
    assert by_age(loaded(tmp_path / "a" / "b")) == [0, 1]


def test_defect_16_a_smaller_buffer_keeps_the_newest_rows(tmp_path):
    filled(range(100, 111)).save(tmp_path / "new", 0, -1)
    for folder in (tmp_path / "new", copy_case("mtrl/wrapped", tmp_path / "old")):
        assert by_age(add(loaded(folder, 3), [111])) == [109, 110, 111]


def test_defect_17_a_rejected_add_changes_nothing():
    buffer = filled(range(8))
    with pytest.raises(TypeError, match="task_obs"):
        add(buffer, [99], task=1.0)
    with pytest.raises(ValueError, match="next_env_obs"):
        buffer.add(np.zeros(4), np.zeros(2), 0.0, np.zeros(5), False, 0)
    with pytest.raises(TypeError, match="reward"):
        buffer.add(np.zeros(4), np.zeros(2), None, np.zeros(4), False, 0)
    assert (buffer.idx, buffer.env_obses[:, 0].tolist()) == (0, list(range(8)))


def test_defect_18_an_index_must_be_written_and_gives_copies():
    buffer = filled(range(3))
    for bad in (3, [0, 7], -1, [8], np.array([-1]), slice(4), (3, 0), np.arange(8) > 1, [0.5]):
        with pytest.raises(IndexError):
            buffer.sample(bad)
    index = [2, 0, 2]
    several, one = buffer.sample(index), buffer.sample(0)
    add(buffer, range(50, 58))
    assert several.buffer_index is index and several.reward.tolist() == [[2.25], [0.25], [2.25]]
    assert (one.env_obs.tolist(), one.reward.tolist(), one.buffer_index) == ([0.0] * 4, [0.25], 0)


def test_defect_19_the_observation_dtype_can_be_chosen_and_nothing_is_truncated():
    image = np.full((2, 2), 0.5)
    buffer = ReplayBuffer((2, 2), (1,), (1,), 4, 1, "cpu")
    with pytest.raises(TypeError, match="obs_dtype"):
        buffer.add(image, 0, 0, image, False, 0)
    with pytest.raises(ValueError, match="out of range"):
        buffer.add(np.full((2, 2), 300, np.uint16), 0, 0, 0, False, 0)
    buffer = ReplayBuffer((2, 2), (1,), (1,), 4, 1, "cpu", obs_dtype=np.float32)
    buffer.add(image, 0, 0, image, False, 0)
    assert buffer.sample().env_obs.tolist() == [image.tolist()]


MASK = np.arange(8) % 3 == 0


@pytest.mark.parametrize(
    "index",
    [
        *(-1, np.uint8(2), [1, -2], np.array([[1, 2], [-1, 0]]), torch.tensor([5, 1]), range(3), []),
        *(MASK, MASK.tolist(), np.where(MASK), np.zeros(8, bool), slice(2, None, 2), slice(None, None, -1)),
        *(..., ([1, 2], 0), (1, 0), (slice(2), ...), (1, None)),
    ],
    ids=repr,
)
def test_an_index_picks_what_it_would_from_the_arrays(index):
    buffer = filled(range(11))
    sample = buffer.sample(index)
    assert sample.buffer_index is index
    for name, attribute in ARRAYS.items():
        assert_same(getattr(sample, name).numpy(), np.asarray(getattr(buffer, attribute)[index]))


def test_a_task_may_be_named_by_a_tensor_or_an_array():
    for task in (torch.tensor(2), np.array([2])):
        assert filled(range(8)).sample_an_index(task, 3).task_obs.tolist() == [[2]] * 16


def test_a_ring_of_no_slots_can_be_made_but_takes_no_row():
    buffer = filled(capacity=0)
    assert (buffer.is_empty(), buffer.full, buffer.idx, buffer.rewards.shape) == (True, False, 0, (0, 1))
    with pytest.raises(IndexError, match="capacity of 0"):
        add(buffer, [1])


def test_an_empty_folder_name_saves_here_and_deletes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    filled(range(3)).save("", 0, -1)
    with pytest.raises(FileNotFoundError):
        filled().delete_from_filesystem("")
    assert by_age(loaded(tmp_path)) == [0, 1, 2]


def test_a_forked_child_has_a_copy_of_its_own():
    buffer = filled(range(11))
    assert in_forked_child(lambda: by_age(add(buffer, [50]))) == [*range(4, 11), 50]
    assert by_age(buffer) == list(range(3, 11))


def test_an_empty_save_replaces_no_rows(tmp_path):
    filled(range(103, 111)).save(tmp_path / "new", 0, -1)
    for folder in (tmp_path / "new", copy_case("mtrl/wrapped", tmp_path / "old")):
        for buffer, count in ((filled(), -1), (filled(), 5), (filled([1]), 0)):
            buffer.save(folder, 0, count)
            assert by_age(loaded(folder)) == list(range(103, 111))
    filled().save(tmp_path / "none", 0, -1)
    assert loaded(tmp_path / "none").is_empty()


@pytest.mark.parametrize("capacity", [1500, 2000, 3000])
def test_a_save_after_a_load_writes_only_the_new_rows(capacity, tmp_path):
    filled(range(2500), capacity=2000).save(tmp_path, 0, -1)
    before, buffer = folder_bytes(tmp_path), loaded(tmp_path, capacity)
    for counter in (2500, 2501):
        add(buffer, [counter]).save(tmp_path, 0, -1)
        assert folder_bytes(tmp_path) < 1.1 * before
    again = loaded(tmp_path, capacity)
    assert (by_age(again), again.idx) == (list(range(500, 2502))[-capacity:], buffer.idx)


def test_a_save_does_not_build_on_what_another_buffer_wrote_meanwhile(tmp_path):
    filled(range(3)).save(tmp_path, 0, -1)
    first, second = loaded(tmp_path), loaded(tmp_path)
    add(first, [10]).save(tmp_path, 0, -1)
    add(second, [20, 21]).save(tmp_path, 0, -1)
    assert by_age(loaded(tmp_path)) == [0, 1, 2, 20, 21]
    first.save(tmp_path, 0, -1)
    assert by_age(loaded(tmp_path)) == [0, 1, 2, 10]
    first.delete_from_filesystem(tmp_path)
    add(first, [11]).save(tmp_path, 0, -1)
    assert by_age(loaded(tmp_path)) == [0, 1, 2, 10, 11]


def test_a_save_does_not_round_rows_to_the_dtype_of_the_one_it_loaded(tmp_path):
    filled([1]).save(tmp_path, 0, -1)
    buffer = ReplayBuffer((4,), (1,), (2,), 8, 16, "cpu", obs_dtype=np.float64)
    buffer.load(tmp_path)
    add(buffer, [0.1], task=0).save(tmp_path, 0, -1)
    buffer.load(tmp_path)
    assert buffer.env_obses[:2, 0].tolist() == [1, 0.1]


@needs_signals
def test_a_signal_handler_can_save_during_a_save(tmp_path, monkeypatch):
    buffer, prepare = filled(range(3)), Directory.prepare

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        prepare(*args)

    monkeypatch.setattr(Directory, "prepare", interrupted)
    previous = signal.signal(signal.SIGUSR1, lambda *_: add(buffer, [3]).save(tmp_path, 0, -1))
    try:
        buffer.save(tmp_path, 0, -1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert by_age(loaded(tmp_path)) == [0, 1, 2, 3]


@each_release
def test_a_releases_save_and_pickle_load_and_go_on(release, tmp_path):
    folder = released("mtrl", tmp_path, release)
    for buffer in (loaded(folder), pickle.loads((folder / "buffer.pkl").read_bytes())):
        assert (by_age(buffer), buffer.idx) == (list(range(3, 11)), 3)
        for name in ARRAYS.values():
            assert_same(getattr(buffer, name), getattr(filled(range(11)), name))
        add(buffer, [11]).save(folder, 0, -1)
        assert buffer.sample(np.array([3, 4])).reward.tolist() == [[11.25], [4.25]]
        assert (by_age(loaded(folder)), loaded(folder).idx) == (list(range(4, 12)), 4)
