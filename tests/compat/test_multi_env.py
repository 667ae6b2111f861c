import pickle
import random
from collections import defaultdict, deque

import numpy as np
import pytest

import replaydb as rdb
from replaydb.compat.multi_env import MultiEnvReplayBuffer
from tests.compat.support import failing_disk, spellings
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
    filled({}).write_buffer(tmp_path)
    assert held(loaded(tmp_path)) == {}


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
