"""A file that requires an unknown feature is refused by name, and never taken for damage."""

import json
import shutil

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

import replaydb as rdb
from replaydb import maintenance
from replaydb._store.format import manifest
from replaydb._store.format.manifest import Manifest
from tests.buffer.support import files
from tests.store.support import assert_whole, grow

NEWEST = "checkpoints/000000003.json"
REFUSAL = r"requires 'warp', 'weft', which this replaydb lacks: upgrade replaydb"


@pytest.fixture
def store(tmp_path, temporary):
    with rdb.Buffer(20, tmp_path / "store") as buf:
        for pin in (True, False, False):
            grow(buf, 15, pin=pin)
    return tmp_path / "store"


def require(path):
    """As a later version might write it, with a body that this one cannot decode."""
    names, body = '["warp","weft"]', '{"state":"woven"}'
    checksum = xxh3_64_hexdigest(f"2{names}{body}".encode())
    path.write_text(f'{{"format":2,"requires":{names},"checksum":"{checksum}","body":{body}}}')


def overwrite(location, _):
    with rdb.Buffer(5) as buf:
        buf.add(x=1)
        buf.save(location, overwrite=True)


USES = {
    "resume": lambda location, _: rdb.Buffer(20, location),
    "read": lambda location, _: rdb.open(location, readonly=True),
    "roll back": lambda location, _: rdb.open(location, checkpoint=2),
    "verify": lambda location, _: maintenance.verify(location),
    "repair": maintenance.repair,
    "overwrite": overwrite,
    "fetch": lambda location, other: rdb.Buffer(20, other, mirror=location),
}


@pytest.mark.parametrize("name", ["replaydb.json", "checkpoints/000000001.json", NEWEST])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_every_use_is_refused_and_changes_nothing(store, tmp_path, name, scheme):
    pytest.importorskip("fsspec")
    require(store / name)
    before = files(store)
    for what, use in USES.items():
        with pytest.raises(rdb.StoreError, match=REFUSAL) as refusal:
            use(f"{scheme}{store}", tmp_path / "other")
        assert not isinstance(refusal.value, rdb.CorruptionError), what
        assert files(store) == before and not (tmp_path / "other").exists(), what


def test_a_mirror_does_not_mend_it(store, tmp_path):
    mirror = shutil.copytree(store, tmp_path / "mirror")
    require(store / NEWEST)
    before = files(tmp_path)
    for readonly in (True, False):
        with pytest.raises(rdb.StoreError, match=REFUSAL):
            rdb.open(store, mirror=mirror, readonly=readonly)
    assert files(tmp_path) == before


def test_a_running_writer_leaves_alone_a_mirror_that_has_moved_on(store, tmp_path):
    mirror = tmp_path / "mirror"
    buf = rdb.open(store, mirror=mirror)
    buf.wait_for_mirror()
    require(mirror / "checkpoints/000000004.json")
    before = files(mirror)
    for _ in range(4):
        grow(buf, 15)
    with pytest.raises(rdb.StoreError, match=REFUSAL):
        buf.wait_for_mirror()
    with pytest.warns(RuntimeWarning, match=REFUSAL):
        buf.close()
    assert files(mirror) == before


def test_a_known_feature_is_listed_where_it_is_used_and_stays_listed(tmp_path, monkeypatch):
    def requires(root):
        return [json.loads(path.read_bytes())["requires"] for path in sorted(root.rglob("*.json"))]

    def is_full(file):
        return isinstance(file, Manifest) and file.state.rows == 20

    with monkeypatch.context() as patch:
        patch.setitem(manifest.FEATURES, "full", is_full)
        with rdb.Buffer(20, tmp_path / "store", mirror=tmp_path / "mirror") as buf:
            grow(buf, 15)
            grow(buf, 15, pin=True)
            buf.wait_for_mirror()
            buf.unpin(2)
        with rdb.open(tmp_path / "mirror") as buf:
            assert_whole(buf)
    for copy in (tmp_path / "store", tmp_path / "mirror"):
        assert requires(copy) == [[], ["full"], []]
        with pytest.raises(rdb.StoreError, match="requires 'full'"):
            rdb.open(copy)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('["warp","weft"]', "[]"),
        ('"warp"', '"wasp"'),
        ('["warp","weft"]', "null"),
        ('["warp","weft"]', "[1]"),
        ('"requires":["warp","weft"],', ""),
        ('"format":2', '"format":1'),
        ('"format":2', '"format":0'),
        ('"format":2', '"format":3'),
    ],
)
def test_the_checksum_covers_the_version_and_the_list(store, monkeypatch, old, new):
    found = manifest.read(store / NEWEST, Manifest)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FEATURES", dict.fromkeys(["warp", "weft"], lambda _: True))
        text = manifest.encode(found).decode()
    assert old in text
    (store / NEWEST).write_text(text.replace(old, new))
    with pytest.warns(RuntimeWarning, match="older checkpoint 2"), rdb.open(store, readonly=True) as buf:
        assert_whole(buf)


def test_each_flipped_bit_of_the_envelope_is_damage(store):
    data = (store / NEWEST).read_bytes()
    for bit in range(8 * data.index(b'{"number"')):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(rdb.CorruptionError):
            manifest.decode(bytes(flipped), Manifest, "it")


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize != 16, reason="longdouble is float64 here")
@pytest.mark.parametrize(("written", "read"), [(63, 112), (112, 63), (63, 52), (112, 52)])
def test_long_doubles_of_another_platform_are_refused(written, read, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "LONG_FRACTION", written)
    for dtype in ("float64", "longdouble", "clongdouble"):
        with rdb.Buffer(5, tmp_path / dtype) as buf:
            buf.add(x=np.ones(2, dtype))
        with rdb.open(tmp_path / dtype) as buf:
            assert buf.get(0)["x"].tolist() == [1, 1]
    monkeypatch.setattr(manifest, "LONG_FRACTION", read)
    rdb.open(tmp_path / "float64").close()
    for dtype in ("longdouble", "clongdouble"):
        before = files(tmp_path / dtype)
        for what, use in USES.items():
            with pytest.raises(rdb.StoreError, match="has a longdouble field"):
                use(tmp_path / dtype, tmp_path / "other")
            assert files(tmp_path / dtype) == before, what
