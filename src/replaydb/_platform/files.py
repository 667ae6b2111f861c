"""Files and folders: writing, making durable, renaming, linking and telling apart.

`posix/files.py` says what each name does, and `windows/files.py` how Windows differs.
"""

import sys

from replaydb._platform.file_errors import GONE as GONE
from replaydb._platform.file_errors import InUseError as InUseError

if sys.platform == "win32":
    from replaydb._platform.windows.files import *  # noqa: F403
else:
    from replaydb._platform.posix.files import *  # noqa: F403
