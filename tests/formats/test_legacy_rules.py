"""Folders that the original buffers can write, beyond the stored cases."""

import pickle
import random
import zipfile
from collections import OrderedDict, deque

import h5py
import numpy as np
import pytest

import replaydb as rdb
from replaydb.formats import FormatError, SkippedFileWarning, SourceWarning, _source
from replaydb.formats._legacy import files
from tests.formats.legacy_cases import all_rows, assert_same, copy_case, counters, import_recording, stamp
from tests.formats.legacy_writers import (
    ItemsWriter,
    MtrlWriter,
    item,
    mtrl_arrays,
    transition,
    write_chunk,
    write_deque,
    write_snapshot,
)


class TestMtrl:
    @pytest.mark.parametrize("coarse", [False, True])
    def test_any_history_imports_in_order_by_its_times(self, coarse, tmp_path):
        rng = random.Random(0)
        for run in range(60):
            capacity = rng.randint(3, 16)
            writer = MtrlWriter(tmp_path / str(run), capacity, rng.choice([0, 2, 4]), coarse)
            for _ in range(rng.randint(2, 9)):
                writer.add_and_save(rng.randint(1, capacity - 1) + capacity * (rng.random() < 0.1))
            buffer, warned = import_recording(writer.folder)
            assert (counters(buffer), warned) == (sorted(writer.on_disk.values()), [])

    def test_without_times_the_order_is_right_or_there_is_a_warning(self, tmp_path):
        rng = random.Random(1)
        right = 0
        for run in range(60):
            writer = MtrlWriter(tmp_path / str(run), 40, rng.choice([0, 7]))
            while writer.counter < 60:
                writer.add_and_save(rng.randint(2, 15))
            stamp(writer.folder, list(writer.folder.iterdir()), seconds_apart=0)
            buffer, warned = import_recording(writer.folder)
            right += (correct := counters(buffer) == sorted(writer.on_disk.values()))
            assert correct or warned
        assert right > 30

    @pytest.mark.parametrize("zipped", [True, False])
    @pytest.mark.parametrize("protocol", [2, 4, 5])
    def test_reads_what_torch_saves(self, zipped, protocol, tmp_path):
        torch = pytest.importorskip("torch")
        folder = tmp_path / "répertoire"
        folder.mkdir()
        for name, rows in {"0_2.pt": [0, 1, 2], "3_4.pt": [3, 4], "0_-1.pt": []}.items():
            options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
            torch.save(mtrl_arrays(rows), folder / name, **options)
        buffer, warned = import_recording(folder)
        assert counters(buffer) == [0, 1, 2, 3, 4]
        assert not any(isinstance(warning, SkippedFileWarning) for warning in warned)

    def test_a_damaged_newest_chunk_leaves_the_previous_save(self, tmp_path):
        writer = MtrlWriter(tmp_path / "data", 8)
        writer.add_and_save(5)
        writer.add_and_save(6)
        (writer.folder / "0_2.pt").write_bytes(b"")
        with pytest.warns(SkippedFileWarning, match="0_2.pt"):
            assert counters(rdb.import_from(writer.folder)) == list(range(8))

    def test_a_flipped_bit_or_a_wrong_name_skips_the_chunk(self, tmp_path):
        write_chunk(tmp_path / "0_1.pt", mtrl_arrays([0, 1]))
        write_chunk(tmp_path / "2_3.pt", mtrl_arrays([2, 3]))
        write_chunk(tmp_path / "4_99999999999.pt", mtrl_arrays([4, 5]))
        data = bytearray((tmp_path / "2_3.pt").read_bytes())
        data[300] ^= 1
        (tmp_path / "2_3.pt").write_bytes(data)
        buffer, warned = import_recording(tmp_path)
        assert counters(buffer) == [0, 1]
        assert sum(isinstance(warning, SkippedFileWarning) for warning in warned) == 2

    def test_a_run_resumed_after_a_wrap_goes_by_its_times(self, tmp_path):
        writer = MtrlWriter(tmp_path / "data", 8)
        writer.add_and_save(5)
        writer.add_and_save(6)
        writer.idx = writer.last_save = 7
        writer.add_and_save(3)
        assert counters(rdb.import_from(writer.folder)) == sorted(writer.on_disk.values())

    def test_tasks_that_take_turns_become_streams(self, tmp_path):
        write_chunk(tmp_path / "0_6.pt", mtrl_arrays(range(7), tasks=3))
        arrays = mtrl_arrays(range(7, 15), tasks=3)
        arrays[4][0] = 0
        write_chunk(tmp_path / "7_14.pt", arrays)
        buffer = rdb.import_from(tmp_path)
        assert counters(buffer) == list(range(15))
        episodes = [episode.ids.tolist() for episode in buffer.episodes()]
        assert episodes == [[0, 3, 6, 9, 12], [1, 4, 7], [2, 5, 8, 11, 14], [10, 13]]


class TestHdf5Items:
    def test_tensors_keep_their_own_dtype_and_rank(self, tmp_path):
        images = [np.ones((2, 2), np.uint8), np.ones((3, 1), np.float16), np.ones((1, 2, 3), bool)]
        clouds = [np.ones((0, 3)), np.ones((4, 6)), np.ones((2, 3))]
        writer = ItemsWriter(tmp_path, 4)
        writer.add(*(item(i, image=images[i], pcd=clouds[i], score=[1, 2.5, 3][i]) for i in range(3)))
        writer.dump()
        buffer = rdb.import_from(tmp_path)
        rows = all_rows(buffer)
        for actual, wanted in zip(rows["image"] + rows["pcd"], images + clouds, strict=True):
            assert_same(actual, wanted)
        assert_same(rows["score"], np.array([1, 2.5, 3]))
        assert buffer.update(buffer.ids()[:1], score=[9.0]) == 1

    @pytest.mark.parametrize(("before", "after", "kept"), [(13, 3, range(4, 13)), (9, 5, range(2, 9))])
    def test_items_written_after_the_dump_are_skipped_round_the_ring(self, before, after, kept, tmp_path):
        writer = ItemsWriter(tmp_path, 12)
        writer.add(*map(item, range(before)))
        writer.dump()
        writer.add(*map(item, range(100, 100 + after)))
        buffer, warned = import_recording(tmp_path)
        assert counters(buffer) == all_rows(buffer)["image"][:, 0, 0].tolist() == list(kept)
        assert len(warned) == after

    def test_a_second_writer_on_the_folder_does_not_mix_in(self, tmp_path):
        first, second = ItemsWriter(tmp_path, 5), ItemsWriter(tmp_path, 5)
        first.add(*map(item, range(3)))
        first.dump()
        second.clock = first.clock
        second.add(item(100))
        with pytest.warns(SkippedFileWarning, match="tensor_data-0"):
            assert counters(rdb.import_from(tmp_path)) == [1, 2]

    def test_a_whole_lap_after_the_dump_leaves_nothing_to_trust(self, tmp_path):
        writer = ItemsWriter(tmp_path, 3)
        writer.add(*map(item, range(3)))
        writer.dump()
        writer.add(*map(item, range(4)))
        with pytest.warns(SkippedFileWarning), pytest.raises(FormatError, match="trust_times=False"):
            rdb.import_from(tmp_path)
        assert len(rdb.import_from(tmp_path, trust_times=False)) == 3

    def test_without_the_pickle_the_tensors_can_still_be_had(self, tmp_path):
        ItemsWriter(tmp_path, 3).add(*map(item, range(5)))
        with pytest.raises(FormatError, match="tensors_only=True"):
            rdb.import_from(tmp_path)
        assert all_rows(rdb.import_from(tmp_path, tensors_only=True))["image"][:, 0, 0].tolist() == [2, 3, 4]

    def test_missing_linked_and_oversized_items_are_skipped(self, tmp_path):
        writer = ItemsWriter(tmp_path, 5)
        writer.add(*map(item, range(4)))
        writer.dump()
        paths = [tmp_path / "tensor_data" / f"tensor_data-{slot}.hdf5" for slot in range(4)]
        paths[1].unlink()
        with h5py.File(paths[2], "a") as linked, h5py.File(paths[3], "a") as huge:
            del linked["image"], huge["image"]
            linked["image"] = h5py.ExternalLink(paths[0], "image")
            huge.create_dataset("image", shape=(10**6, 10**6), dtype="f4", chunks=(8, 8))
        buffer, warned = import_recording(tmp_path, trust_times=False)
        assert (counters(buffer), len(warned)) == ([0], 3)


class TestMultiAgent:
    @pytest.mark.parametrize(
        ("slots", "idx", "size", "wanted"),
        [
            ([-7, -7, -7, -7, 20, 21], 1, 1, [20, 21]),
            ([4, 1, 2, 3, 20, 21], 3, 4, [1, 2, 3, 4, 20, 21]),
            ([0, 1, 2, 3, 20, 21], 1, 4, [0, 1, 2, 3, 20, 21]),
            ([0, 1, -7, -7, 20, 21], 4, 4, [0, 1, 20, 21]),
        ],
        ids=["to empty", "to wrapped", "to exactly full", "up to the capacity"],
    )
    def test_appended_rows_follow_the_buffers_own(self, slots, idx, size, wanted, tmp_path):
        write_snapshot(tmp_path / "buffer" / "1", slots, capacity=4, idx=idx, size=size)
        with pytest.warns(SourceWarning, match="append_data"):
            assert counters(rdb.import_from(tmp_path)) == wanted

    def test_a_cut_array_falls_back_to_the_step_before(self, tmp_path):
        source = copy_case("multi-agent-npz/several-steps", tmp_path / "data")
        path = source / "buffer" / "100" / "done.npz"
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.warns(SkippedFileWarning, match="100.*done.npz"):
            assert counters(rdb.import_from(source)) == counters(rdb.import_from(source, name="20"))

    @pytest.mark.parametrize("header", [b"{'descr': (", b"{[]: 1}", b"  1\n 2\n"])
    def test_a_damaged_array_header_skips_the_step(self, header, tmp_path):
        source = copy_case("multi-agent-npz/several-steps", tmp_path / "data")
        with zipfile.ZipFile(source / "buffer" / "100" / "done.npz", "w") as archive:
            archive.writestr("arr_0.npy", b"\x93NUMPY\x01\x00" + bytes([len(header), 0]) + header)
        with pytest.warns(SkippedFileWarning, match="done.npz"):
            assert counters(rdb.import_from(source)) == counters(rdb.import_from(source, name="20"))

    def test_any_level_of_the_folder_will_do(self, tmp_path):
        write_snapshot(tmp_path / "buffer" / "best", [5, 6, -7], capacity=3, idx=2, size=2, step="best")
        for source in (tmp_path, tmp_path / "buffer", tmp_path / "buffer" / "best"):
            assert counters(rdb.import_from(source)) == [5, 6]

    def test_moved_files_count_by_their_step(self, tmp_path):
        write_snapshot(tmp_path / "buffer", [1], capacity=1, idx=0, size=1, step=10)
        write_snapshot(tmp_path / "buffer" / "9", [2], capacity=1, idx=0, size=1, step=9)
        (tmp_path / "buffer" / "10").mkdir()
        assert counters(rdb.import_from(tmp_path)) == [1]
        write_snapshot(tmp_path / "buffer" / "11", [3], capacity=1, idx=0, size=1, step=11)
        assert counters(rdb.import_from(tmp_path)) == [3]

    def test_a_team_reward_is_shared(self, tmp_path):
        write_snapshot(tmp_path / "buffer", [1, 2], reward_shape=(1,), capacity=2, idx=0, size=2)
        batch = rdb.import_from(tmp_path).sample(4, agent=1)
        assert (batch["obs"].shape, batch["reward"].shape) == ((4, 3), (4, 1))


class TestPickledRows:
    @pytest.mark.parametrize("protocol", range(6))
    def test_every_protocol(self, protocol, tmp_path):
        write_deque(tmp_path / "buffer_env0-12.pkl", map(transition, range(5)), 3, protocol)
        assert counters(rdb.import_from(tmp_path), -12) == [2, 3, 4]

    def test_types_that_change_from_row_to_row_are_widened(self, tmp_path):
        rows = [
            transition(0, state=np.zeros(3, np.float32), reward=0, action=[1, 2], done=0),
            transition(1, state=np.full(3, 0.1), reward=0.1, action=(0.5, 2), done=np.True_),
        ]
        write_deque(tmp_path / "buffer_env00.pkl", rows)
        imported = all_rows(rdb.import_from(tmp_path))
        for index, name in enumerate(["state", "action", "reward", "next_state", "done"]):
            assert_same(imported[name], np.array([row[index] for row in rows]))

    def test_environments_may_differ_in_shape_and_capacity(self, tmp_path):
        write_deque(tmp_path / "buffer_env01.pkl", [transition(1)], 1)
        write_deque(tmp_path / "buffer_env02.pkl", [transition(2, state=np.ones(5), next_state=None)] * 3, 3)
        buffer = rdb.import_from(tmp_path)
        assert buffer.partitions == {1: 1, 2: 3}
        assert [state.shape for state in all_rows(buffer)["state"]] == [(3,), (5,), (5,), (5,)]
        assert all_rows(buffer, 2)["next_state"] == [None] * 3

    @pytest.mark.parametrize("last", [None, np.zeros(7), np.zeros(3)])
    def test_an_unannounced_reset_ends_the_episode_whatever_the_last_next_state(self, last, tmp_path):
        rows = [transition(0), transition(1, next_state=last), transition(50), transition(51), transition(70)]
        write_deque(tmp_path / "buffer_env00.pkl", rows)
        assert [len(episode) for episode in rdb.import_from(tmp_path).episodes()] == [2, 2, 1]

    def test_dict_states_nest(self, tmp_path):
        states = [OrderedDict(arm=np.full(2, i, np.float32), goal={"id": i}) for i in range(3)]
        rows = [transition(i, state=states[i], next_state=states[i + 1]) for i in range(2)]
        write_deque(tmp_path / "buffer_env00.pkl", rows)
        assert_same(all_rows(rdb.import_from(tmp_path))["next_state"]["goal"]["id"], np.array([1, 2]))

    def test_one_damaged_environment_is_skipped(self, tmp_path):
        source = copy_case("multi-env-pickle/part-filled", tmp_path / "data")
        (source / "buffer_env00.pkl").write_bytes((source / "buffer_env00.pkl").read_bytes()[:-9])
        with pytest.warns(SkippedFileWarning, match="buffer_env00"):
            assert rdb.import_from(source).partitions == {1: 6}

    def test_rows_that_are_not_transitions_are_kept_whole(self, tmp_path):
        rows = [7, "text", {"a": (1, None)}, [1, 2], deque([3]), {4}]
        write_deque(tmp_path / "replay_memory-a+b.pkl-0", rows)
        assert all_rows(rdb.import_from(tmp_path))["row"] == [*rows[:4], [3], [4]]

    def test_several_names_need_a_choice(self, tmp_path):
        source = copy_case("replay-memory/two-names", tmp_path / "data")
        for name in (None, "tra.n"):
            with pytest.raises(FormatError, match=r"\(--name\): 'train', 'train-eval'"):
                rdb.import_from(source, name=name)

    def test_no_readable_checkpoint_is_an_error(self, tmp_path):
        (tmp_path / "replay_memory-a.pkl-0").write_bytes(b"")
        (tmp_path / "replay_memory-a.pkl-1").write_bytes(pickle.dumps("not a deque"))
        with pytest.warns(SkippedFileWarning), pytest.raises(FormatError, match="None of the checkpoints"):
            rdb.import_from(tmp_path)

    @pytest.mark.parametrize("name", ["replay_memory-a.pkl-0", "buffer_env00.pkl"])
    def test_an_empty_queue_gives_an_empty_store(self, name, tmp_path):
        write_deque(tmp_path / "data" / name, [], 4)
        with rdb.import_from(tmp_path / "data", tmp_path / "store") as buffer:
            assert len(buffer) == 0


@pytest.mark.parametrize(
    "layout", ["hdf5-items", "mtrl", "multi-agent-npz", "multi-env-pickle", "replay-memory"]
)
def test_sources_too_large_for_memory_give_the_same_rows_and_episodes(layout, tmp_path, monkeypatch):
    source = copy_case(f"{layout}/wrapped", tmp_path / "data")
    whole = rdb.import_from(source)
    monkeypatch.setattr(_source, "BLOCK_BYTES", 1)
    monkeypatch.setattr(files, "_KEPT_BYTES", 0)
    streamed = rdb.import_from(source)
    np.testing.assert_equal(dict(all_rows(streamed)), dict(all_rows(whole)))
    assert [e.ids.tolist() for e in streamed.episodes()] == [e.ids.tolist() for e in whole.episodes()]
