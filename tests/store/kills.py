"""Kills writers of one store at random moments, and checks it after each."""

import os
import random
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections import Counter

import numpy as np

import replaydb as rdb
from replaydb import maintenance
from tests.buffer.support import tuned
from tests.store import curating
from tests.store.support import assert_whole, rows
from tests.systems import WINDOWS

SIZES = {"MAX_BLOCK_BYTES": 1 << 12, "SPILL_BYTES": 1 << 15, "MIN_SEGMENT_BYTES": 1 << 15}


def open_buffer(path):
    return rdb.Buffer(1000, path, fields={"seen": rdb.Field(mutable=True)}, sampler=rdb.Prioritized(), keep=2)


def write(path, report, seed):
    """Reports each checkpoint that has returned. At each, every row is stamped with the count so far."""
    chance = random.Random(seed)
    os.write(report, b"0\n")
    with tuned(SIZES), open_buffer(path) as buf:
        added = buf.meta.get("added", 0)
        while True:
            count = chance.randint(1, 400)
            buf.extend(rows(added, added + count), seen=np.zeros(count, np.int64))
            added += count
            buf.update(buf.ids(), seen=np.full(len(buf), added))
            buf.update_priorities(buf.ids(), float(added))
            future = buf.checkpoint_async({"added": added})
            for _ in range(chance.randint(0, 20)):
                buf.add({name: column[0] for name, column in rows(added, added + 1).items()}, seen=0)
                added += 1
            os.write(report, b"%d\n" % future.result().meta["added"])


def curate(path, report, seed):
    os.write(report, b"0\n")
    with tuned(SIZES), curating.open_buffer(path, keep=2) as buf:
        run = curating.Run(buf).play()
        while True:
            future = buf.checkpoint_async({"rounds": run.progress["rounds"]})
            run.play()
            os.write(report, b"%d\n" % future.result().meta["rounds"])


def kill_a_writer(write, path, seed, chance):
    """Returns what it had reported."""
    lines, kill = (_spawned if WINDOWS else _forked)(write, path, seed)
    with lines:
        # A quarter are killed while opening, and the rest once they are under way.
        returned = [int(lines.readline()) for _ in range(1 if seed % 4 == 3 else 2)]
        time.sleep(chance.uniform(0, 0.01 if seed % 4 == 3 else 0.05))
        kill()
        return returned + list(map(int, lines))


def _spawned(write, path, seed):
    code = f"import sys; from tests.store import kills; kills.{write.__name__}(sys.argv[1], 1, {seed})"
    writer = subprocess.Popen([sys.executable, "-c", code, str(path)], stdout=subprocess.PIPE, text=True)

    def kill():
        assert writer.poll() is None
        writer.kill()  # TerminateProcess.
        writer.wait()

    return writer.stdout, kill


def _forked(write, path, seed):
    reports, report = os.pipe()
    if (writer := os.fork()) == 0:
        try:
            write(path, report, seed)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(report)

    def kill():
        os.kill(writer, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1]) == -signal.SIGKILL

    return open(reports), kill


def kill_curators(path, kills):
    """After each, the store is a buffer that has played as many rounds and was never stopped."""
    warnings.simplefilter("error", RuntimeWarning)
    chance, twin = random.Random(0), curating.Run(curating.open_buffer())
    for seed in range(kills):
        returned = kill_a_writer(curate, path, seed, chance)
        assert maintenance.verify(path).ok
        with rdb.open(path, readonly=True) as buf:
            assert buf.meta["rounds"] >= max(twin.progress["rounds"], *returned)
            assert curating.Run(buf).state() == twin.play_to(buf.meta["rounds"]).state()
    print(f"{kills} kills in {twin.progress['rounds']} rounds")


def kill_writers(path, kills):
    warnings.simplefilter("error", RuntimeWarning)
    chance, counts, durable = random.Random(0), Counter(), 0
    open_buffer(path).close()
    for seed in range(kills):
        returned = kill_a_writer(write, path, seed, chance)
        durable = max(durable, *returned)
        assert maintenance.verify(path).ok
        with rdb.open(path, readonly=True) as buf:
            added = buf.meta["added"]
            assert added >= durable
            assert_whole(buf)
            assert set(buf.get(buf.ids())["seen"]) == set(buf.priorities(buf.ids())) == {added}
        counts["checkpoints returned"] += len(returned) - 1
        counts["opened at one that had not yet returned"] += added > durable
        durable = added
    print(f"{kills} kills: {dict(counts)}")
