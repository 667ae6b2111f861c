"""Origins, attrs, added fields and tracked state through mirrors, compaction, damage and repair."""

import shutil
from collections import Counter

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.format import logs
from replaydb._store.format.segment import Segment
from tests.buffer.support import TINY, disk_bytes, files, tuned
from tests.store.curating import Run, assert_rows_are_true, open_buffer
from tests.store.support import SCALE, assert_tidy, remote_files


@pytest.mark.parametrize("options", [{}, {"evict": "lowest_priority", "evict_by": "episode"}], ids=str)
def test_a_run_resumes_exactly_from_its_mirror(options, flaky, ram):
    twin = Run(open_buffer(**options))
    for rounds in (1, 3, 7):
        with open_buffer(ram / "local", mirror=flaky.url, **options) as buf:
            run = Run(buf)
            assert run.state() == twin.state()
            while run.progress["rounds"] < rounds:
                run.play()
                buf.checkpoint()
            assert run.state() == twin.play_to(rounds).state()
            buf.wait_for_mirror()
        shutil.rmtree(ram / "local")
    assert maintenance.verify(flaky.url).ok
    assert_tidy(remote_files(flaky.url))


def test_compaction_keeps_a_long_run_small_and_exact(ram):
    twin, sizes = Run(open_buffer()), []
    with tuned(TINY):
        for _ in range(6):
            with open_buffer(ram / "long", keep=1) as buf:
                run = Run(buf)
                assert run.state() == twin.state()
                for _ in range(15):
                    twin.play(), run.play(), buf.checkpoint()
            sizes.append(disk_bytes(ram / "long"))
            assert_tidy(files(ram / "long"))
    assert_rows_are_true(twin.buf)
    assert max(sizes[3:]) < 1.5 * max(sizes[:3])


@pytest.fixture(scope="module")
def original(ram):
    """A store with one checkpoint, whose journals have several pieces; and its twin."""
    with open_buffer(ram / "original", 400, keep=1) as buf:
        run = Run(buf, 200)
        for _ in range(5):
            run.play()
            buf.checkpoint()
    return ram / "original", Run(open_buffer(None, 400), 200).play_to(5)


def by_step(buf):
    rows = buf.get(buf.ids())
    return dict(
        zip(
            rows["obs"].tolist(),
            zip(rows["score"], rows.attrs.get("seen", rows["score"] * 0), strict=True),
            strict=True,
        )
    )


def test_repair_copies_an_intact_store_whole(original, tmp_path):
    report, twin = maintenance.repair(original[0], tmp_path / "new"), original[1]
    assert (report.rows_kept, report.rows_lost, report.notes) == (len(twin.buf), 0, [])
    with rdb.open(tmp_path / "new") as buf:
        assert Run(buf).state()[1:] == twin.state()[1:]
        assert (buf.evict, buf.fields, by_step(buf)) == ("reservoir", twin.buf.fields, by_step(twin.buf))
        assert np.array_equal(buf.step_numbers(buf.ids()), twin.buf.step_numbers(twin.buf.ids()))
        assert [(len(e), e.complete) for e in buf.episodes()] == [
            (len(e), e.complete) for e in twin.buf.episodes()
        ]


def test_repair_invents_nothing_whichever_piece_is_damaged(original, ram):
    store, rng, held = (
        shutil.copytree(original[0], ram / "store"),
        np.random.default_rng(0),
        by_step(original[1].buf),
    )
    noted, kinds = Counter(), set()
    for path in sorted(store.glob("segments/*")):
        data = path.read_bytes()
        for piece in Segment.read(path).pieces * SCALE:
            at = piece.offset + rng.integers(piece.end - piece.start)
            path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
            notes = " ".join(maintenance.repair(store, ram / "new").notes)
            with rdb.open(ram / "new", readonly=True) as buf:
                assert_rows_are_true(buf)
                for step, (score, seen) in by_step(buf).items() if len(buf) else ():
                    assert step in held or "removed ones may be back" in notes
                    assert step not in held or score == held[step][0] or "mutable values" in notes
                    assert step not in held or seen == held[step][1] or "attrs" in notes
                assert len(buf) >= len(held) or "lost" in notes
            shutil.rmtree(ram / "new")
            noted.update(word for word in ("origins", "attrs", "mutable") if word in notes)
            kinds.add(piece.log)
        path.write_bytes(data)
    assert noted.keys() == {"origins", "attrs", "mutable"}
    assert kinds >= {logs.ORIGINS, logs.ATTRS, logs.META, logs.log_number(1, logs.MUTABLE)}
