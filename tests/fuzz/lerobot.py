"""Damages one file of a LeRobot dataset, and imports it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import replaydb as rdb
from tests.formats.lerobot.samples import unpacked
from tests.fuzz.mutations import mutate_tree, mutated


def _change_a_column(rng, path):
    """The file stays valid Parquet."""
    table = pq.read_table(path)
    name = rng.choice([name for name in table.column_names if not name.startswith("stats/")])
    place, values = table.column_names.index(name), table[name].to_pylist()
    if rng.random() < 0.1:
        return pq.write_table(table.remove_column(place), path)
    if isinstance(values[0], dict) and rng.random() < 0.8:
        row = rng.choice(values)
        row["bytes"] = mutated(rng, row["bytes"], resize=True)
    else:
        mutate_tree(rng, values)
    if rng.random() < 0.3 and values:
        values = [rng.choice([None, "", 0.5, True, -1, [], [[1]], b"", float("nan"), {"a": 1}])] * len(values)
    try:
        column = pa.array(values[: len(table)])
    except (pa.ArrowException, OverflowError, TypeError):
        return None
    if not (pa.types.is_struct(column.type) and not column.type.num_fields):
        pq.write_table(table[: len(column)].set_column(place, name, column), path)


def _change_json(rng, path):
    is_lines = path.suffix == ".jsonl"
    tree = [json.loads(text) for text in (path.read_text().splitlines() if is_lines else [path.read_text()])]
    mutate_tree(rng, tree)
    path.write_text("\n".join(map(json.dumps, tree)))


def fuzz_lerobot(rng, seed_store, scratch):
    root = unpacked(rng.choice(["v2", "v3"]), scratch)
    path = rng.choice(sorted(path for path in root.rglob("*") if path.is_file() and "stats" not in path.name))
    if path.suffix == ".mp4" or rng.random() < 0.3:
        path.write_bytes(mutated(rng, path.read_bytes(), resize=rng.random() < 0.3))
    else:
        (_change_a_column if path.suffix == ".parquet" else _change_json)(rng, path)
    buf = rdb.import_from(root, skip_bad=rng.random() < 0.5, quiet=True)
    try:
        buf.get(buf.ids())
    except rdb.ReplayError as error:
        raise AssertionError("what was imported cannot be read") from error
    rdb.export_to(buf, scratch / "out", format=rng.choice(["lerobot", "robomimic"]))
