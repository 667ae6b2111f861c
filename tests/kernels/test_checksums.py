import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from replaydb._kernels.memory.checksums import block_sums


@pytest.mark.parametrize("threads", [0, 1, 3])
@pytest.mark.parametrize(("size", "block"), [(0, 512), (5, 512), (5000, 512), (4096, 512), (5 << 20, 65536)])
def test_sums_are_the_librarys_wherever_the_views_are_cut(size, block, threads):
    rng = np.random.default_rng(size)
    data = rng.bytes(size)
    views = [
        part.data
        for part in np.split(np.frombuffer(data, np.uint8), np.sort(rng.integers(size + 1, size=30)))
    ]
    expected = [xxh3_64_intdigest(data[at : at + block]) for at in range(0, size, block)]
    assert block_sums(views, block, threads).tolist() == expected
