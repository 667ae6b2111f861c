"""Every stored folder of the five original buffers imports exactly."""

import json
import random

import numpy as np
import pytest

import replaydb as rdb
from replaydb.formats import SkippedFileWarning
from tests.formats.legacy_cases import (
    CASES,
    all_rows,
    assert_same,
    contents,
    copy_case,
    counters,
    expected,
    import_recording,
    stamp,
)

pytestmark = pytest.mark.filterwarnings("ignore::replaydb.formats.SourceWarning")


def check_rows(buffer, case):
    facts, arrays = expected(case)
    assert len(buffer) == facts["rows"]
    if "rows_per_env" in facts:
        assert buffer.partitions == {int(env): rows for env, rows in facts["rows_per_env"].items() if rows}
    names = set()
    for key, wanted in arrays.items():
        env, key = key.split(".", 1) if "rows_per_env" in facts else (None, key)
        name, _, row = key.partition(".")
        column = all_rows(buffer, env and int(env.removeprefix("env")))[name]
        assert row or isinstance(column, np.ndarray)
        assert_same(column[int(row)] if row else column, wanted)
        names.add(name)
    if "info" in facts:
        infos = all_rows(buffer)["info"]
        assert json.loads(json.dumps(infos, default=lambda value: value.tolist())) == facts["info"]
        names.add("info")
    assert set(buffer.fields) == names


def test_all_cases_are_present():
    assert len(CASES) == 43


@pytest.mark.parametrize("case", CASES)
def test_imports_exactly(case, tmp_path):
    facts, _ = expected(case)
    source = copy_case(case, tmp_path / "data")
    before = contents(source)
    name = facts["name"] if case.endswith("two-names") else None

    buffer, warned = import_recording(source, name=name)

    check_rows(buffer, case)
    skipped = [str(w).partition(" was skipped")[0] for w in warned if isinstance(w, SkippedFileWarning)]
    assert sorted(skipped) == [str(source / path) for path in facts["skipped"]]
    doubtful = ("appended", "exactly-full", "early-chunks-deleted", "truncated-chunk")
    assert (len(warned) > len(skipped)) == case.endswith(doubtful)
    rdb.import_from(source, tmp_path / "store", format=case.split("/")[0], name=name).close()
    with rdb.open(tmp_path / "store", readonly=True) as stored:
        check_rows(stored, case)
    assert contents(source) == before


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.startswith(("mtrl", "hdf5")) and not expected(c)[0]["needs_mtime"]]
)
def test_times_left_by_a_quick_copy_are_not_believed(case, tmp_path):
    source = copy_case(case, tmp_path / "data")
    files = sorted(path for path in source.rglob("*") if path.is_file())
    for order in (files, files[::-1], random.Random(0).sample(files, len(files))):
        stamp(source, order, seconds_apart=0.004)
        check_rows(rdb.import_from(source), case)


@pytest.mark.parametrize("case", ["mtrl/wrapped", "mtrl/overlapping-chunks", "hdf5-items/wrapped"])
def test_times_left_by_a_slow_copy_are_not_believed(case, tmp_path):
    source = copy_case(case, tmp_path / "data")
    if "hdf5" in case:
        stamp(
            source, ["scalar_data.pkl", *(f"tensor_data/tensor_data-{slot}.hdf5" for slot in (2, 0, 4, 1, 3))]
        )
    else:
        stamp(source, sorted(path.name for path in source.iterdir()))
    buffer, warned = import_recording(source)
    check_rows(buffer, case)
    assert "look like a copy's" in str(warned[0])


@pytest.mark.parametrize("case", ["mtrl/ambiguous-overlap", "mtrl/reused-names"])
def test_names_that_are_not_enough_give_a_warning(case, tmp_path):
    source = copy_case(case, tmp_path / "data")
    stamp(source, list(source.iterdir()), seconds_apart=0)
    buffer, warned = import_recording(source)
    assert len(buffer) == expected(case)[0]["rows"]
    assert "more than one order" in str(warned[0])


@pytest.mark.parametrize(
    "case",
    [
        "hdf5-items/crash-torn-item",
        "mtrl/missed-lap",
        "mtrl/resumed",
        "mtrl/truncated-chunk",
        "mtrl/overlapping-chunks",
        "multi-agent-npz/appended",
        "multi-agent-npz/wrapped",
        "multi-env-pickle/env-ids",
    ],
)
def test_windows_join_only_steps_that_followed_each_other(case, tmp_path):
    buffer = rdb.import_from(copy_case(case, tmp_path / "data"))
    rewards = buffer.sample(500, view=rdb.Window(2, cross_episodes=True))["reward"].reshape(500, 2, -1)
    present = set(counters(buffer))
    pairs = set(map(tuple, rewards[:, :, 0].astype(int).tolist()))
    assert pairs == {(counter, counter + 1) for counter in present if counter + 1 in present}


def test_rows_without_an_init_state_get_none(tmp_path):
    buffer = rdb.import_from(copy_case("replay-memory/mixed-rows", tmp_path / "data"))
    assert [state is None for state in all_rows(buffer)["init_state"]] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("case", "capacity", "partition_capacity"),
    [
        ("hdf5-items/part-filled", 8, None),
        ("mtrl/wrapped", None, None),
        ("multi-agent-npz/part-filled", 12, None),
        ("multi-agent-npz/appended", 11, None),
        ("multi-env-pickle/wrapped", None, 5),
        ("replay-memory/wrapped", 6, None),
        ("replay-memory/mixed-rows", None, None),
    ],
)
def test_keeps_the_writers_capacity_where_the_files_give_it(case, capacity, partition_capacity, tmp_path):
    buffer = rdb.import_from(copy_case(case, tmp_path / "data"))
    assert (buffer.capacity, buffer.partition_capacity) == (capacity, partition_capacity)
