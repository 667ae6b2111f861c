import copy
import pickle
import random
from collections import defaultdict, deque
from fractions import Fraction

import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.compat.multi_env import MultiEnvReplayBuffer
from tests.compat.support import (
    each_release,
    failing_disk,
    folder_bytes,
    in_forked_child,
    released,
    spellings,
)
from tests.formats.legacy_cases import assert_same, cases, contents, copy_case, expected
from tests.formats.legacy_writers import MakesFolder, transition, write_deque


def filled(counters_by_env, size=5):
    buffer = MultiEnvReplayBuffer(size)
    for env_id, counters in counters_by_env.items():
        for counter in counters:
            buffer.add(*transition(counter), env_id)
    return buffer


def loaded(folder, size=5):
    return MultiEnvReplayBuffer(size, preload=True, path_preload=folder, ignored=1)


def held(buffer):
    return {env_id: [int(row[2]) for row in queue] for env_id, queue in buffer.buffers.items()}


def test_sample_env_has_the_originals_types_and_draws():
    buffer = filled({3: range(9), 4: [50]})
    random.seed(1)
    sample = buffer.sample_env(np.int64(3), 4)
    random.seed(1)
    rows = random.sample([transition(counter) for counter in range(4, 9)], 4)
    states, actions, rewards, next_states, dones = map(np.array, zip(*rows, strict=True))
    assert type(sample) is tuple
    wanted = (states, actions.astype(float), rewards[:, None], next_states, dones)
    for actual, array in zip(sample, wanted, strict=True):
        assert_same(actual, array)
    with pytest.raises(ValueError, match="too few"):
        buffer.sample_env(3, 6)


def test_environments_weigh_the_same_whatever_their_size():
    buffer = filled({0: [1000], 1: range(120)}, size=99)
    random.seed(0)
    counters = buffer.sample_all_envs(8000)[2].ravel().astype(int)
    assert 3800 < (counters == 1000).sum() < 4200
    assert set(counters) == {1000, *range(21, 120)}
    random.seed(0)
    assert_same(buffer.sample_all_envs(8000)[2].ravel().astype(int), counters)
    with pytest.raises(IndexError):
        filled({}).sample_all_envs(1)


def test_attributes():
    buffer = filled({0: range(7), 2: [9]})
    assert (buffer.size_per_env, buffer.buffer_size_per_env, hasattr(buffer, "__len__")) == (5, 5, False)
    assert (type(buffer.buffers), type(buffer.buffers[0]), buffer.buffers[0].maxlen) == (
        defaultdict,
        deque,
        5,
    )
    np.testing.assert_equal(buffer.buffers[2][0], transition(9))
    assert (buffer.elem_for_buffer, buffer.elem_for_buffer[8]) == ({0: 5, 2: 1}, 0)
    assert held(pickle.loads(pickle.dumps(buffer))) == held(buffer) == {0: [2, 3, 4, 5, 6], 2: [9]}
    with pytest.raises(KeyError, match="path_preload"):
        MultiEnvReplayBuffer(5, preload=True)


def test_later_rows_may_have_wider_types_or_other_shapes():
    buffer = MultiEnvReplayBuffer(5)
    buffer.add(*transition(0, state=np.zeros(3, np.float32), reward=0, action=1), 0)
    buffer.add(*transition(0, state=np.full(3, 0.1), reward=0, action=1), 0)
    buffer.add(*transition(0, reward=0.1, action=0.5, done=0.5), 0)
    buffer.add(*transition(7, state=np.ones(6), next_state=np.ones((2, 2), np.uint8)), 1)
    with pytest.raises(ValueError, match="action"):
        buffer.add(*transition(0, action=object()), 0)
    rows = [(row[0][0], *row[1:3], row[4]) for row in buffer.buffers[0]]
    assert rows == [(0, 1, 0, 0), (0.1, 1, 0, 0), (0, 0.5, 0.1, 0.5)]
    assert [array.shape for array in buffer.sample_env(0, 3)] == [(3, 3), (3,), (3, 1), (3, 3), (3,)]
    assert [array.shape for array in buffer.sample_env(1, 1)] == [(1, 6), (1,), (1, 1), (1, 2, 2), (1,)]


def test_reading_appends_and_keeps_the_newest_that_fit(tmp_path, capsys):
    filled({0: [1, 2, 3]}).write_buffer(tmp_path)
    buffer = filled({0: [0], 1: [9]})
    buffer.read_buffers(tmp_path)
    buffer.read_buffers(tmp_path)
    assert held(buffer) == {0: [2, 3, 1, 2, 3], 1: [9]}
    assert str(tmp_path) in capsys.readouterr().out
    with rdb.open(tmp_path / "replaydb", readonly=True) as store:
        assert store.partitions == {0: 3}


@pytest.mark.parametrize("case", cases("multi-env-pickle"))
def test_loads_the_originals_files_and_leaves_them(case, tmp_path):
    facts, arrays = expected(case)
    source = copy_case(case, tmp_path / "data")
    before = contents(source)
    for _ in ("from the pickles", "from its own save"):
        buffer = loaded(source, facts["capacity"])
        assert sum(buffer.elem_for_buffer.values()) == facts["rows"]
        for env_id, queue in buffer.buffers.items():
            for index, name in enumerate(["state", "action", "reward", "next_state", "done"]):
                assert_same(np.array([row[index] for row in queue]), arrays[f"env{env_id}.{name}"])
        buffer.write_buffer(source)
    assert before.items() <= contents(source).items()


def test_a_refused_read_changes_nothing(tmp_path):
    write_deque(tmp_path / "buffer_env00.pkl", [transition(1)])
    write_deque(tmp_path / "buffer_env01.pkl", [MakesFolder(tmp_path / "ran")])
    buffer = filled({0: [7]})
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        buffer.read_buffers(tmp_path, from_scratch=True)
    assert (held(buffer), (tmp_path / "ran").exists()) == ({0: [7]}, False)


OWN_TYPES = {
    0: [transition(1, state=np.full(3, 0.1, np.float32), reward=0, done=True)],
    1: [transition(2, action=np.float16(0.5), reward=np.float64(1), done=0.5)],
    2: [transition(3, state=[0.5, 1.5], next_state=np.ones((2, 2), np.uint8), done=np.int8(1))],
    3: [transition(4, action=np.int64(2**60 + 1), reward=np.array(2.0), next_state=None, done=1)],
}


@pytest.mark.parametrize("way", ["added", "saved", "old files", "pickled", "deep copy"])
def test_each_environment_keeps_its_own_types(way, tmp_path):
    buffer = MultiEnvReplayBuffer(5)
    for env_id, rows in OWN_TYPES.items():
        buffer.add(*rows[0], env_id)
        write_deque(tmp_path / "old" / f"buffer_env0{env_id}.pkl", rows)
    buffer.write_buffer(tmp_path)
    buffer = {
        "added": lambda: buffer,
        "saved": lambda: loaded(tmp_path),
        "old files": lambda: loaded(tmp_path / "old"),
        "pickled": lambda: pickle.loads(pickle.dumps(buffer)),
        "deep copy": lambda: copy.deepcopy(buffer),
    }[way]()
    assert repr({env_id: list(queue) for env_id, queue in buffer.buffers.items()}) == repr(OWN_TYPES)
    for env_id, (row,) in OWN_TYPES.items():
        state, action, reward, next_state = (np.array([value], np.float64) for value in row[:4])
        wanted = state, action, reward.reshape(-1, 1), next_state, np.array([row[4]])
        assert repr(buffer.sample_env(env_id, 1)) == repr(wanted)


def test_a_save_has_named_fields_that_hold_every_row(tmp_path):
    buffer = filled({0: [1]})
    buffer.add(*transition(2, reward=3), 0)
    buffer.write_buffer(tmp_path)
    with rdb.open(tmp_path / "replaydb", readonly=True) as store:
        batch = store.get(store.ids())
    assert (batch["reward"].tolist(), batch["state"][:, 0].tolist()) == ([1.25, 3], [1, 2])


def test_numpy_integers_and_empty_batches():
    buffer = filled({np.uint8(3): [1, 2]})
    for env_id in (3, 3.0, np.int16(3), np.array(3), torch.tensor(3)):
        assert sorted(buffer.sample_env(env_id, np.int32(2))[2].ravel()) == [1.25, 2.25]
    assert len(buffer.sample_all_envs(np.int64(4))[0]) == 4
    for sample in (buffer.sample_env(3, 0), buffer.sample_all_envs(0), filled({}).sample_all_envs(0)):
        assert [array.shape for array in sample] == [(0,), (0,), (0, 1), (0,), (0,)]
    assert held(filled({0: [1]}, size=0)) == {}


def test_tensors_and_other_numbers_are_taken_from_add_and_from_old_files(tmp_path):
    row = transition(1, state=torch.arange(6.0)[::2], action=torch.tensor(2), done=torch.tensor(True))
    write_deque(tmp_path / "buffer_env01.pkl", [row])
    assert rdb.import_from(tmp_path).sample(1)["state"].tolist() == [[0, 2, 4]]
    added = MultiEnvReplayBuffer(5)
    added.add(*row[:2], Fraction(5, 4), *row[3:], 1)
    for buffer in (added, loaded(tmp_path)):
        buffer.write_buffer(tmp_path / "own")
        for source in (buffer, loaded(tmp_path / "own")):
            sample = [array.tolist() for array in source.sample_env(1, 1)]
            assert repr(sample) == repr([[[0.0, 2.0, 4.0]], [2.0], [[1.25]], [[2.0] * 3], [True]])


def test_old_files_with_other_objects_need_consent(tmp_path):
    write_deque(tmp_path / "buffer_env01.pkl", [transition(1, reward=Fraction(7, 2))])
    with pytest.raises(pickle.UnpicklingError, match="allow_pickle=True"):
        loaded(tmp_path)
    assert held(MultiEnvReplayBuffer(5, preload=True, path_preload=tmp_path, allow_pickle=True)) == {1: [3]}


def test_an_empty_write_keeps_the_saved_rows(tmp_path, caplog):
    write_deque(tmp_path / "old" / "buffer_env00.pkl", [transition(7)])
    filled({0: [7]}).write_buffer(tmp_path / "own")
    for folder in ("old", "own"):
        filled({}).write_buffer(tmp_path / folder)
        assert held(loaded(tmp_path / folder)) == {0: [7]}
    assert caplog.text.count("are kept") == 2
    filled({}).write_buffer(tmp_path / "new")
    assert held(loaded(tmp_path / "new")) == {}


def test_an_empty_folder_name_is_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    filled({0: [1]}).write_buffer("")
    assert held(loaded("")) == held(loaded(tmp_path)) == {0: [1]}


@pytest.mark.parametrize("size", [1500, 2000, 3000])
def test_a_write_after_a_read_adds_only_the_new_rows(size, tmp_path):
    filled({0: range(2000), 1: range(2000)}, 2000).write_buffer(tmp_path)
    before = folder_bytes(tmp_path)
    buffer = loaded(tmp_path, size)
    buffer.add(*transition(2000), 0)
    buffer.add(*transition(9), 2)
    buffer.write_buffer(tmp_path)
    assert folder_bytes(tmp_path) < 1.1 * before
    wanted = {0: list(range(2001))[-size:], 1: list(range(2000))[-size:], 2: [9]}
    assert held(loaded(tmp_path, 9000)) == held(buffer) == wanted


def test_every_write_holds_exactly_the_writers_rows(tmp_path):
    rng = random.Random(0)
    buffers = [filled({0: [0]}, size) for size in (3, 6)]
    for counter in range(1, 50):
        buffer, folder = rng.choice(buffers), tmp_path / rng.choice("ab")
        for _ in range(rng.choice([0, 1, 1, 8])):
            buffer.add(*transition(counter, done=rng.choice([False] * 9 + [1.0])), rng.randrange(3))
        if rng.random() < 0.3 and folder.exists():
            buffer.read_buffers(folder, from_scratch=rng.random() < 0.7)
        else:
            buffer.write_buffer(folder)
            assert repr(loaded(folder, buffer.size_per_env).buffers.items()) == repr(buffer.buffers.items())


def test_a_write_replaces_a_save_that_was_damaged_since(tmp_path):
    buffer = filled({0: [1]})
    buffer.write_buffer(tmp_path)
    for segment in (tmp_path / "replaydb/segments").iterdir():
        segment.write_bytes(b"")
    buffer.add(*transition(2), 0)
    buffer.write_buffer(tmp_path)
    assert held(loaded(tmp_path)) == {0: [1, 2]}


def test_a_copy_is_independent_and_a_forked_child_reads():
    buffer = filled({0: [1, 2]})
    copy.deepcopy(buffer).add(*transition(3), 0)
    assert in_forked_child(lambda: sorted(buffer.sample_env(0, 2)[2].ravel())) == [1.25, 2.25]
    assert held(buffer) == {0: [1, 2]}


@each_release
def test_a_releases_save_and_pickle_load_and_go_on(release, tmp_path):
    folder = released("multi_env", tmp_path, release)
    for buffer in (loaded(folder, 3), pickle.loads((folder / "buffer.pkl").read_bytes())):
        np.testing.assert_equal(list(buffer.buffers[105]), [transition(counter) for counter in (2, 3, 4)])
        np.testing.assert_equal(list(buffer.buffers[-1]), [transition(7)])
        buffer.add(*transition(5), 105)
        assert sorted(buffer.sample_env(105, 3)[2].ravel()) == [3.25, 4.25, 5.25]
        buffer.write_buffer(folder)
        assert held(loaded(folder)) == {105: [3, 4, 5], -1: [7]}


def test_defect_1_sample_all_envs_gives_the_whole_batch():
    shapes = [array.shape for array in filled({0: [1], 1: [2]}).sample_all_envs(6)]
    assert shapes == [(6, 3), (6,), (6, 1), (6, 3), (6,)]


def test_defect_2_the_whole_id_is_read(tmp_path):
    filled({5: [1], 105: [2]}).write_buffer(tmp_path)
    assert held(loaded(tmp_path)) == {5: [1], 105: [2]}
    old = loaded(copy_case("multi-env-pickle/colliding-ids", tmp_path / "old"))
    assert old.elem_for_buffer == {-1: 2, 5: 3, 105: 4}


def test_defect_3_any_integer_id_round_trips_and_others_are_refused_at_add(tmp_path):
    buffer = filled({-12: [1], np.int32(3): [2], 2**40: [3]})
    for bad in ("left", 1.0, None):
        with pytest.raises(TypeError, match="env_id must be an integer"):
            buffer.add(*transition(0), bad)
    buffer.write_buffer(tmp_path)
    assert held(loaded(tmp_path)) == {-12: [1], 3: [2], 2**40: [3]}


def test_defect_4_an_unknown_id_leaves_no_empty_queue(tmp_path):
    buffer = filled({0: [1]})
    with pytest.raises(ValueError, match="Environment 9 has 0 rows"):
        buffer.sample_env(9, 1)
    assert (len(buffer.buffers[9]), held(buffer), len(buffer.sample_all_envs(50)[0])) == (0, {0: [1]}, 50)
    assert len(loaded(copy_case("multi-env-pickle/empty-env", tmp_path / "old")).sample_all_envs(50)[0]) == 50


def test_defect_5_from_scratch_resets_the_counts(tmp_path):
    filled({0: [1]}).write_buffer(tmp_path)
    buffer = filled({0: range(5), 1: range(5)})
    buffer.read_buffers(tmp_path, from_scratch=True)
    assert (buffer.elem_for_buffer, set(buffer.sample_all_envs(50)[2].ravel())) == ({0: 1}, {1.25})


def test_defect_6_other_pickles_are_ignored(tmp_path):
    write_deque(tmp_path / "buffer_env00.pkl", [transition(1)])
    for name in ("config.pkl", "buffer_env_old.pkl", "._buffer_env00.pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    assert held(loaded(tmp_path)) == {0: [1]}


def test_defect_7_a_read_gives_exactly_the_last_write(tmp_path):
    write_deque(tmp_path / "buffer_env07.pkl", [transition(7)])
    filled({0: [1], 1: [2]}).write_buffer(tmp_path)
    filled({1: [3]}).write_buffer(tmp_path)
    assert held(loaded(tmp_path)) == {1: [3]}


def test_defect_8_a_failed_write_keeps_the_previous_one(tmp_path):
    write_deque(tmp_path / "buffer_env00.pkl", [transition(7)])
    for previous in ([7], [1]):
        with failing_disk():
            filled({0: [1, 2]}).write_buffer(tmp_path)
        assert held(loaded(tmp_path)) == {0: previous}
        filled({0: [1]}).write_buffer(tmp_path)


def test_defect_9_arrays_are_copied():
    buffer, state = MultiEnvReplayBuffer(5), np.zeros(3)
    for _ in range(2):
        buffer.add(*transition(0, state=state), 0)
        state += 1
    assert [row[0][0] for row in buffer.buffers[0]] == [0, 1]


def test_defect_10_vector_rewards_keep_their_row():
    buffer = MultiEnvReplayBuffer(5)
    for _ in range(3):
        buffer.add(*transition(0, reward=np.array([1, 2], np.float32)), 0)
    for sample in (buffer.sample_env(0, 3), buffer.sample_all_envs(3)):
        assert_same(sample[2], np.array([[1.0, 2.0]] * 3))


def test_defect_11_write_creates_the_folder_in_any_spelling(tmp_path, monkeypatch):
    folder, others = spellings(tmp_path, monkeypatch)
    filled({0: [1]}).write_buffer(folder)
    assert [held(loaded(spelling)) for spelling in (folder, *others)] == [{0: [1]}] * 4
