"""A mirror never deletes what it alone has, and still follows `keep` and `unpin`."""

import json
import shutil

import pytest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.format import manifest
from tests.buffer.support import files
from tests.store.support import assert_tidy, assert_whole, grow, kept, meta_file, refuse

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def root(ram, quick_retries):
    """Has the store "a" and its mirror "m", which keep checkpoints 1 (pinned), 3 and 4."""
    with rdb.Buffer(100, ram / "test/a", mirror=ram / "test/m", keep=2) as buf:
        for number in range(1, 5):
            grow(buf, 100, pin=number == 1)
    yield ram / "test"
    shutil.rmtree(ram / "test")


def go_on(root, checkpoints, path="a", mirror="m", **options):
    with rdb.Buffer(100, root / path, mirror=mirror and root / mirror, **options) as buf:
        for _ in range(checkpoints):
            grow(buf, 100)


def assert_opens(location, number):
    with rdb.open(location, checkpoint=number, readonly=True) as buf:
        assert buf.meta == {"added": 100 * number}
        assert_whole(buf)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


LOSSES = {
    "manifest lost": lambda store: (store / "checkpoints/000000001.json").unlink(),
    "manifest damaged": lambda store: flip(store / "checkpoints/000000001.json"),
    "file lost": lambda store: meta_file(store, 1).unlink(),
    "file cut short": lambda store: meta_file(store, 1).write_bytes(b"RDB"),
    "folder of manifests lost": lambda store: shutil.rmtree(store / "checkpoints"),
    "folder of segments lost": lambda store: shutil.rmtree(store / "segments"),
    "all lost": shutil.rmtree,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_the_store_has_lost_comes_back_from_the_mirror(loss, root):
    LOSSES[loss](root / "a")
    go_on(root, 3)
    for side in "am":
        assert kept(root / side) == {1: True, 6: False, 7: False}
        assert_opens(root / side, 1)
    with rdb.Buffer(100, root / "a", mirror=root / "m") as buf:
        buf.unpin(1)
    assert kept(root / "m") == {6: False, 7: False}
    assert_tidy(files(root / "m"))


@pytest.mark.parametrize("loss", ["manifest lost", "manifest damaged", "file lost"])
def test_a_loss_that_the_store_has_since_cleaned_up_after_is_not_taken_for_unpinning(loss, root):
    LOSSES[loss](root / "a")
    go_on(root, 3, mirror=None)
    go_on(root, 1)
    assert kept(root / "m") == {1: True, 7: False, 8: False}
    assert_opens(root / "m", 1)


@pytest.mark.parametrize("pattern", ["checkpoints/*", "segments/*", "*/*"])
def test_a_purge_under_the_writer_leaves_the_mirror_whole_and_working(pattern, root):
    with rdb.Buffer(100, root / "a", mirror=root / "m") as buf:
        buf.wait_for_mirror()
        for path in list((root / "a").glob(pattern)):
            path.unlink()
        for _ in range(2):
            grow(buf, 100)
            buf.wait_for_mirror()
    assert maintenance.verify(root / "m").checkpoints == dict.fromkeys([1, 5, 6])
    assert_tidy(files(root / "m"))


@pytest.mark.parametrize("number", [None, 1])
def test_changed_bytes_are_mended_instead_of_rolling_the_run_back(number, root):
    flip(meta_file(root / "a", number or 4))
    with rdb.open(root / "a", mirror=root / "m", checkpoint=number) as buf:
        assert buf.meta == {"added": 100 * (number or 4)}
    assert maintenance.verify(root / "a").ok


def test_a_pin_that_cannot_be_brought_back_stays_on_the_mirror(root, flaky):
    LOSSES["manifest lost"](root / "a")
    flaky.hook(lambda operation, path: operation == "get" and refuse(operation, path))
    shutil.copytree(root / "m", flaky.folder)
    go_on(root, 0, mirror=None)
    with pytest.warns(RuntimeWarning, match="without the files that it has lost"):
        buf = rdb.Buffer(100, root / "a", mirror=flaky.url)
    with buf:
        grow(buf, 100)
    assert kept(flaky.folder) == {1: True, 4: False, 5: False}
    assert_opens(flaky.folder, 1)


@pytest.mark.parametrize("later_checkpoints", [0, 3])
def test_unpinning_without_the_mirror_reaches_it_later(later_checkpoints, root):
    with rdb.open(root / "a") as buf:
        buf.unpin(1)
    go_on(root, later_checkpoints, mirror=None)
    go_on(root, 0)
    last = 4 + later_checkpoints
    assert kept(root / "a") == kept(root / "m") == {last - 1: False, last: False}
    assert_tidy(files(root / "m"))


def test_an_old_copy_does_not_bring_back_what_another_machine_unpinned(root):
    with rdb.Buffer(100, root / "b", mirror=root / "m") as buf:
        buf.unpin(1)
    go_on(root, 1)
    assert kept(root / "a") == kept(root / "m") == {4: False, 5: False}


def test_a_smaller_keep_and_a_rollback_on_a_new_machine_spare_the_pin(root):
    with rdb.Buffer(100, root / "b", mirror=root / "m", checkpoint=3, keep=1) as buf:
        grow(buf, 1)
    assert kept(root / "m") == {1: True, 5: False}
    assert_opens(root / "m", 1)
    assert_tidy(files(root / "m"))


def test_a_checkpoint_that_neither_side_has_whole_does_not_push_out_an_intact_one(root):
    for side in "am":
        meta_file(root / side, 4).unlink()
    with pytest.warns(RuntimeWarning, match="older checkpoint 3"):
        go_on(root, 1)
    assert_opens(root / "m", 3)
    go_on(root, 1)
    assert maintenance.verify(root / "m").checkpoints == dict.fromkeys([1, 5, 6])
    assert_tidy(files(root / "m"))


@pytest.mark.parametrize("loss", ["manifest lost", "manifest damaged", "file lost", "file cut short"])
def test_what_the_mirror_has_lost_is_sent_again(loss, root):
    LOSSES[loss](root / "m")
    go_on(root, 1)
    assert maintenance.verify(root / "m").checkpoints == dict.fromkeys([1, 4, 5])


def test_manifests_that_do_not_say_what_was_unpinned_unpin_nothing(root):
    for path in root.glob("*/checkpoints/*.json"):
        found = manifest.read(path, manifest.Manifest)
        found.released = []
        path.write_bytes(manifest.encode(found))
        assert "released" not in json.loads(path.read_bytes())["body"]
    LOSSES["manifest lost"](root / "a")
    go_on(root, 1, mirror=None)
    go_on(root, 1)
    assert kept(root / "m") == {1: True, 5: False, 6: False}


def test_the_record_of_unpinning_follows_the_pins_that_are_held(root):
    with rdb.open(root / "a") as buf:
        for _ in range(20):
            buf.unpin(grow(buf, 1, pin=True).number)
    newest = manifest.read(root / "a/checkpoints/000000024.json", manifest.Manifest)
    assert newest.released == [(2, 24)]
