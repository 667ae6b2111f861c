"""Offsets beyond 32 bits, which is all that a C `long` has on Windows."""

import pytest

from replaydb._store.disk import files


@pytest.mark.parametrize("offset", [(1 << 31) + 5, (1 << 32) + 5])
def test_a_file_is_written_measured_mapped_and_cut_there(offset, tmp_path):
    path = tmp_path / "sparse"
    files.write_at(path, 0, [b"start"])
    files.write_at(path, offset, [b"far", memoryview(b" away\n\x1a")])
    assert files.sizes_of(tmp_path, ["sparse", "missing"]) == [offset + 10, None]
    mapping = files.map_file(path)
    mapping.load(offset, 10, True)
    assert (bytes(memoryview(mapping)[:5]), bytes(memoryview(mapping)[offset:])) == (
        b"start",
        b"far away\n\x1a",
    )
    del mapping
    files.truncate(path, offset + 3)
    assert files.size_of(path) == offset + 3
    path.unlink()
