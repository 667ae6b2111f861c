"""Damage to any file is never returned as data."""

import json
import random
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest

import replaydb as rdb
from replaydb import maintenance
from tests.buffer.support import files
from tests.store.support import SCALE, fingerprint

FIELDS = {
    "frames": rdb.Field(stack_axis=0, compress=True),
    "points": rdb.Field(shape=(None,)),
    "value": rdb.Field(mutable=True),
}


def add_rows(buf, count, chance):
    for _ in range(count):
        buf.add(
            obs=chance.random(3),
            frames=chance.integers(0, 4, (2, 12, 12), np.uint8),
            points=chance.random(chance.integers(4)),
            value=chance.random(),
            done=chance.random() < 0.3,
            partition=int(chance.integers(2)),
            priority=chance.random(),
        )


@pytest.fixture(scope="module")
def original(ram):
    """The path of a store with two checkpoints, and the fingerprint of each by its meta."""
    chance, states = np.random.default_rng(0), {}
    with rdb.Buffer(
        12, ram / "original", fields=FIELDS, sampler=rdb.Prioritized(), evict="reservoir", seed=0
    ) as buf:
        buf.track(agent=(agent := {}))
        for name in ("older", "newer"):
            agent["name"] = name
            add_rows(buf, 8, chance)
            buf.update(buf.ids()[:1], value=[7.0])
            buf.add_field(name, 0.5)
            buf.update(buf.ids()[2:4], **{name: [1.0, 2.0]})
            buf.annotate(buf.ids()[1], **{name: "attr"})
            buf.remove(buf.ids()[4])
            buf.checkpoint({"name": name})
            states[name] = fingerprint(buf)
    return ram / "original", states


@pytest.fixture
def store(original, ram):
    yield shutil.copytree(original[0], ram / "store")
    shutil.rmtree(ram / "store")


def outcome(store, states):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with rdb.open(store, readonly=True) as buf:
                name = buf.meta["name"]
                assert fingerprint(buf) == states[name]
                assert buf.track(agent=(agent := {"name": ""})) and agent == {"name": name}
        except (rdb.CorruptionError, rdb.StoreError) as error:
            assert str(store) in str(error)
            return "refused"
    assert name == "newer" or "older checkpoint 1" in str(warned[0].message)
    return name


def flips(path, count):
    """Flips one bit of a byte at a time, at every byte if the tests are scaled up."""
    data, chance = path.read_bytes(), random.Random(0)
    for at in range(len(data)) if SCALE > 1 else chance.sample(range(len(data)), min(count, len(data))):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :])
        yield at
    path.write_bytes(data)


def test_a_flipped_bit_in_any_file(store, original):
    counts = Counter()
    for name in sorted(files(store)):
        for at in flips(store / name, 40):
            counts[outcome(store, original[1])] += 1
            try:
                assert not maintenance.verify(store).ok, (name, at)
            except rdb.StoreError as error:
                assert "format version" in str(error)
    print(f"\n{counts.total()} flips: {dict(counts)}")
    assert counts.keys() == {"newer", "older", "refused"}


def test_any_file_cut_short_lengthened_zeroed_or_swapped(store, original):
    counts, before = Counter(), {name: data for name, data in files(store).items() if data}
    for name, data in before.items():
        cuts = [data[:size] for size in {0, 1, 8, len(data) // 2, len(data) - 32, len(data) - 1}]
        others = [other for other in before.values() if other != data]
        for damaged in [*cuts, data + b"\0", data + data, bytes(len(data)), *others]:
            (store / name).write_bytes(damaged)
            counts[outcome(store, original[1])] += 1
            assert not maintenance.verify(store).ok, name
        (store / name).write_bytes(data)
    print(f"\n{counts.total()} changed files: {dict(counts)}")
    assert counts.keys() == {"newer", "older", "refused"}


def test_any_file_or_folder_deleted(store, original, ram):
    counts = Counter()
    for path in sorted(store.rglob("*")):
        path.rename(ram / "aside")
        counts[outcome(store, original[1])] += 1
        (ram / "aside").rename(path)
    print(f"\n{counts.total()} deletions: {dict(counts)}")
    assert counts.keys() == {"newer", "older", "refused"}


@pytest.mark.parametrize("pattern", ["checkpoints/*.json", "checkpoints/*", "segments/*"])
def test_losing_every_checkpoint_never_looks_like_an_empty_buffer(pattern, store):
    for path in store.glob(pattern):
        path.unlink()
    before = files(store)
    with pytest.raises(rdb.CorruptionError):
        rdb.Buffer(12, store)
    assert files(store) == before


def test_compressed_blocks_are_checked_even_without_verify(ram):
    chance = np.random.default_rng(0)
    frames = chance.integers(0, 16, (24, 2, 24, 24), np.uint8)
    with rdb.Buffer(None, ram / "packed", fields={"frames": FIELDS["frames"]}) as buf:
        buf.extend(frames=frames)
    (segment,) = (ram / "packed/segments").iterdir()
    counts = Counter()
    for _ in flips(segment, 300):
        stage = "on opening"
        try:
            with rdb.open(ram / "packed", readonly=True, verify=False) as buf:
                stage = "on reading"
                assert np.array_equal(buf.get(buf.ids())["frames"], frames)
                stage = "harmless"
        except rdb.CorruptionError:
            pass
        counts[stage] += 1
    print(f"\n{counts.total()} flips, unverified: {dict(counts)}")
    assert counts["on reading"] > counts.total() / 2


def test_a_writer_that_falls_back_destroys_nothing_and_goes_on(store, original):
    (store / "checkpoints/000000002.json").write_bytes(b"")
    before = files(store)
    with pytest.warns(RuntimeWarning, match="older checkpoint 1"):
        rdb.Buffer(12, store).close()
    assert files(store) == before
    with pytest.warns(RuntimeWarning), rdb.Buffer(12, store) as buf:
        assert buf.checkpoint({"name": "older"}).number == 3
    with rdb.open(store) as buf:
        assert fingerprint(buf) == original[1]["older"]


@pytest.mark.parametrize("name", ["replaydb.json", "checkpoints/000000002.json"])
@pytest.mark.parametrize("readonly", [True, False])
def test_a_newer_format_is_neither_read_nor_changed(name, readonly, store):
    (store / name).write_text(json.dumps({"format": 3, "anything": "else"}))
    before = files(store)
    with pytest.raises(rdb.StoreError, match=r"format version 3.*upgrade replaydb"):
        rdb.open(store, readonly=readonly)
    assert files(store) == before
