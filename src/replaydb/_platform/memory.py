"""How much memory the machine has."""

import os
import sys

if sys.platform == "win32":
    from replaydb._platform.windows.api import physical_bytes as physical_bytes
else:

    def physical_bytes() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
