"""Compressed values are read the same, whether or not zstandard has its batch call."""

import numpy as np
import pytest
import zstandard

import replaydb as rdb
from replaydb._kernels.codecs.inflate import inflate_all


@pytest.fixture(params=["as-installed", "without-batch-call"], autouse=True)
def _library(request, monkeypatch):
    """conda-forge's build is linked to the system's libzstd, and so lacks the call."""
    real = zstandard.ZstdDecompressor

    class Decompressor:
        def __init__(self, **options):
            self.decompress = real(**options).decompress

    if request.param == "without-batch-call":
        monkeypatch.setattr(zstandard, "ZstdDecompressor", Decompressor)
        monkeypatch.setattr(zstandard, "backend_features", {"buffer_types"})


@pytest.mark.parametrize("compress", [True, "small"])
def test_values_come_back(compress):
    rng = np.random.default_rng(0)
    noisy = rng.integers(4, size=(12, 64, 64), dtype=np.uint8)
    rows = {
        "noisy": noisy,
        "smooth": noisy.cumsum(2, dtype=np.uint8),
        "moving": np.array([np.roll(noisy[0], shift) for shift in range(12)]),
    }
    buf = rdb.Buffer(None, fields={name: rdb.Field(compress=compress) for name in rows})
    ids = buf.extend(rows)
    assert buf.stats()["data_bytes"] < 2 * noisy.nbytes
    np.testing.assert_equal(dict(buf.get(ids)), rows)


FRAME = zstandard.compress(bytes(range(200)) * 5)


@pytest.mark.parametrize(
    ("frame", "size"),
    [(FRAME, 999), (FRAME, 1001), (FRAME[:-3], 1000), (bytes(50), -1)],
)
def test_a_damaged_frame_is_reported(frame, size):
    with pytest.raises(rdb.CorruptionError, match="cannot be decoded"):
        inflate_all([memoryview(frame)], [size], 1 << 20, None)
