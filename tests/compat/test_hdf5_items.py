import errno
import gc
import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch

import replaydb as rdb
from replaydb.compat import _original_items
from replaydb.compat.hdf5_items import ReplayBuffer
from replaydb.formats import SkippedFileWarning, SourceWarning
from tests.compat.support import failing_disk, folder_bytes, released, spellings
from tests.formats.legacy_cases import assert_same, cases, contents, copy_case, expected
from tests.formats.legacy_writers import ItemsWriter, item
from tests.systems import KILLED, needs_links


def filled(folder, counters, max_length=4):
    buffer = ReplayBuffer(folder, max_length)
    for counter in counters:
        buffer.save_data(item(counter))
    return buffer


def loaded(folder, max_length=4):
    buffer = ReplayBuffer(folder, max_length)
    buffer.load(folder)
    return buffer


def write_old(folder, counters):
    writer = ItemsWriter(folder, 4)
    writer.add(*map(item, counters))
    writer.dump()
    return writer


def by_slot(buffer):
    """The counter in each slot, on which tensors and scalars must agree."""
    tensors, scalars = buffer.fetch_data(range(buffer.length))
    counters = [int(tensor["image"][0, 0]) for tensor in tensors]
    assert scalars["reward"].tolist() == [counter + 0.25 for counter in counters]
    return counters


def test_members_and_return_types(tmp_path):
    buffer = filled(str(tmp_path / "new"), range(6))
    assert (buffer.root_dir, buffer.tensor_dir) == (str(tmp_path / "new"), str(tmp_path / "new/tensor_data"))
    assert os.path.isdir(buffer.tensor_dir)
    assert (buffer.length, buffer.max_length, buffer.point, by_slot(buffer)) == (4, 4, 2, [4, 5, 2, 3])
    assert buffer.tensor_keys + buffer.scalar_keys == list(item(0))
    assert not hasattr(buffer, "__len__")
    tensors, scalars = buffer.fetch_data(np.array([1, 0, 1]))
    assert (type(tensors), type(scalars), list(tensors[0])) == (list, dict, buffer.tensor_keys)
    for key in buffer.tensor_keys:
        assert_same(tensors[1][key], item(4)[key])
    for key in buffer.scalar_keys:
        assert_same(scalars[key], np.array([item(counter)[key] for counter in (5, 4, 5)]))
    data = buffer.scalar_data
    assert (data["type"], data["length"], data["max_length"], data["point"]) == ([1, 2, 2, 0], 4, 4, 2)


def test_no_indexes_give_empty_float_arrays(tmp_path):
    tensors, scalars = ReplayBuffer(tmp_path, 4).fetch_data([])
    assert (tensors, len(scalars)) == ([], 5)
    assert_same(scalars["type"], np.empty(0))


def test_needs_all_nine_keys_and_ignores_others(tmp_path):
    buffer = ReplayBuffer(tmp_path, 4)
    with pytest.raises(KeyError, match="score"):
        buffer.save_data({key: value for key, value in item(0).items() if key != "score"})
    buffer.save_data(item(1, other=object()))
    assert by_slot(buffer) == [1]


def test_items_may_differ_in_dtype_and_shape(tmp_path):
    buffer = ReplayBuffer(tmp_path, 4)
    buffer.save_data(item(0, score=1))
    buffer.save_data(item(1, score=np.float32(0.5), image=np.ones((2, 1, 3), np.uint16)))
    assert_same(buffer.fetch_data([1])[0][0]["image"], np.ones((2, 1, 3), np.uint16))
    assert [buffer.fetch_data(slots)[1]["score"].dtype for slots in ([0], [1], [0, 1])] == ["i8", "f4", "f8"]


def test_updates_are_kept_by_dump(tmp_path):
    buffer = filled(tmp_path, range(6))
    buffer.update_data("score", [3, 0], np.array([-1.0, -2.0]))
    with pytest.raises(KeyError, match="image"):
        buffer.update_data("image", [0], [np.zeros(1)])
    buffer.dump()
    again = loaded(tmp_path)
    assert (again.scalar_data["score"], again.point) == ([-2.0, 5.0, 2.0, -1.0], 2)
    again.save_data(item(6))
    again.dump()
    assert by_slot(loaded(tmp_path)) == [4, 5, 6, 3]
    with rdb.open(tmp_path / "replaydb", readonly=True) as store:
        assert len(store) == 4


@pytest.mark.filterwarnings("ignore::replaydb.formats.SourceWarning")
@pytest.mark.parametrize("case", cases("hdf5-items"))
def test_loads_the_originals_files_and_leaves_them(case, tmp_path):
    facts, arrays = expected(case)
    source = copy_case(case, tmp_path / "data")
    before = contents(source)
    buffer = loaded(source, facts["capacity"])
    buffer.dump()
    buffer = loaded(source, facts["capacity"])
    oldest = buffer.point if buffer.length == buffer.max_length else 0
    tensors, scalars = buffer.fetch_data((oldest + np.arange(facts["rows"])) % buffer.max_length)
    assert buffer.length == facts["rows"]
    for key, wanted in arrays.items():
        name, _, row = key.partition(".")
        column = scalars[name] if name in scalars else [tensor[name] for tensor in tensors]
        assert_same(column[int(row)] if row else np.array(column), wanted)
    assert before.items() <= contents(source).items()


def test_the_originals_slots_are_kept(tmp_path):
    buffer = loaded(copy_case("hdf5-items/wrapped", tmp_path / "data"), 5)
    assert (by_slot(buffer), buffer.point) == ([110, 111, 112, 108, 109], 3)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_the_scratch_store_goes_quietly_with_its_owner(in_a_cycle, tmp_path, caplog):
    buffer = filled(tmp_path, range(2))
    buffer.dump()
    buffer.load(tmp_path)
    assert len(list(tmp_path.glob(".*"))) == 1
    buffer.owner = buffer if in_a_cycle else None
    del buffer
    if in_a_cycle:
        gc.collect()
    assert sorted(os.listdir(tmp_path)) == ["replaydb", "tensor_data"]
    assert str(tmp_path) not in caplog.text


@pytest.mark.parametrize("held_to_the_end", [False, True])
def test_an_exit_handler_can_dump_however_early_it_was_registered(held_to_the_end, tmp_path):
    code = f"""
import atexit
atexit.register(lambda: buffer.dump())
from replaydb.compat.hdf5_items import ReplayBuffer
buffer = ReplayBuffer({str(tmp_path)!r}, 4)
buffer.save_data(dict.fromkeys(buffer.tensor_keys, [[3]]) | dict.fromkeys(buffer.scalar_keys, 3.25))
import numpy
numpy.held = {held_to_the_end} and buffer
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
    assert held_to_the_end or not list(tmp_path.glob(".*"))
    assert by_slot(loaded(tmp_path)) == [3]


@pytest.mark.parametrize("links", [True, False])
def test_items_are_on_disk_once_where_hard_links_work(links, tmp_path, monkeypatch):
    def no_link(source, target):
        raise OSError(errno.EEXIST if os.path.exists(target) else errno.EPERM, "no link")

    if not links:
        monkeypatch.setattr(os, "link", no_link)
    buffer, rng = ReplayBuffer(tmp_path, 4), np.random.default_rng(0)
    for counter in range(4):
        buffer.save_data(item(counter, pcd=rng.integers(256, size=500_000, dtype=np.uint8)))
        buffer.dump()
        buffer.load(tmp_path)
    sizes = {path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}
    assert round(sum(sizes.values()) / 2e6) == (1 if links else 2)
    del buffer
    assert by_slot(loaded(tmp_path)) == [0, 1, 2, 3]


def test_defect_1_a_kill_after_dump_leaves_the_dumped_items(tmp_path):
    script = """
import os, sys, numpy as np
from replaydb.compat.hdf5_items import ReplayBuffer
buffer = ReplayBuffer(sys.argv[1], 4)
for counter in range(7):
    tensors = dict.fromkeys(buffer.tensor_keys, np.full((2, 2), counter))
    buffer.save_data(tensors | dict.fromkeys(buffer.scalar_keys, counter + 0.25))
    if counter == 4:
        buffer.dump()
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == KILLED
    (abandoned,) = tmp_path.glob(".*")
    assert by_slot(loaded(tmp_path)) == [4, 1, 2, 3]
    assert not abandoned.exists()


@needs_links
def test_defect_2_its_own_folder_is_recognised_in_any_spelling(tmp_path, monkeypatch):
    folder, others = spellings(tmp_path, monkeypatch)
    buffer = filled(folder, range(3))
    buffer.dump()
    before = contents(others[0] / "replaydb")
    (tmp_path / "link").symlink_to(others[0])
    for spelling in (folder, *others, "link"):
        buffer.load(spelling)
        assert by_slot(buffer) == [0, 1, 2]
    assert contents(others[0] / "replaydb") == before


def test_defect_3_a_source_without_items_changes_nothing(tmp_path):
    source = copy_case("hdf5-items/crash-torn-item", tmp_path / "source")
    shutil.rmtree(source / "tensor_data")
    buffer = filled(tmp_path / "own", range(3))
    buffer.dump()
    with pytest.raises(ValueError, match="no tensor_data"):
        buffer.load(source)
    with pytest.raises(FileNotFoundError):
        buffer.load(tmp_path / "nowhere")
    assert by_slot(buffer) == by_slot(loaded(tmp_path / "own")) == [0, 1, 2]


def test_defect_4_a_refused_max_length_changes_nothing(tmp_path):
    filled(tmp_path / "new", range(2), max_length=3).dump()
    buffer = filled(tmp_path / "own", range(5))
    for source in (tmp_path / "new", copy_case("hdf5-items/wrapped", tmp_path / "old")):
        with pytest.raises(ValueError, match="max_length"):
            buffer.load(source)
        assert (by_slot(buffer), buffer.point, buffer.max_length) == ([4, 1, 2, 3], 1, 4)


def test_defect_5_loading_another_folder_leaves_its_own_consistent(tmp_path):
    filled(tmp_path / "new", range(10, 16), max_length=5).dump()
    sources = {tmp_path / "new": 15, copy_case("hdf5-items/wrapped", tmp_path / "old"): 110}
    buffer = filled(tmp_path / "own", range(2), max_length=5)
    buffer.dump()
    for source, first in sources.items():
        buffer.load(source)
        shutil.rmtree(source)
        assert by_slot(loaded(tmp_path / "own", 5)) == by_slot(buffer)
        assert by_slot(buffer)[0] == first


@pytest.mark.parametrize("rows", [2, 4])
def test_defect_6_a_failed_add_changes_nothing(rows, tmp_path):
    buffer = filled(tmp_path, range(rows))
    with pytest.raises(ValueError, match="pcd_init"):
        buffer.save_data(item(9, pcd_init=np.float32(1)))
    assert by_slot(buffer) == list(range(rows))
    buffer.save_data(item(7))
    assert by_slot(buffer)[rows % 4] == 7


def test_defect_7_a_failed_dump_keeps_the_previous_one(tmp_path):
    buffer = filled(tmp_path, range(2))
    buffer.dump()
    buffer.save_data(item(2))
    with failing_disk():
        buffer.dump()
    assert by_slot(loaded(tmp_path)) == [0, 1]
    buffer.dump()
    assert by_slot(loaded(tmp_path)) == [0, 1, 2]


def test_defect_8_a_used_folder_never_mixes_old_and_new(tmp_path):
    filled(tmp_path, range(3)).dump()
    second = filled(tmp_path, [50])
    assert (by_slot(second), by_slot(loaded(tmp_path))) == ([50], [0, 1, 2])
    second.dump()
    assert by_slot(loaded(tmp_path)) == [50]


def test_defect_9_array_scalars_are_copied(tmp_path):
    buffer = ReplayBuffer(tmp_path, 4)
    action = np.array([1.0, 2.0])
    buffer.save_data(item(0, action=action))
    buffer.save_data(item(1))
    buffer.update_data("action", [1], [action])
    action[:] = 0
    buffer.fetch_data([0])[1]["action"][:] = 0
    assert buffer.fetch_data([0, 1])[1]["action"].tolist() == [[1, 2], [1, 2]]


def test_defect_10_indexes_are_checked_first_and_by_one_rule(tmp_path):
    buffer = filled(tmp_path, range(3))
    with pytest.raises(ValueError, match="2 indexes but 1 values"):
        buffer.update_data("score", [0, 1], [9.0])
    for bad in (-1, 3, 4, 0.5):
        with pytest.raises(IndexError):
            buffer.update_data("score", [0, bad], [9.0, 9.0])
        with pytest.raises(IndexError):
            buffer.fetch_data([0, bad])
    assert buffer.scalar_data["score"] == [0.0, 1.0, 2.0]


def test_defect_11_scalars_of_two_shapes_keep_their_dtypes_and_a_mixed_fetch_is_explained(tmp_path):
    buffer = filled(tmp_path, [])
    for counter in range(4):
        buffer.save_data(
            item(counter, action=np.full(3, counter, np.float32) if counter % 2 else [counter, 7])
        )
    buffer.dump()
    for each in (buffer, loaded(tmp_path)):
        assert_same(each.fetch_data([0, 2])[1]["action"], np.array([[0, 7], [2, 7]]))
        assert_same(each.fetch_data([3])[1]["action"], np.full((1, 3), 3, np.float32))
        assert each.scalar_data["action"][2] == [2, 7]
        with pytest.raises(ValueError, match=r"action has the shapes \[\(2,\), \(3,\)\]"):
            each.fetch_data([0, 1])


def test_any_sequence_of_integers_is_an_index(tmp_path):
    buffer = filled(tmp_path, range(3))
    for indexes in (
        (2, 1),
        torch.tensor([2, 1]),
        np.array([2, 1], np.uint8),
        {2: 0, 1: 0},
        [np.array(2), True],
    ):
        assert buffer.fetch_data(indexes)[1]["score"].tolist() == [2, 1]


def test_values_of_every_kind_come_back(tmp_path):
    cloud = np.array([(1.5, 2), (3.5, 4)], [("x", "f4"), ("label", "u1")])
    buffer = filled(tmp_path, [])
    buffer.save_data(item(0, pcd=cloud, image=[[1, 2]], type="push", score=None, action=torch.ones(2)))
    with pytest.raises(ValueError, match="score contains a set"):
        buffer.save_data(item(1, score={1}))
    buffer.dump()
    (tensors,), scalars = loaded(tmp_path).fetch_data(range(buffer.length))
    assert_same(tensors["pcd"], cloud)
    assert_same(tensors["image"], np.array([[1, 2]]))
    assert_same(scalars["action"], np.ones((1, 2), np.float32))
    assert (scalars["type"].tolist(), scalars["score"].tolist()) == (["push"], [None])


def test_scalar_data_is_the_buffers_own_and_edits_to_it_are_dumped(tmp_path):
    buffer = filled(tmp_path, range(2))
    data = buffer.scalar_data
    buffer.save_data(item(2))
    buffer.dump()
    assert buffer.scalar_data is data and (data["score"], data["length"]) == ([0.0, 1.0, 2.0], 3)
    data["score"][1], data["action"][2][0], data["type"], data["epoch"] = 1, -5, np.array([7, 8, 9]), 12
    buffer.dump()
    for each in (buffer, loaded(tmp_path)):
        assert_same(each.fetch_data([1])[1]["score"], np.array([1]))
        scalars = each.fetch_data([2])[1]
        assert (scalars["action"].tolist(), scalars["type"], each.scalar_data["epoch"]) == (
            [[-5, 0.5]],
            9,
            12,
        )


def test_added_keys_are_stored_and_removed_ones_are_not_needed(tmp_path):
    def with_other_keys(buffer):
        buffer.tensor_keys[1:2] = ["depth"]
        buffer.scalar_keys.append("episode")
        return buffer

    buffer = with_other_keys(filled(tmp_path, [0]))
    with pytest.raises(KeyError, match="depth"):
        buffer.save_data(item(1, episode=1))
    for counter in (1, 2):
        values = item(counter, depth=np.full(2, counter, np.int16), episode=counter)
        buffer.save_data({key: value for key, value in values.items() if key != "pcd"})
    buffer.update_data("episode", [2], [20])
    buffer.dump()
    for each in (buffer, with_other_keys(loaded(tmp_path))):
        tensors, scalars = each.fetch_data([2, 1])
        assert (list(tensors[0]), scalars["episode"].tolist()) == (buffer.tensor_keys, [20, 1])
        assert_same(tensors[0]["depth"], np.full(2, 2, np.int16))
        assert_same(tensors[1]["pcd_init"], item(1)["pcd_init"])
        with pytest.raises(KeyError, match="slot 0 was saved without 'depth'"):
            each.fetch_data([0])


def test_an_empty_dump_replaces_no_items_and_is_restored_where_there_were_none(tmp_path):
    filled(tmp_path / "new", range(3)).dump()
    write_old(tmp_path / "old", range(3))
    filled(tmp_path / "empty", []).dump()
    assert loaded(tmp_path / "empty").length == 0
    for folder in (tmp_path / "new", tmp_path / "old"):
        buffer = filled(folder, [])
        buffer.dump()
        buffer.load(tmp_path / "empty")
        assert by_slot(loaded(folder)) == [0, 1, 2]


def test_a_dump_after_a_load_writes_only_what_is_new(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(4, 300_000), dtype=np.uint8)
    items = [item(counter, pcd=noise[counter]) for counter in range(3)]
    first, old = filled(tmp_path / "new", []), ItemsWriter(tmp_path / "old", 4)
    for values in items:
        first.save_data(values)
        old.add(values)
    for writer, folder in ((first, tmp_path / "new"), (old, tmp_path / "old")):
        writer.dump()
        before = {path.stat().st_ino for path in folder.rglob("*")}
        buffer = loaded(folder)
        buffer.save_data(item(3))
        buffer.dump()
        new = [
            path.stat() for path in folder.rglob("*") if path.stat().st_ino not in before and path.is_file()
        ]
        assert sum(stat.st_size for stat in new) < 50_000
        assert_same(loaded(folder).fetch_data([2])[0][0]["pcd"], noise[2])


def test_the_originals_items_are_kept_until_they_are_overwritten(tmp_path):
    writer = ItemsWriter(tmp_path, 4)
    writer.scalars["episode"] = []
    writer.add(*(item(counter, depth=np.full(2, counter), episode=counter) for counter in range(6)))
    writer.dump()
    buffer = loaded(tmp_path)
    buffer.save_data(item(6))
    buffer.dump()
    shutil.rmtree(tmp_path / "tensor_data")
    buffer = loaded(tmp_path)
    assert by_slot(buffer) == [4, 5, 6, 3]
    buffer.tensor_keys.append("depth")
    assert (buffer.fetch_data([1])[0][0]["depth"].tolist(), buffer.scalar_data["episode"][1]) == ([5, 5], 5)
    buffer.tensor_keys.pop()
    for counter in range(7, 11):
        buffer.save_data(item(counter))
        buffer.dump()
    assert (list(tmp_path.rglob("*.hdf5")), by_slot(loaded(tmp_path))) == ([], [8, 9, 10, 7])


@pytest.mark.parametrize("dumped_first", [False, True])
def test_converting_the_originals_items_lets_any_reader_have_their_tensors(dumped_first, tmp_path):
    write_old(tmp_path, range(6))
    if dumped_first:
        buffer = loaded(tmp_path)
        buffer.tensor_keys.append("depth")
        buffer.save_data(item(6, depth=np.ones(2)))
        buffer.dump()
        shutil.rmtree(tmp_path / "tensor_data")
        with rdb.open(tmp_path / "replaydb", readonly=True) as store:
            assert "convert=True" in store.get(store.ids())["image"][0]
    buffer = ReplayBuffer(tmp_path, 4)
    buffer.load(tmp_path, convert=True)
    buffer.dump()
    counters = [3, 4, 5, 6] if dumped_first else [2, 3, 4, 5]
    with rdb.open(tmp_path / "replaydb", readonly=True) as store:
        rows = store.get(store.ids())
    assert rows["reward"] == [counter + 0.25 for counter in counters]
    for counter, cloud in zip(counters, rows["pcd"], strict=True):
        assert_same(cloud, item(counter)["pcd"])
    buffer = loaded(tmp_path)
    assert (by_slot(buffer), buffer.point) == (sorted(counters, key=lambda c: c % 4), counters[0] % 4)
    if dumped_first:
        buffer.tensor_keys.append("depth")
        assert buffer.fetch_data([2])[0][0]["depth"].tolist() == [1, 1]


def test_items_from_another_folder_are_copied_and_go_as_they_are_overwritten(tmp_path, monkeypatch):
    write_old(tmp_path / "old", range(4))
    monkeypatch.setattr(_original_items, "_PACK_BYTES", 3 * folder_bytes(tmp_path / "old") // 8)
    buffer = filled(tmp_path / "own", [])
    buffer.load(tmp_path / "old")
    shutil.rmtree(tmp_path / "old")
    assert len(os.listdir(tmp_path / "own/replaydb/originals")) == 2
    for counter in range(4, 7):
        buffer.save_data(item(counter))
        buffer.dump()
    assert len(os.listdir(tmp_path / "own/replaydb/originals")) == 1
    assert by_slot(loaded(tmp_path / "own")) == [4, 5, 6, 3]


def test_a_lost_item_file_is_reported_and_the_others_still_load(tmp_path):
    write_old(tmp_path, range(3))
    loaded(tmp_path).dump()
    next(tmp_path.glob("replaydb/originals/*-1.hdf5")).unlink()
    with pytest.warns(SourceWarning, match="lacks 1 of its item files"):
        buffer = loaded(tmp_path)
    assert buffer.fetch_data([2])[0][0]["image"][0, 0] == 2
    with pytest.raises(rdb.CorruptionError, match="cannot be fetched"):
        buffer.fetch_data([1])


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", no_flock)
    with pytest.raises(rdb.StoreError, match=f"{tmp_path} is on a file system that cannot lock.*local disk"):
        ReplayBuffer(tmp_path, 4)


def test_items_that_the_original_rewrites_later_are_never_paired_with_the_loaded_scalars(tmp_path):
    writer = write_old(tmp_path / "old", range(4))
    in_place, elsewhere = loaded(tmp_path / "old"), filled(tmp_path / "own", [])
    elsewhere.load(tmp_path / "old")
    writer.add(item(8))
    assert by_slot(elsewhere) == [0, 1, 2, 3]
    with pytest.raises(rdb.CorruptionError, match="changed since it was loaded"):
        in_place.fetch_data([0])


@pytest.mark.parametrize("harm", ["cut short", "half written"])
def test_an_old_item_that_is_not_whole_is_skipped_with_its_scalars(harm, tmp_path):
    writer = write_old(tmp_path, range(5))
    if harm == "cut short":
        os.truncate(tmp_path / "tensor_data/tensor_data-1.hdf5", 3000)
    else:
        with h5py.File(tmp_path / "tensor_data/tensor_data-1.hdf5", "w") as file:
            file.create_dataset("image", data=np.ones((9, 9)), compression="gzip")
    writer.clock.stamp(tmp_path / "tensor_data/tensor_data-1.hdf5")
    writer.dump()
    with pytest.warns(SkippedFileWarning, match="tensor_data-1.hdf5"):
        assert by_slot(loaded(tmp_path)) == [2, 3, 4]


@pytest.mark.parametrize(("release", "kind"), [("1.0", "dump"), ("1.1", "dump"), ("1.1", "pickle")])
def test_what_a_release_saved_loads_and_goes_on(release, kind, tmp_path, monkeypatch):
    folder = released("hdf5_items", tmp_path, release)
    monkeypatch.chdir(tmp_path)  # The pickle's paths are relative.
    buffer = loaded(folder) if kind == "dump" else pickle.loads((folder / "buffer.pkl").read_bytes())
    assert (by_slot(buffer), buffer.point, buffer.scalar_data["score"]) == ([4, 5, 2, 3], 2, [4, 5, 2, -1])
    tensors, scalars = buffer.fetch_data(range(4))
    for slot, given in enumerate([item(4), item(5), item(2), item(3, score=-1.0)]):
        for key, value in given.items():
            assert_same(
                np.asarray(scalars[key][slot] if key in scalars else tensors[slot][key]), np.asarray(value)
            )
    buffer.tensor_keys.append("depth")
    buffer.save_data(item(6, depth=[6]))
    buffer.dump()
    assert (by_slot(loaded(folder)), buffer.fetch_data([2])[0][0]["depth"]) == ([4, 5, 6, 3], 6)
