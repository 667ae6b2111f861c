"""Each case damages a valid input and uses it. Only a clear error is an acceptable failure.

Most cases put the checksums right again, as a hostile file would, so that the damage reaches the parsers.
"""

import collections
import contextlib
import faulthandler
import io
import json
import logging
import pickle
import random
import shutil
import struct
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

import replaydb as rdb
from replaydb import maintenance
from replaydb._older_python import add_note
from replaydb._store.format import logs, objects
from replaydb._store.format.segment import Content, Segment
from replaydb.compat import _queue
from replaydb.formats._pickles import unpickle
from tests import every_field
from tests.formats.data_objects import OBJECTS
from tests.fuzz.datasets import fuzz_datasets
from tests.fuzz.lerobot import fuzz_lerobot
from tests.fuzz.mutations import EDGES, mutate_tree, mutated
from tests.fuzz.shapes import fuzz_shapes

LEGACY = sorted(Path(__file__).parents[1].glob("formats/**/expected.json"))
LAST_CASE = Path(__file__).parents[2] / "build" / "fuzz" / "last-case"  # For when the process dies.
HANG_SECONDS = 120
MEMORY_BYTES = 256 << 20


def draw_somehow(rng, buf, fields):
    """Any view with any sampler."""

    def steps():
        return rng.choice([1, 2, 3, 9, 70, 2**40])

    offsets = [rng.choice([-1, 0, 1]) * steps() for _ in range(rng.randint(1, 6))]
    shape = rng.choice(
        [
            rdb.Window(
                rng.randint(1, 9), stride=steps(), before=rng.randint(0, 9), cross_episodes=rng.random() < 0.5
            ),
            rdb.Window(rng.randint(1, 40), pad=rng.choice([True, "edge"])),
            rdb.Offsets({fields[0]: offsets}, pad=rng.choice([None, "edge", "zero"])),
            rdb.Episodes(rng.choice([None, 3])),
        ]
    )
    samplers = [
        rdb.Uniform(),
        rdb.Recent(steps()),
        rdb.Recent(half_life=steps()),
        rdb.ByEpisode(),
        rdb.Queue(),
    ]
    samplers += [rdb.Ranked(), rdb.Prioritized(rng.choice([0.6, 2]))] * (buf.sampler is not None)
    samplers.append(rdb.Mixture(dict.fromkeys(rng.sample(samplers, 3), 1)))
    batch = buf.sample(
        rng.choice([1, 5, 40]),
        view=rng.choice([None, shape, shape, [shape, rdb.NStep(steps(), 0.5)]]),
        sampler=rng.choice(samplers),
        mix=rng.choice([None, None, "equal"]),
        replace=rng.random() < 0.8,
        fields=fields,
    )
    buf.steps(batch.ids, offsets), buf.steps(batch.ids, np.resize(offsets, (len(batch.ids), 2)))
    buf.step_numbers(batch.ids)


def exercise(rng, store, scratch):
    """Everything that reads a store. One refusal must not spare the rest."""
    damage = None
    if rng.random() < 0.3:
        with contextlib.suppress(rdb.ReplayError):
            maintenance.verify(store)
            maintenance.repair(store, scratch / "repaired")
    buf = rdb.open(store, verify=rng.random() < 0.5)
    try:
        calls = [
            *(lambda name=name: buf.get(buf.ids(), fields=[name]) for name in buf.fields),
            lambda: buf.sample(8, fields=["cloud"]).padded(),
            lambda: buf.sample(8, view=rdb.Window(3), mix="equal", fields=["i"]),
            lambda: buf.sample(8, view=rdb.NStep(3, 0.5), replace=False, fields=["reward", "next_obs/game"]),
            lambda: (buf.episodes(), buf.stats(), repr(buf), buf.meta),
            lambda: [buf.add(every_field.row(i), **every_field.placement(i)[0]) for i in range(90, 102)],
            lambda: buf.sample(8, view=rdb.Window(2, pad=True)),
            *[lambda: draw_somehow(rng, buf, ["i"])] * 6,
            lambda: buf.checkpoint(),
            lambda: buf.resize(12),
        ]
        for call in calls:
            try:
                call()
            except rdb.CorruptionError as error:
                damage = error
            except (rdb.ReplayError, KeyError):  # An id or a field that the damaged store no longer has.
                pass
        assert buf.stats()["memory_bytes"] < MEMORY_BYTES
    finally:
        buf.close(save=False)
    if damage:
        raise damage


def only_newest(seed_store, scratch):
    """A copy with no older checkpoint to fall back on, and its manifest."""
    store = Path(shutil.copytree(seed_store, scratch / "store"))
    *older, newest = sorted(store.glob("checkpoints/*.json"))
    for path in older:
        path.unlink()
    return store, newest


def fuzz_manifest(rng, seed_store, scratch):
    store, path = only_newest(seed_store, scratch)
    if rng.random() < 0.1:
        path.write_bytes(mutated(rng, path.read_bytes(), resize=True))
    else:
        body = json.loads(path.read_bytes())["body"]
        for _ in range(rng.choice([1, 1, 2])):
            mutate_tree(
                rng, body["state"] if isinstance(body.get("state"), dict) and rng.random() < 0.8 else body
            )
        text = json.dumps(body)
        path.write_text(
            f'{{"format":1,"checksum":"{xxh3_64_hexdigest(b"1" + text.encode())}","body":{text}}}'
        )
    exercise(rng, store, scratch)


def rewrite(rng, store, change):
    """Writes a segment again, with valid checksums, after `change` has had its pieces."""
    path = rng.choice(sorted(store.glob("segments/*.seg")))
    old = Segment.read(path)
    pieces = [[piece.log, piece.start, bytes(memoryview(old.region(piece)))] for piece in old.pieces]
    change(pieces)
    path.unlink()
    new = Segment(path)
    new.append([Content(log, start, [memoryview(data)]) for log, start, data in pieces])
    new.finish()


def fuzz_segment(rng, seed_store, scratch):
    store, _ = only_newest(seed_store, scratch)

    def change(pieces):
        piece = rng.choice(pieces)
        if rng.random() < 0.2:
            which = rng.randrange(2)
            piece[which] = max(rng.choice([piece[which] + 1, piece[which] - 8, rng.choice(EDGES)]), 0)
        else:
            piece[2] = mutated(rng, piece[2], resize=rng.random() < 0.1)

    if rng.random() < 0.2:
        path = rng.choice(sorted(store.glob("segments/*.seg")))
        data = path.read_bytes()
        head = rng.choice([400, len(data)])
        path.write_bytes(mutated(rng, data[:head], resize=True) + data[head:])
    else:
        rewrite(rng, store, change)
    exercise(rng, store, scratch)


def fuzz_codec(rng, seed_store, scratch):
    """Aims at the heap's blobs, half the time at their headers."""
    store, _ = only_newest(seed_store, scratch)

    def change(pieces):
        for piece in (piece for piece in pieces if piece[0] % 8 == logs.HEAP):
            data, at = bytearray(piece[2]), 0
            while at < len(data):
                size = 8 + struct.unpack_from("<I", data, at)[0]
                if rng.random() < 0.02:
                    reach = rng.choice([8, 8, 20, size])
                    data[at : at + reach] = mutated(rng, data[at : at + reach], resize=False)
                at += size + -size % 8
            piece[2] = bytes(data)

    rewrite(rng, store, change)
    exercise(rng, store, scratch)


def fuzz_object(rng, seed_store, scratch):
    valid = objects.encode([every_field.META, every_field.row(5)["info"], 1j], "seed")
    for _ in range(200):
        with contextlib.suppress(rdb.CorruptionError):
            objects.decode(mutated(rng, valid, resize=True))


def fuzz_legacy(rng, seed_store, scratch):
    source = Path(shutil.copytree(rng.choice(LEGACY).parent / "data", scratch / "source"))
    path = rng.choice(sorted(path for path in source.rglob("*") if path.is_file()))
    if zipfile.is_zipfile(path) and rng.random() < 0.7:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        largest = max(members, key=lambda name: len(members[name]))
        members[largest] = mutated(rng, members[largest], resize=True)
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    else:
        path.write_bytes(mutated(rng, path.read_bytes(), resize=True))
    with rdb.import_from(source, quiet=True) as buf:
        buf.get(buf.ids())


def fuzz_pickle(rng, seed_store, scratch):
    """As the drop-ins use an old file: objects are admitted, and rows are queued, copied and stacked."""
    shape = rng.choice([(), (3,), (0, 2), (2, 3), (2, 1, 2), (600,)])
    dtype = rng.choice(["?", "u1", "f4", "f8", ">f8", "c16", "m8[s]", "U2"])
    rows = [[np.ones(shape, dtype), np.float32(i), {"info": rng.choice(OBJECTS)}] for i in range(4)]
    valid = pickle.dumps(rows, rng.choice([2, 4, 4, 5]))
    for _ in range(200):
        data = mutated(rng, valid, resize=True)
        try:
            rows = unpickle.load(io.BytesIO(data), len(data), "the case", instances=True)
        except rdb.ReplayError:
            continue
        # They may not be rows of numbers. NumPy raises SystemError for text that is not Unicode.
        with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError, SystemError):
            queue = _queue.Queue(3)
            queue.extend(rows)
            _queue.stacked_floats(_queue.copies(queue.drawn(len(queue))), 0)


def fuzz_draws(rng, seed_store, scratch):
    """Nothing is damaged. The indexes must stay in bounds while rings fill, wrap and resize."""
    numbers, streams = np.random.default_rng(rng.getrandbits(32)), rng.choice([1, 1, 3, 50])
    buf = rdb.Buffer(rng.choice([1, 9, 64, 700]), sampler=rng.choice([None, rdb.Prioritized()]), seed=0)
    recurring = [rng.getrandbits(32) for _ in range(5)]
    for _ in range(30):
        count = rng.choice([1, 7, 64, 900])
        ids = buf.extend(
            x=numbers.random((count, 5)),
            reward=numbers.random(count),
            done=numbers.random(count) < rng.choice([0, 0.05, 0.5]),
            stream=numbers.integers(streams, size=count),
            partition=rng.choice([0, 0, 0, 1]),
        )
        if buf.sampler is not None:
            buf.update_priorities(ids, numbers.integers(4, size=count))
        if rng.random() < 0.15:
            buf.resize(rng.choice([1, 9, 64, 5000]))
        buf.end_episode(rng.randrange(4 * streams), gap=rng.random() < 0.5)
        for draw in rng.sample(recurring, 3):  # They recur, so that their indexes have to catch up.
            with contextlib.suppress(rdb.NotEnoughRows):
                draw_somehow(random.Random(draw), buf, ["x", "reward"])


TARGETS = {
    "draws": fuzz_draws,
    "manifest": fuzz_manifest,
    "segment": fuzz_segment,
    "codec": fuzz_codec,
    "object": fuzz_object,
    "legacy": fuzz_legacy,
    "pickle": fuzz_pickle,
    "lerobot": fuzz_lerobot,
    "datasets": fuzz_datasets,
    "shapes": fuzz_shapes,
}


def run_case(target, seed, seed_store):
    """Returns whether the input was refused."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            TARGETS[target](random.Random(f"{target} {seed}"), seed_store, Path(scratch))
        except rdb.ReplayError:
            return True
    return False


def main(seconds, seed, targets):
    assert LEGACY, "the legacy fixtures have moved"
    LAST_CASE.parent.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    counts, deadline = collections.Counter(), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        seed_store = Path(folder, "seed")
        every_field.write(seed_store)
        while time.monotonic() < deadline:
            for target in targets:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                LAST_CASE.write_text(f"--seed {seed} {target}\n")
                try:
                    counts[target, run_case(target, seed, seed_store)] += 1
                except BaseException as error:
                    add_note(error, f"to repeat: python -m tests.fuzz --seed {seed} {target}")
                    raise
            seed += 1
    for target in targets:
        print(
            f"{target}: {counts[target, True] + counts[target, False]} cases, {counts[target, True]} refused"
        )


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or list(TARGETS))
