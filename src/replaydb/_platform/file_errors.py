"""How files refuse, on any system."""

import errno

GONE = {errno.ENOENT, errno.ENOTDIR, errno.ESTALE}
"""What a file that has been removed answers, on a local disk or over NFS."""


class InUseError(PermissionError):
    """Windows does not remove, replace or shorten a file that any process has open or mapped."""


class UnlockableError(OSError):
    """The file system has no locks."""
