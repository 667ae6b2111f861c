"""Checkpoints: what they hold, which are kept, what they cost, and what closing does."""

import logging
import time

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, column, contents, disk_bytes, refused, steps, whole


def numbers(buf):
    return [checkpoint.number for checkpoint in buf.checkpoints]


def sizes(path):
    return {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}


def bytes_written(path, action):
    """The size of the files that the action made, and the growth of the others."""
    before = sizes(path)
    action()
    return sum(max(size - before.get(file, 0), 0) for file, size in sizes(path).items())


def test_a_checkpoint_reports_itself_and_its_meta_comes_back(tmp_path):
    meta = {
        "step": 7,
        "weights": [np.eye(2, dtype=np.float16)],
        "rng": np.random.PCG64(0).state,
        3: (None, b""),
    }
    with rdb.Buffer(10, tmp_path) as buf:
        buf.extend(steps(0, 4))
        started = time.time()
        checkpoint = buf.checkpoint(meta)
        assert (checkpoint.number, checkpoint.rows, checkpoint.pinned) == (1, 4, False)
        assert started - 1 <= checkpoint.time <= time.time() + 1
        assert_same([checkpoint.meta, buf.meta], [meta, meta])
    with rdb.open(tmp_path) as buf:
        assert_same([buf.meta, buf.checkpoints[0].meta], [meta, meta])
        assert buf.meta["weights"][0].flags.writeable
        buf.checkpoint()
        assert buf.meta == {}


@pytest.mark.parametrize("method", ["checkpoint", "checkpoint_async"])
def test_meta_that_would_need_pickle_is_refused(method, tmp_path):
    with rdb.Buffer(10, tmp_path) as buf:
        with refused(buf, (TypeError, ValueError), "Logger"):
            getattr(buf, method)({"agent": logging.getLogger("agent")})
        assert buf.checkpoint().number == 1


def test_a_buffer_without_a_path_cannot_checkpoint():
    buf = rdb.Buffer(10)
    assert (buf.path, buf.meta, buf.checkpoints) == (None, {}, [])
    with refused(buf, ValueError, r"(?s)path.*save|save.*path"):
        buf.checkpoint()


@pytest.mark.parametrize("sampler", [None, rdb.Prioritized()])
@pytest.mark.parametrize("view", [None, rdb.NStep(3, 0.5), rdb.Window(4)])
def test_a_restored_buffer_draws_the_same_batches(sampler, view, tmp_path, any_chunks):
    def ten_batches(buf):
        batches = []
        for step in range(700, 710):
            buf.extend(steps(step, step + 1))
            batch = buf.sample(16, view=view)
            if sampler:
                buf.update_priorities(batch.ids, batch.ids % 7 / 3)
            batches.append(whole(batch))
        return batches

    with rdb.Buffer(300, tmp_path, sampler=sampler) as buf:
        buf.extend(steps(0, 700))
        ten_batches(buf)
        buf.checkpoint({"step": 10})
        expected = ten_batches(buf)
    np.random.seed(1)
    with rdb.open(tmp_path) as buf:
        assert_same(ten_batches(buf), expected)


@pytest.mark.parametrize("prefetch", [1, 4])
@pytest.mark.parametrize("training", [False, True])
def test_a_prefetching_loader_resumes_exactly(prefetch, training, tmp_path):
    def ten_batches(buf, loader):
        batches = []
        for _ in range(10):
            batches.append(whole(next(loader)))
            if training:
                buf.extend(steps(0, 3))
                buf.update_priorities(batches[-1]["ids"], batches[-1]["ids"] % 5)
        return batches

    with rdb.Buffer(100, tmp_path, sampler=rdb.Prioritized(), seed=0) as buf:
        buf.extend(steps(0, 100))
        loader = buf.loader(8, prefetch=prefetch)
        ten_batches(buf, loader)
        buf.checkpoint({"step": 10})
        expected = ten_batches(buf, loader)
    with rdb.open(tmp_path) as buf:
        assert_same(ten_batches(buf, buf.loader(8, prefetch=prefetch)), expected)


def test_an_old_checkpoint_has_exactly_the_rows_it_had(tmp_path, any_chunks):
    with rdb.Buffer(100, tmp_path) as buf:
        buf.extend(steps(0, 130))
        number, expected = buf.checkpoint().number, contents(buf)
        buf.extend(steps(130, 430))
    with rdb.open(tmp_path, checkpoint=number) as buf:
        assert_same(contents(buf), expected)


@pytest.mark.parametrize(
    ("options", "kept"), [({}, [3, 4, 5]), ({"keep": 1}, [5]), ({"keep": None}, [1, 2, 3, 4, 5])]
)
def test_keep(options, kept, tmp_path):
    for step in range(5):
        with rdb.Buffer(10, tmp_path, **(options if step == 0 else {})) as buf:
            buf.add(x=step)
    with rdb.open(tmp_path) as buf:
        assert numbers(buf) == kept


def test_a_pinned_checkpoint_is_outside_keep_until_unpinned(tmp_path, tiny_chunks):
    with rdb.Buffer(50, tmp_path, keep=2) as buf:
        for lap in range(5):
            buf.extend(steps(100 * lap, 100 * lap + 50))
            buf.checkpoint(pin=lap in (0, 3))
        assert [(c.number, c.pinned) for c in buf.checkpoints] == [
            (1, True),
            (3, False),
            (4, True),
            (5, False),
        ]
    with rdb.open(tmp_path, checkpoint=1) as buf:
        assert column(buf, "obs") == list(range(50))
    with rdb.open(tmp_path) as buf:
        with refused(buf, (ValueError, KeyError), "41"):
            buf.unpin(41)
        buf.unpin(1)
    with rdb.open(tmp_path) as buf:
        buf.checkpoint()
        assert numbers(buf) == [4, 5, 6]


def test_going_on_from_an_older_checkpoint_alters_no_newer_one(tmp_path, any_chunks):
    with rdb.Buffer(100, tmp_path) as buf:
        for part in range(2):
            buf.extend(x=np.full(40, part))
            buf.checkpoint({"part": part})
    with rdb.open(tmp_path, checkpoint=1) as buf:
        assert buf.meta == {"part": 0}
        assert buf.extend(x=np.full(40, 9)).tolist() == list(range(40, 80))
        assert buf.checkpoint().number == 3
    for number, last in [(2, 1), (3, 9), (None, 9)]:
        with rdb.open(tmp_path, checkpoint=number) as buf:
            assert column(buf, "x") == [0] * 40 + [last] * 40


def test_an_async_checkpoint_holds_the_state_as_of_the_call(tmp_path, any_chunks):
    options = {"fields": {"x": rdb.Field(mutable=True)}, "sampler": rdb.Prioritized(), "keep": None}
    weights, futures, expected = np.zeros(3), [], []
    with rdb.Buffer(300, tmp_path, **options) as buf:
        for lap in range(6):
            ids = buf.extend(steps(200 * lap, 200 * lap + 200), x=np.zeros(200))
            expected.append((contents(buf), {"weights": weights.copy()}))
            futures.append(buf.checkpoint_async({"weights": weights}))
            weights += 1
            buf.update(ids, x=np.ones(200))
            buf.update_priorities(ids, ids)
    for future, (rows, meta) in zip(futures, expected, strict=True):
        assert future.done()
        assert_same(future.result().meta, meta)
        with rdb.open(tmp_path, checkpoint=future.result().number) as buf:
            assert_same((contents(buf), buf.meta), (rows, meta))


CHANGES = {
    "add": lambda buf: buf.add(x=9),
    "update": lambda buf: buf.update([0], x=[9]),
    "update_priorities": lambda buf: buf.update_priorities([0], [9]),
    "clear": lambda buf: buf.clear(),
    "resize": lambda buf: buf.resize(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("meta", "save_on_close", "saved"),
    [(None, None, True), ({"step": 1}, None, False), ({"step": 1}, True, True), (None, False, False)],
)
def test_what_close_saves(change, meta, save_on_close, saved, tmp_path):
    options = {"fields": {"x": rdb.Field(mutable=True)}, "sampler": rdb.Prioritized()}
    with rdb.Buffer(10, tmp_path, save_on_close=save_on_close, **options) as buf:
        buf.extend(x=[0, 1, 2])
        buf.checkpoint(meta)
        before = contents(buf)
        CHANGES[change](buf)
        after = contents(buf)
    with rdb.open(tmp_path) as buf:
        assert_same(contents(buf), after if saved else before)


def test_close_logs_how_many_rows_it_left_out(tmp_path, caplog):
    with rdb.Buffer(100, tmp_path) as buf:
        buf.checkpoint({"step": 0})
    with caplog.at_level(logging.INFO), rdb.open(tmp_path) as buf:
        buf.extend(steps(0, 37))
    assert "37" in caplog.text.replace(str(tmp_path), "")


def test_closing_an_unchanged_buffer_makes_no_checkpoint(tmp_path):
    with rdb.Buffer(10, tmp_path) as buf:
        buf.add(x=1)
    for _ in range(2):
        with rdb.Buffer(10, tmp_path) as buf:
            assert numbers(buf) == [1]
            buf.sample(2)


def test_rows_are_saved_when_the_block_ends_in_an_error(tmp_path):
    with pytest.raises(KeyboardInterrupt), rdb.Buffer(10, tmp_path) as buf:
        buf.add(x=1)
        raise KeyboardInterrupt
    with rdb.open(tmp_path) as buf:
        assert column(buf, "x") == [1]


@pytest.mark.filterwarnings("ignore:.*checkpoint")
def test_any_file_cut_in_half_gives_an_intact_checkpoint_or_an_error(tmp_path, tiny_chunks):
    with rdb.Buffer(100, tmp_path) as buf:
        for part in range(3):
            buf.extend(steps(60 * part, 60 * part + 60))
            buf.checkpoint({"end": 60 * part + 60})
    outcomes = set()
    for file in sizes(tmp_path):
        original = file.read_bytes()
        file.write_bytes(original[: len(original) // 2])
        try:
            with rdb.open(tmp_path, readonly=True) as buf:
                assert column(buf, "obs") == list(range(buf.meta["end"]))[-100:]
                outcomes.add(buf.meta["end"])
        except rdb.CorruptionError:
            outcomes.add("error")
        file.write_bytes(original)
    assert {120, 180} <= outcomes


def test_checkpoints_write_only_what_is_new_and_disk_use_stays_bounded(tmp_path):
    rows = np.random.default_rng(0).integers(256, size=(4000, 1000), dtype=np.uint8)
    with rdb.Buffer(4000, tmp_path) as buf:
        buf.extend(x=rows)
        buf.checkpoint()
        written = []
        for _ in range(100):
            buf.extend(x=rows[:200])
            written.append(bytes_written(tmp_path, buf.checkpoint))
            assert disk_bytes(tmp_path) < 3 * rows.nbytes
    assert np.mean(written) < 1.5 * rows[:200].nbytes + 256_000


def test_scattered_updates_do_not_rewrite_rows(tmp_path):
    rng, fields = np.random.default_rng(0), {"value": rdb.Field(mutable=True)}
    with rdb.Buffer(None, tmp_path, fields=fields, sampler=rdb.Prioritized()) as buf:
        buf.extend(x=np.arange(300_000), value=rng.random(300_000), priority=rng.random(300_000))
        buf.checkpoint()
        written = []
        for _ in range(10):
            buf.update_priorities(rng.integers(300_000, size=1000), rng.random(1000))
            buf.update(rng.integers(300_000, size=1000), value=rng.random(1000))
            written.append(bytes_written(tmp_path, buf.checkpoint))
    assert np.mean(written) < 1.5 * 2000 * 16 + 256_000


def test_resuming_is_exact_while_partitions_grow_and_shrink_by_thousands(tmp_path):
    options = {"sampler": rdb.Prioritized(), "seed": 0}
    twin, rng = rdb.Buffer(9000, **options), np.random.default_rng(0)
    rdb.Buffer(9000, tmp_path, **options).close()
    for task, count in enumerate([20_000, 50, 6000, 3000, 3000, 3000, 100, 9000]):
        priorities, capacity = rng.random(count), [9000, 9000, 700][task % 3]
        with rdb.Buffer(twin.capacity, tmp_path, **options) as buf:
            draws = [[], []]
            for each, drawn in zip((buf, twin), draws, strict=True):
                drawn += [whole(each.sample(64, view=view)) for view in (None, rdb.Window(5)) if task]
                each.resize(capacity)
                each.extend(steps(0, count), partition=task % 5, priority=priorities)
                drawn += [whole(each.sample(64, view=view)) for view in (None, rdb.Window(5))]
            assert_same(*draws)
