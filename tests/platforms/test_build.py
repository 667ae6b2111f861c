import platform
from pathlib import Path

import pytest

from replaydb._kernels.write.staging import always_bypass_cache


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="only there do kernels ask"
)
def test_the_kernels_see_the_processors_features():
    """A compiler's runtime may say no to all of them, which is correct and slow."""
    assert always_bypass_cache(False) == ("avx512f" in Path("/proc/cpuinfo").read_text().split())
