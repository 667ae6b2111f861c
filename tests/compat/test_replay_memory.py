import copy
import itertools
import os
import pickle
import random
import threading
import uuid
from collections import OrderedDict, defaultdict, deque, namedtuple
from fractions import Fraction

import fsspec
import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.compat.replay_memory import ReplayMemory
from replaydb.formats import SkippedFileWarning
from tests.compat.support import failing_disk, in_forked_child, released, spellings
from tests.formats.data_objects import OBJECTS, Info, Rebuilt
from tests.formats.legacy_cases import ROOT, cases, contents, copy_case, expected
from tests.formats.legacy_writers import MakesFolder, write_deque

Step = namedtuple("Step", "state reward")

PLAIN = [
    [np.zeros(2, np.float32), 1, 0.5, np.float32(2), True, {"a": (1, [None])}],
    [np.zeros(2, np.float32), 2, 1.5, np.float32(3), False, {3: b"x"}],
    [np.zeros(2), 1.0, 1, 2.0, np.True_, np.array(3)],
    (np.zeros(2, np.float32), 1, 0.5, np.float32(2), True, {}),
    [np.zeros(2, np.float32), 2**80, 0.5, np.float32(2), True, {}],
    [np.zeros(2, np.float32), 1, 0.5, np.float32(2), True, {}],
    *([{}], [1j, np.array(["a"]), np.str_("b"), np.ones(1, ">f4")]),
    *(None, 7, "text", b"bytes", [], (), {"k": np.arange(3)}, np.ones((2, 0))),
]
PICKLED = [Step(1, 2), Fraction(1, 3), {1, 2}, OrderedDict(a=1), "\ud800", [np.zeros(1).view(np.recarray)]]
ZEROS = np.zeros(2, np.float32)
RELEASED_ROWS = {
    "steps": [[ZEROS + c, c, np.float64(c), ZEROS + c + 1, False, {}] for c in range(1, 5)],
    "mixed": [(ZEROS, 1, {}), (ZEROS + 1, 2, {"a": 1}), "text", [OrderedDict(a={1})]],
}


def filled(rows=(), capacity=5, name="agent"):
    memory = ReplayMemory(name, capacity)
    memory.extend(rows)
    return memory


def restored(folder, capacity=5, name="agent", **options):
    memory = ReplayMemory(name, capacity)
    memory.restore(folder, **options)
    return list(memory.get_buffer())


def batch(start, count, info=None):
    c = np.arange(start, start + count, dtype=np.float32)
    states = c[:, None].repeat(3, axis=1)
    infos = [{"c": int(value)} for value in c] if info is None else info
    return [-states, states, c.astype(np.int64), c + 0.25, states + 1, c % 2 == 1, infos]


def rows_of(columns):
    return list(map(list, zip(*columns, strict=True)))


def test_size_capacity_and_clear():
    memory = filled(range(7))
    assert (memory.size, memory.capacity, memory.get_buffer()) == (5, 5, deque(range(2, 7)))
    assert (memory.get_buffer().maxlen, hasattr(memory, "__len__")) == (5, False)
    with pytest.raises(AttributeError):
        memory.capacity = 3
    memory.clear()
    assert (memory.size, filled(range(99), None).size, filled(capacity=None).capacity) == (0, 99, None)


def test_samples_follow_pythons_random():
    memory = filled(range(9))
    random.seed(2)
    distinct, repeated = memory.sample(4), memory.sample_with_replacement(200)
    random.seed(2)
    assert distinct == random.sample(range(4, 9), 4)
    assert (repeated, set(repeated)) == (memory.sample_with_replacement(200), set(range(4, 9)))
    assert filled().sample(0) == filled().sample_with_replacement(0) == []
    with pytest.raises(ValueError, match="too few"):
        memory.sample(6)
    with pytest.raises(IndexError):
        filled().sample_with_replacement(1)


@pytest.mark.parametrize("first", range(len(PLAIN)))
def test_any_row_comes_back_with_its_own_types(first):
    rows = [PLAIN[first], *PLAIN, *PICKLED]
    assert repr(list(filled(rows, None).get_buffer())) == repr(rows)


@pytest.mark.parametrize("as_lists", [False, True])
def test_batch_extend_makes_a_list_per_row(as_lists):
    memory, wanted = filled(capacity=None), []
    for start in (0, 3):
        columns = [c.tolist() if as_lists and type(c) is np.ndarray else c for c in batch(start, 3)]
        memory.batch_extend([None, *columns[1:]])
        wanted += rows_of(columns[1:])
    memory.batch_extend(batch(0, 0))
    assert repr(list(memory.get_buffer())) == repr(wanted)
    with pytest.raises(ValueError, match="seven"):
        memory.batch_extend(batch(0, 2)[1:])


def test_infos_may_start_empty(tmp_path):
    memory = filled(capacity=4)
    for info in ([{}, {}], [{}, {"end": True}], [{}]):
        memory.batch_extend(batch(0, len(info), info))
        memory.save(tmp_path)
        assert repr(restored(tmp_path)) == repr(list(memory.get_buffer()))
    assert [row[-1] for row in memory.get_buffer()] == [{}, {}, {"end": True}, {}]


def test_a_row_that_cannot_be_pickled_adds_nothing():
    memory = filled([1])
    with pytest.raises(TypeError, match="cannot be pickled"):
        memory.extend([2, threading.Lock()])
    assert list(memory.get_buffer()) == [1]


def test_transitions_are_saved_as_named_fields(tmp_path):
    memory = filled()
    memory.batch_extend(batch(0, 7))
    memory.save(tmp_path)
    with rdb.open(tmp_path / "replay_memory-agent.replaydb-0", readonly=True) as store:
        assert store.get(store.ids())["reward"].tolist() == [2.25, 3.25, 4.25, 5.25, 6.25]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("place", ["row", "info"])
def test_rows_that_are_data_restore_from_old_files_and_own_saves_without_consent(place, tmp_path):
    rows = pickle.loads(pickle.dumps([*PLAIN, *PICKLED, *OBJECTS], 4))  # Which makes the byte order native.
    rows = rows if place == "row" else [[*PLAIN[0][:5], {"held": row}] for row in rows]
    write_deque(tmp_path / "replay_memory-agent.pkl-0", rows)
    for _ in ("from the pickle", "from its own save"):
        memory = filled(capacity=None)
        memory.restore(tmp_path)
        assert repr(list(memory.get_buffer())) == repr(rows)
        memory.save(tmp_path, delete_old=True)


def test_a_fraction_as_python_3_10_pickles_it(tmp_path):
    def write(text):
        class AsText:
            def __reduce__(self):
                return Fraction, (text,)

        write_deque(tmp_path / "replay_memory-agent.pkl-0", [AsText()])

    write("-1/3")
    assert restored(tmp_path) == [Fraction(-1, 3)]
    write("1e999999999")
    with pytest.raises(ValueError, match="makes a Fraction from a str"):
        restored(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_numbers_is_saved_exactly(seed, tmp_path):
    rng = random.Random(seed)
    scalars = [True, 3, 2**53 + 1, 0.1, np.float32(0.1), np.int8(-3), np.uint64(2**63 + 1), np.complex64(1j)]
    arrays = [np.array(value).repeat(length) for value in scalars for length in (1, 2)]
    others = [np.array(0.5), [0.1], (0.1, 0.2), {"a": np.float32(0.1), "b": 1}, np.ones((2, 2)), None]
    for _ in range(8):
        pools = [rng.sample(rng.choice([scalars, arrays, scalars + arrays + others]), 2) for _ in range(7)]
        rows = [[rng.choice(pool) for pool in pools[rng.random() < 0.9 :]] for _ in range(12)]
        filled(rows, None).save(tmp_path, delete_old=True)
        assert repr(restored(tmp_path, None)) == repr(rows)


def test_a_save_warns_of_an_object_that_only_its_own_code_rebuilds(tmp_path):
    with pytest.warns(UserWarning, match=r"Rebuilt.*allow_pickle=True"):
        filled([Rebuilt(3)]).save(tmp_path)
    memory = filled([1])
    with pytest.raises(pickle.UnpicklingError, match="allow_pickle=True"):
        memory.restore(tmp_path)
    assert list(memory.get_buffer()) == [1]
    assert restored(tmp_path, allow_pickle=True)[0].value == 3


@pytest.mark.parametrize("in_a_batch", [False, True])
@pytest.mark.parametrize("kind", ["function", "defaultdict", "Local"])
def test_a_row_that_can_be_copied_but_not_pickled_warns_at_once_and_fails_only_the_save(
    kind, in_a_batch, tmp_path
):
    infos = [lambda: 2, defaultdict(lambda: 2), namedtuple("Local", "cost")(2)]
    (info,) = [info for info in infos if type(info).__name__ == kind]
    memory = filled([1])
    memory.save(tmp_path)
    with pytest.warns(UserWarning, match=f"a {kind} that cannot be pickled, so saving will fail"):
        memory.batch_extend(batch(0, 1, [info])) if in_a_batch else memory.extend([[0, info]])
    assert memory.get_buffer()[1][-1] == info
    with pytest.raises(TypeError, match="nothing was saved"):
        memory.save(tmp_path, delete_old=True)
    assert restored(tmp_path) == [1]


def test_tensors_stay_tensors(tmp_path):
    weight = torch.ones(2, requires_grad=True)
    rows = [[torch.arange(6)[::2], weight.detach().bfloat16(), {"value": weight}]]
    write_deque(tmp_path / "old" / "replay_memory-agent.pkl-0", rows)
    filled(rows).save(tmp_path / "own")
    assert repr(restored(tmp_path / "old")) == repr(restored(tmp_path / "own")) == repr(rows)
    assert filled([weight * 2]).sample(1)[0].tolist() == [2, 2]


def test_an_object_may_hold_a_networks_output(tmp_path):
    output = torch.ones(2, requires_grad=True) * 2
    memory = filled([[Info(output), OrderedDict(value=output)]])
    output.detach().zero_()
    memory.save(tmp_path)
    for (row,) in (memory.sample(1), restored(tmp_path)):
        assert row[0].cost.tolist() == row[1]["value"].tolist() == [2, 2]


def test_an_empty_save_keeps_the_saved_rows(tmp_path, caplog):
    write_deque(tmp_path / "old" / "replay_memory-agent.pkl-0", [7])
    filled([7]).save(tmp_path / "own")
    for folder in ("old", "own"):
        filled().save(tmp_path / folder, delete_old=True)
        assert restored(tmp_path / folder) == [7]
    assert caplog.text.count("is kept") == 2
    filled().save(tmp_path / "new")
    memory = filled([1])
    memory.restore(tmp_path / "new")
    assert memory.size == 0


@pytest.mark.parametrize("delete_old", [False, True])
def test_a_save_after_a_restore_writes_only_the_new_rows(delete_old, tmp_path):
    def sizes():
        return {(path.name, path.stat().st_ino): path.stat().st_size for path in tmp_path.rglob("*.seg")}

    rows = rows_of(batch(0, 9010)[1:])
    filled(rows[:9000], 9000).save(tmp_path)
    before, memory = sizes(), filled(capacity=9000)
    memory.restore(tmp_path)
    memory.extend(rows[9000:])
    memory.save(tmp_path, delete_old)
    assert sum(size for file, size in sizes().items() if file not in before) < 0.02 * sum(before.values())
    np.testing.assert_array_equal([row[2] for row in restored(tmp_path, None)], np.arange(10, 9010) + 0.25)
    if not delete_old:
        with rdb.open(tmp_path / "replay_memory-agent.replaydb-0", readonly=True) as first:
            assert first.get(first.ids())["action"].tolist() == list(range(9000))


def test_a_save_follows_clear_new_types_and_another_writer(tmp_path):
    memory = filled(range(10_000), 10_000)
    changes = [
        lambda: memory.extend([1]),
        lambda: memory.extend([0.5]),
        lambda: filled(range(1, 10_001), 10_000).save(tmp_path),
        lambda: (memory.clear(), memory.extend(range(7, 10_000))),
    ]
    memory.save(tmp_path)
    for change in changes:
        change()
        memory.save(tmp_path, delete_old=True)
        assert repr(restored(tmp_path, None)) == repr(list(memory.get_buffer()))


def test_the_members_that_the_originals_tests_use(tmp_path):
    memory = filled([["a", 0, 0.0]])
    assert [memory._get_latest_checkpoint_number(f) for f in (None, "", tmp_path, tmp_path / "x")] == [-1] * 4
    for name in ("pkl-2", "pkl-3.tmp"):
        (tmp_path / f"replay_memory-agent.{name}").write_text("abc")
    assert memory._get_latest_checkpoint_number(tmp_path) == 2
    memory.save(tmp_path)
    assert (tmp_path / memory._get_checkpoint_filename(3)).exists()
    assert (memory._get_latest_checkpoint_number(tmp_path), list(memory._buffer)) == (3, [["a", 0, 0.0]])


def test_an_empty_folder_name_saves_to_the_current_folder_and_restores_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    filled([1]).save("")
    assert (restored(""), restored(".")) == ([], [1])


@pytest.mark.parametrize("rows", [30, 788, 790, 1024, 5000])
def test_draws_are_those_of_a_deque(rows):
    memory, queue = filled(range(rows + 3), rows), deque(range(rows + 3), rows)
    for size in (0, 1, 6, np.int64(7), min(rows, 64)):
        random.seed(rows)
        wanted = random.sample(queue, size), random.choices(queue, k=size), random.random()
        random.seed(rows)
        assert (memory.sample(size), memory.sample_with_replacement(size), random.random()) == wanted


def test_a_capacity_of_zero_and_endless_columns():
    assert (filled([1], 0).size, filled([1], 0).capacity) == (0, 0)
    memory, columns = filled(), batch(0, 2, itertools.repeat({}))
    memory.batch_extend([*columns[:2], itertools.count(), *map(iter, columns[3:])])
    assert [(row[1], row[2], row[5]) for row in memory.get_buffer()] == [(0, 0.25, {}), (1, 1.25, {})]


def test_copies_are_independent_and_a_forked_child_reads():
    memory = filled([[np.ones(2)], 2], capacity=2)
    for other in (copy.deepcopy(memory), pickle.loads(pickle.dumps(memory))):
        assert repr(other.get_buffer()) == repr(memory.get_buffer())
        other.extend([3])
        assert list(other.get_buffer()) == [2, 3]
    assert repr(in_forked_child(memory.get_buffer)) == repr(deque([[np.ones(2)], 2], 2))


def test_a_row_may_contain_itself():
    row = [np.ones(2)]
    row.append(row)
    (sampled,) = filled([row]).sample(1)
    assert sampled[1] is sampled is not row


@pytest.mark.parametrize("name", RELEASED_ROWS)
@pytest.mark.parametrize(("release", "kind"), [("1.0", "save"), ("1.1", "save"), ("1.1", "pickle")])
def test_what_a_release_saved_loads_and_goes_on(release, kind, name, tmp_path):
    folder, rows = released("replay_memory", tmp_path, release), RELEASED_ROWS[name]
    if kind == "pickle":
        memory = pickle.loads((folder / f"{name}.pkl").read_bytes())
    else:
        memory = ReplayMemory(name, 4)
        memory.restore(folder)
    assert repr(list(memory.get_buffer())) == repr(rows)
    memory.extend(rows[:1])
    assert sorted(map(repr, memory.sample(4))) == sorted(map(repr, rows))
    memory.save(folder)
    assert repr(restored(folder, name=name)) == repr([*rows[1:], rows[0]])


def test_the_originals_foreign_rows_need_consent_too(tmp_path):
    write_deque(tmp_path / "replay_memory-agent.pkl-0", [MakesFolder(tmp_path / "ran"), Fraction(1, 3)])
    with pytest.raises(pickle.UnpicklingError, match=r"mkdir.*allow_pickle=True"):
        restored(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert restored(tmp_path, allow_pickle=True) == [None, Fraction(1, 3)]


def test_restore_does_nothing_without_a_checkpoint(tmp_path):
    memory = filled([1])
    for folder in (None, tmp_path, tmp_path / "nowhere"):
        memory.restore(folder)
    assert list(memory.get_buffer()) == [1]


def test_paths_may_be_spelled_any_way(tmp_path, monkeypatch):
    folder, others = spellings(tmp_path, monkeypatch)
    filled([1]).save(folder)
    assert [restored(spelling) for spelling in (folder, *others)] == [[1]] * 4


@pytest.mark.filterwarnings("ignore::replaydb.formats.SourceWarning")
@pytest.mark.parametrize("case", cases("replay-memory"))
def test_restores_the_originals_files_and_leaves_them(case, tmp_path):
    facts, _ = expected(case)
    source = copy_case(case, tmp_path / "data")
    before = contents(source)
    original = pickle.loads(before[f"replay_memory-{facts['name']}.pkl-{facts['checkpoint']}"][0])
    for _ in ("from the pickle", "from its own save"):
        memory = ReplayMemory(facts["name"], facts["capacity"])
        memory.restore(source)
        assert repr(memory.get_buffer()) == repr(original)
        memory.save(source, delete_old=True)
    assert before.items() <= contents(source).items()


def test_saves_to_and_restores_from_a_url():
    url, fs = f"memory://{uuid.uuid4().hex}/mes données", fsspec.filesystem("memory")
    assert restored(url) == []
    old = "replay_memory-agent.pkl-1"
    fs.pipe(f"{url}/{old}", (ROOT / "replay-memory/wrapped/data" / old).read_bytes())
    assert len(restored(url)) == 5
    filled([1]).save(url)
    filled([2, (3, "x")]).save(f"{url}/", delete_old=True)
    assert restored(url) == [2, (3, "x")]
    names = sorted(path.rpartition("/")[2] for path in fs.ls(url, detail=False))
    assert names == [old, "replay_memory-agent.replaydb-3"]
    fs.rm(url, recursive=True)


def test_defect_1_a_damaged_newest_checkpoint_falls_back_with_a_warning(tmp_path):
    source = copy_case("replay-memory/truncated-newest", tmp_path / "data")
    with pytest.warns(SkippedFileWarning, match="pkl-11"):
        assert len(restored(source)) == 5
    filled([1]).save(tmp_path)
    filled([2]).save(tmp_path)
    for segment in (tmp_path / "replay_memory-agent.replaydb-1/segments").iterdir():
        segment.write_bytes(b"")
    with pytest.warns(SkippedFileWarning, match="replaydb-1"):
        assert restored(tmp_path) == [1]
    (tmp_path / "replay_memory-other.pkl-0").touch()
    with (
        pytest.warns(SkippedFileWarning),
        pytest.raises(rdb.CorruptionError, match="None of the checkpoints"),
    ):
        restored(tmp_path, name="other")


@pytest.mark.filterwarnings("error")
def test_defect_2_a_failed_save_leaves_no_damaged_checkpoint(tmp_path):
    filled([1]).save(tmp_path)
    with failing_disk():
        filled([2]).save(tmp_path, delete_old=True)
    assert restored(tmp_path) == [1]


def test_defect_3_restore_keeps_the_capacity_and_the_newest_rows(tmp_path):
    filled(range(5)).save(tmp_path / "new")
    write_deque(tmp_path / "old" / "replay_memory-agent.pkl-0", range(5), 5)
    for folder in ("new", "old"):
        small, large = filled(capacity=2), filled(capacity=9)
        for memory in (small, large):
            memory.restore(tmp_path / folder)
            memory.extend([5])
        assert (small.capacity, list(small.get_buffer())) == (2, [4, 5])
        assert (large.capacity, list(large.get_buffer())) == (9, list(range(6)))


def test_defect_4_delete_old_removes_all_its_older_saves_and_nothing_else(tmp_path):
    filled([9], name="agent-eval").save(tmp_path)
    for number in range(3):
        filled([number]).save(tmp_path)
    (tmp_path / "replay_memory-agent.replaydb-1" / "notes.txt").write_text("mine")
    filled([3]).save(tmp_path, delete_old=True)
    names = ["agent-eval.replaydb-0", "agent.replaydb-1", "agent.replaydb-3"]
    assert sorted(os.listdir(tmp_path)) == [f"replay_memory-{name}" for name in names]
    assert (os.listdir(tmp_path / "replay_memory-agent.replaydb-1"), restored(tmp_path)) == (
        ["notes.txt"],
        [3],
    )


def test_defect_5_names_are_literal(tmp_path):
    names = ["a+b", "a(", "a.b", "axb", "../up", "..%2Fup", "é *"]
    for name in names:
        filled(["old"], name=name).save(tmp_path / "run")
        filled([name], name=name).save(tmp_path / "run")
    assert [restored(tmp_path / "run", name=name) for name in names] == [[name] for name in names]
    assert (os.listdir(tmp_path), len(os.listdir(tmp_path / "run"))) == (["run"], 14)


def test_defect_6_sequences_of_unequal_length_are_refused():
    memory = filled()
    with pytest.raises(ValueError, match="'info': 2"):
        memory.batch_extend(batch(0, 3, info=[{}, {}]))
    assert memory.size == 0


def test_defect_7_a_dict_of_columns_is_split_by_row():
    memory = filled()
    memory.batch_extend(batch(0, 2, info={"cost": np.array([1.0, 2.0]), "nested": {"tag": ["a", "b"]}}))
    infos = [{"cost": 1.0, "nested": {"tag": "a"}}, {"cost": 2.0, "nested": {"tag": "b"}}]
    assert [row[-1] for row in memory.get_buffer()] == infos
    with pytest.raises(ValueError, match="info/tag"):
        memory.batch_extend(batch(0, 2, info={"tag": "ab"}))


def test_defect_8_rows_are_copied_both_ways():
    memory, columns, odd = filled(), batch(0, 1), {"list": [1]}
    memory.batch_extend(columns)
    memory.extend([odd, Step([1], 2)])
    before = repr(memory.get_buffer())
    columns[1][:], columns[6][0]["c"], odd["list"][0] = 9, 9, 9
    for row in memory.sample(3):
        row["list" if type(row) is dict else 0][0] = 8
    assert repr(memory.get_buffer()) == before


def test_defect_9_get_buffer_is_stable_while_another_thread_adds():
    memory = filled(range(50), capacity=50)
    writer = threading.Thread(target=lambda: [memory.extend([2 * i, 2 * i + 1]) for i in range(25, 3000)])
    first = iter(memory.get_buffer())
    writer.start()
    while writer.is_alive():
        rows = list(memory.get_buffer())
        assert rows == list(range(rows[0], rows[0] + 50)) and rows[0] % 2 == 0
    assert list(first) == list(range(50))


@pytest.mark.timeout(20)
def test_defect_10_a_generator_may_sample_the_same_memory():
    memory = filled([1])
    memory.extend(memory.sample(1)[0] + 1 for _ in range(2))
    assert list(memory.get_buffer()) == [1, 2, 2]


def test_defect_11_six_and_seven_field_rows_stay_aligned(tmp_path):
    memory = filled()
    memory.batch_extend(batch(0, 2))
    memory.batch_extend(batch(2, 2), include_init_state=True)
    memory.save(tmp_path)
    assert repr(restored(tmp_path)) == repr(rows_of(batch(0, 2)[1:]) + rows_of(batch(2, 2)))
    imported = rdb.import_from(ROOT / "replay-memory/mixed-rows/data")
    assert imported.get(imported.ids())["state"][:, 0].tolist() == list(range(100, 106))
