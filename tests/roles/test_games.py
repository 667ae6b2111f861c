"""Agents that end, leave, join and respawn, against returns worked out one step at a time."""

import os
import pickle

import numpy as np
import pytest

import replaydb as rdb
from tests.roles.games import STYLES, Dicts, Ragged, assert_true

SEEDS = range(int(os.environ.get("REPLAYDB_TEST_SCALE", "1")))


@pytest.fixture(params=STYLES, ids=lambda style: style.__name__)
def style(request):
    return request.param()


def games(style):
    for seed in SEEDS:
        turns = style.turns(seed)
        yield seed, turns, list(style.rows(turns))


def filled(style, rows, capacity=None, **options):
    buf = rdb.Buffer(capacity, seed=0, **style.options(), **options)
    for row in rows:
        buf.add(row)
    return buf


def stacked(style, rows):
    def stack(values):
        if isinstance(style, Dicts | Ragged):
            return values
        return (
            {key: stack([v[key] for v in values]) for key in values[0]}
            if type(values[0]) is dict
            else np.array(values)
        )

    return {name: stack([row[name] for row in rows]) for name in rows[0]}


def test_rows_added_one_by_one(style):
    for _, turns, rows in games(style):
        buf = filled(style, rows)
        assert_true(buf, style, turns)
        assert buf.stats()["cuts"] == 0


def test_rows_added_in_blocks(style):
    for seed, turns, rows in games(style):
        buf, size = rdb.Buffer(None, **style.options()), 2 + 3 * seed
        for start in range(0, len(rows), size):
            buf.extend(stacked(style, rows[start : start + size]))
        assert_true(buf, style, turns)


def test_two_streams_in_turn(style):
    turns = [style.turns(0), [turn._replace(episode=turn.episode + 100) for turn in style.turns(1)]]
    rows, ids, buf = [list(style.rows(own)) for own in turns], [[], []], filled(style, [])
    for at in range(max(map(len, rows))):
        for stream in (0, 1):
            ids[stream] += [buf.add(row, stream=stream) for row in rows[stream][at : at + 1]]
    assert_true(buf, style, turns[0] + turns[1], ids[0] + ids[1])


def test_reopening_or_pickling_after_any_row_changes_nothing(style, tmp_path):
    for seed, turns, rows in games(style):
        buf = filled(style, [])
        for row in rows:
            buf.add(row)
            buf = pickle.loads(pickle.dumps(buf))
        assert_true(buf, style, turns)
        for part in (rows[:2], rows[2:7], rows[7:]):
            filled(style, part, path=tmp_path / str(seed)).close()
        assert_true(rdb.open(tmp_path / str(seed), readonly=True), style, turns)


@pytest.mark.parametrize(
    "options",
    [{}, {"evict": "reservoir"}, {"evict": "lowest_priority"}, {"evict_by": "episode"}],
    ids=["oldest", "reservoir", "priority", "episode"],
)
def test_with_each_eviction(style, options):
    for seed, turns, rows in games(style):
        buf, rng = filled(style, [], 12, **options), np.random.default_rng(seed)
        for count, row in enumerate(rows, 1):
            buf.add(row, priority=rng.random() if "lowest_priority" in options.values() else None)
            if count in (14, len(rows)):
                assert_true(buf, style, turns[:count])


def test_with_removed_rows(style):
    for seed, turns, rows in games(style):
        buf, rng = filled(style, rows[:-3]), np.random.default_rng(seed)
        for _ in range(2):  # The second time, the survivors are moved.
            assert_true(buf, style, turns[:-3])
            buf.remove(rng.choice(buf.ids(), len(buf) // 2, replace=False))
        for row in rows[-3:]:
            buf.add(row)
        assert_true(buf, style, turns)


def test_an_exported_file_imports_as_it_was(style, tmp_path):
    for seed, turns, rows in games(style):
        rdb.export_to(filled(style, rows), tmp_path / f"{seed}.npz")
        assert_true(rdb.import_from(tmp_path / f"{seed}.npz"), style, turns)


def test_copies_know_which_agents_each_row_has(style, tmp_path):
    for seed, turns, rows in games(style):
        buf, merged = filled(style, rows), rdb.Buffer(None)
        merged.merge(buf)
        assert_true(merged, style, turns)
        assert merged.roles == buf.roles
        buf.select(buf.ids()).save(tmp_path / str(seed))
        assert_true(rdb.open(tmp_path / str(seed), readonly=True), style, turns)

        first = next(at for at, turn in enumerate(turns) if turn.is_last) + 1
        merged = filled(style, rows[:first])
        merged.merge(filled(style, rows[first:]))
        assert_true(merged, style, turns)
