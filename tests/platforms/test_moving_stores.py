"""A store from any platform gives the same rows here, and the same next batches.

`make platforms` gives the folder with each platform's stores in REPLAYDB_TEST_STORES. Without it, the stores
are written here.
"""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from replaydb import maintenance
from tests.platforms import stores
from tests.platforms.killing import assert_goes_on_as_if_never_killed

FOLDER = os.environ.get("REPLAYDB_TEST_STORES")
WRITERS = sorted(os.listdir(FOLDER)) if FOLDER else ["this platform"]


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    if FOLDER:
        return Path(FOLDER, request.param)
    stores.write_all(folder := tmp_path_factory.mktemp("stores") / "here")
    return folder


def recorded(store):
    return json.loads(store.with_suffix(".json").read_text())


@functools.cache
def record_made_here(name):
    with tempfile.TemporaryDirectory() as folder:
        write, _ = stores.STORES[name]
        write(store := Path(folder, name))
        return stores.record_of(store)


def assert_agree(found, expected):
    assert found["exact"] or found["pixels"]
    assert {name: list(part) for name, part in found.items()} == {n: list(p) for n, p in expected.items()}
    assert [name for name, value in found["exact"].items() if value != expected["exact"][name]] == []
    for name, values in found["chances"].items():
        tolerance = 2.5e-7 if name.endswith("weights") else 1e-12  # Weights are float32.
        np.testing.assert_allclose(values, expected["chances"][name], rtol=tolerance, err_msg=name)
    for name, values in found["pixels"].items():
        np.testing.assert_allclose(values, expected["pixels"][name], rtol=0, atol=3, err_msg=name)


@pytest.mark.parametrize("name", stores.STORES)
def test_it_gives_what_it_gave_there(written, name):
    if name == "cameras" and not (stores.HAS_CODECS and (written / name).exists()):
        pytest.skip("the video extra is missing, here or where the stores were written")
    assert maintenance.verify(written / name).ok
    assert_agree(stores.record_of(written / name), recorded(written / name))


@pytest.mark.parametrize("name", ["every-field", "curated", "steps"])
def test_the_same_program_and_seed_give_the_same_here(written, name):
    assert_agree(record_made_here(name), recorded(written / name))


def test_a_run_that_was_killed_there_goes_on_here(written, tmp_path):
    assert assert_goes_on_as_if_never_killed(shutil.copytree(written / "killed", tmp_path / "store")) >= 3
