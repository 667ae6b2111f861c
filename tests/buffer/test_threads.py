"""Every call is safe from several threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import column, run_python


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def alongside(work, *background):
    """Runs `work` while each background job is called over and over, with a count."""
    stop = threading.Event()

    def repeat(job):
        count = 0
        while not stop.is_set():
            job(count)
            count += 1

    with ThreadPoolExecutor(len(background)) as pool:
        futures = [pool.submit(repeat, job) for job in background]
        try:
            work()
        finally:
            stop.set()
        for future in futures:
            future.result()


def row(step, width):
    return {"step": step, "obs": np.full((2, width), step), "next_obs": np.full((2, width), step + 1)}


def assert_whole(batch):
    step = batch["step"][..., None, None]
    assert (batch["obs"] == step).all()
    assert (batch["next_obs"] == step + 1).all()


@pytest.mark.parametrize(
    ("width", "declared"),
    [(2, {}), (200, {}), (200, {"stack_axis": 0, "compress": True}), (50, {"mutable": True})],
)
def test_a_reader_never_sees_two_steps_in_one_row(width, declared):
    buf, seen = rdb.Buffer(64, fields={"obs": rdb.Field(**declared)}), set()
    buf.add(row(0, width))

    def read():
        draws = 0
        while draws < 100_000 or max(seen) < 3 * 64:
            batch = buf.sample(500)
            assert_whole(batch)
            assert (batch["step"] == batch.ids).all()
            seen.update(batch.ids.tolist())
            draws += 500

    with_timeout = threading.Timer(60, buf.close)  # a writer that failed would leave the reader waiting
    with_timeout.start()
    try:
        alongside(read, lambda count: buf.add(row(count + 1, width)))
    finally:
        with_timeout.cancel()


def test_writers_racing_from_the_first_row_lose_nothing():
    buf, start = rdb.Buffer(None), threading.Barrier(4)

    def write(writer):
        start.wait()
        return [buf.add(x=[writer, step], stream=writer) for step in range(1000)]

    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(write, range(4)))
    assert sorted(episode.ids.tolist() for episode in buf.episodes()) == sorted(ids)
    assert sorted(column(buf, "x")) == [[writer, step] for writer in range(4) for step in range(1000)]


def test_checkpoints_views_and_updates_run_beside_a_writer(tmp_path, any_chunks):
    with rdb.Buffer(64, tmp_path, sampler=rdb.Prioritized(), keep=None) as buf:
        for step in range(64):
            buf.add(row(step, 100))

        def learn(_):
            batch = buf.sample(32, view=rdb.Window(3))
            assert_whole(batch)
            assert (np.diff(batch["step"]) == 1).all()
            buf.update_priorities(batch.ids, batch.ids % 5)

        alongside(
            lambda: [buf.checkpoint() for _ in range(8)],
            lambda count: buf.add(row(count + 64, 100)),
            lambda _: buf.checkpoint_async().result(),
            learn,
        )
        numbers = [checkpoint.number for checkpoint in buf.checkpoints]
    assert numbers == list(range(1, len(numbers) + 1))
    for number in numbers:
        with rdb.open(tmp_path, checkpoint=number, readonly=True) as buf:
            batch = buf.get(buf.ids())
            assert_whole(batch)
            assert batch["step"].tolist() == list(range(batch.ids[0], batch.ids[0] + 64))


def test_closing_under_a_reader_gives_it_a_clear_error(tmp_path, tiny_chunks):
    buf, sampling = rdb.Buffer(64, tmp_path), threading.Event()
    for step in range(64):
        buf.add(row(step, 2000))

    def read():
        while True:
            assert_whole(buf.sample(64))
            sampling.set()

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        sampling.wait(60)
        buf.close()
        with pytest.raises(rdb.StateError, match="closed"):
            reader.result()


def test_a_reader_opens_while_the_writer_deletes_old_checkpoints(tmp_path, tiny_chunks):
    with rdb.Buffer(8, tmp_path, keep=1) as buf:

        def lap(count):
            for step in range(8 * count, 8 * count + 8):
                buf.add(row(step, 50))
            buf.checkpoint({"last": step})

        def read():
            for _ in range(40):
                with rdb.open(tmp_path, readonly=True) as reader:
                    batch = reader.get(reader.ids())
                    assert_whole(batch)
                    assert batch["step"].tolist() == [reader.meta["last"] - 7 + i for i in range(8)]

        lap(0)
        alongside(read, lambda count: lap(count + 1))


def test_saves_and_merges_beside_a_writer_are_whole(tmp_path, tiny_chunks):
    with rdb.Buffer(64, tmp_path / "source") as buf:
        for step in range(64):
            buf.add(row(step, 50))

        def copy():
            for _ in range(6):
                buf.save(tmp_path / "copy")
                for source in (buf, tmp_path / "copy"):
                    merged = rdb.Buffer(None)
                    merged.merge(source)
                    assert_whole(merged.get(merged.ids()))
                    assert [len(episode) for episode in merged.episodes()] == [64]

        alongside(copy, lambda count: buf.add(row(count + 64, 50)), lambda _: buf.checkpoint())


def test_a_loader_samples_ahead_after_the_main_thread_has_returned():
    code = """
        import threading

        def filled():
            buf = rdb.Buffer(100, seed=0)
            buf.extend(x=np.arange(100))
            return buf

        def learn(early):
            threading.main_thread().join()
            for loader in (early, filled().loader(8)):
                twin = filled()
                print(all((next(loader).ids == twin.sample(8).ids).all() for _ in range(5)))
            print(sum(thread.name == "replaydb-loader" for thread in threading.enumerate()))

        threading.Thread(target=learn, args=[filled().loader(8)]).start()
    """
    result = run_python(code)
    assert (result.stdout.split(), result.stderr) == (["True", "True", "2"], "")
