"""RLDS, from files that TensorFlow Datasets wrote."""

import io
import json
import pickle
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import replaydb as rdb
from replaydb.formats import SkippedFileWarning
from replaydb.formats._datasets.tfrecord import Example, masked_checksum, records
from tests.formats.written.reading import (
    WRITTEN,
    check_partial_downloads,
    check_refused,
    copy_of,
    endings,
    read,
)
from tests.marks import has

pytestmark = pytest.mark.filterwarnings("error::replaydb.formats.SourceWarning")


class FromNumpy2(pickle.Unpickler):
    def find_class(self, module, name):
        return super().find_class(module if has("numpy", "2") else module.replace("._core", ".core"), name)


with open(WRITTEN / "rlds.expected.pkl", "rb") as file:
    GIVEN = FromNumpy2(file).load()
TRAIN, VAL = (f"arm-{split}.tfrecord-00000-of-00001" for split in ("train", "val"))


def test_every_kind_of_feature_has_the_values_that_were_written(tmp_path):
    with read(WRITTEN / "rlds", path=tmp_path / "store") as buf:
        assert sorted(endings(buf)) == [(2, "truncated"), (4, "terminated"), (5, "terminated")]
        for episode in buf.episodes():
            k, rows = episode.attrs["episode_id"], buf.get(episode.ids)
            assert episode.partition == ("val" if k == 2 else "train")
            attrs = {"file_path": f"démo_{k}", "success": k != 1, "agent": 7, "task": f"pick up block {k}"}
            assert episode.attrs == {"episode_id": k, **attrs}
            for t, step in enumerate(GIVEN[k]):
                for name in step.keys() - {"observation"}:
                    assert_array_equal(rows[name][t], step[name])
                for name, given in step["observation"].items():
                    found = rows["observation"][name][t]
                    if name.endswith("jpeg"):
                        assert found.shape == given.shape and np.abs(found - given.astype(int)).mean() < 2
                    else:  # TensorFlow Datasets keeps only a float32's worth of a plain float64.
                        assert_array_equal(found, np.float32(given) if name == "state" else given)
        assert buf.meta["rlds"] == {"name": "arm", "version": "1.0.0"}


def test_jpeg_files_are_kept_as_they_are(tmp_path):
    files = Example(next(records(WRITTEN / "rlds" / VAL)).read())["steps/observation/jpeg"]
    with read(WRITTEN / "rlds", path=tmp_path / "store", split="val") as buf:
        assert [buf.fields[f"observation/{name}"].compress for name in ("jpeg", "png")] == ["jpeg", True]
        pixels = [np.asarray(Image.open(io.BytesIO(file)), int) for file in files]
        assert np.abs(buf.get(buf.ids())["observation"]["jpeg"] - pixels).max() <= 2
    stored = b"".join(file.read_bytes() for file in (tmp_path / "store").rglob("*") if file.is_file())
    assert all(file in stored for file in files)


def test_the_last_step_can_give_only_the_final_observation():
    buf = read(WRITTEN / "rlds" / VAL, last_step=False, standard_names=True)
    rows, given = buf.get(buf.ids()), GIVEN[2]
    assert endings(buf) == [(4, "terminated")]
    assert_array_equal(rows["action"], [step["action"] for step in given[:-1]])
    assert_array_equal(rows["next_obs"]["png"], [step["observation"]["png"] for step in given[1:]])


def test_a_partial_download_is_named_and_the_rest_can_be_read(tmp_path):
    source = copy_of("rlds", tmp_path)
    for name in (TRAIN, "features.json", "dataset_info.json"):
        check_partial_downloads(source, source / name)
    check_refused(source, "no split 'test'. Its splits are: train, val", split="test")
    first = next(records(source / TRAIN))
    (source / TRAIN).write_bytes((source / TRAIN).read_bytes()[: first.position + first.size + 4])
    (source / VAL).unlink()
    check_refused(source, r"1 of its 2 episodes.*0 of the 1 shards of 'val'.*skip_bad")
    with pytest.warns(SkippedFileWarning, match="partial"):
        assert len(read(source, skip_bad=True).episodes()) == 1
    (source / "features.json").unlink()
    check_refused(source, r"features\.json is missing")


def test_a_flipped_bit_costs_one_episode(tmp_path):
    source = copy_of("rlds", tmp_path)
    data = bytearray((source / TRAIN).read_bytes())
    data[500] ^= 1
    (source / TRAIN).write_bytes(data)
    check_refused(source, r"episode 0 of .*train.*checksum.*skip_bad")
    with pytest.warns(SkippedFileWarning, match="episode 0"):
        assert len(read(source, skip_bad=True).episodes()) == 2


def test_the_first_rows_need_only_the_first_episodes(tmp_path):
    source = copy_of("rlds", tmp_path)
    (source / VAL).write_bytes((source / VAL).read_bytes()[:-4] + b"bad!")
    assert len(read(source, rows=5)) == 5


def test_other_datasets_and_file_formats_are_refused(tmp_path):
    source = copy_of("rlds", tmp_path)
    features = json.loads((source / "features.json").read_text())
    del features["featuresDict"]["features"]["steps"]
    (source / "features.json").write_text(json.dumps(features))
    check_refused(source, "is not RLDS")
    (source / VAL).rename(source / VAL.replace("tfrecord", "array_record"))
    check_refused(source, "stored as array_record")


@pytest.mark.parametrize("module", ["google_crc32c", "google.protobuf.descriptor_pb2"])
def test_a_missing_package_is_named(module):
    code = f"import sys, replaydb; sys.modules[{module!r}] = None; replaydb.import_from(sys.argv[1])"
    said = subprocess.run(
        [sys.executable, "-c", code, WRITTEN / "rlds"], capture_output=True, text=True
    ).stderr
    assert module in said and 'pip install "replaydb[datasets]"' in said


def test_memory_does_not_grow_with_the_episodes(tmp_path):
    source = copy_of("rlds", tmp_path)
    (source / "dataset_info.json").unlink()
    example = next(records(source / VAL)).read() + b"\x7a\x80\x80\x40" + bytes(1 << 20)  # An unknown field.
    size = struct.pack("<Q", len(example))
    checksums = [struct.pack("<I", masked_checksum(own)) for own in (size, example)]
    (source / VAL).write_bytes((size + checksums[0] + example + checksums[1]) * 30)
    rdb.formats.preview_import(source / TRAIN)
    tracemalloc.start()
    rows = rdb.formats.preview_import(source / VAL).rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 150 and peak < 8 << 20
