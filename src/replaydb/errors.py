"""The exceptions that replaydb raises. Each message names the field or file, the cause and the way out."""


class ReplayError(Exception):
    """The base of every error that is replaydb's own."""


class SchemaError(ReplayError, ValueError):
    """A row, a declaration or a view does not fit the buffer's fields."""


class NotEnoughRows(ReplayError, ValueError):
    """There are too few rows, or valid window starts, for the batch asked for."""


class CapacityError(ReplayError, ValueError):
    """A row has no room, or a capacity would drop rows."""


class CorruptionError(ReplayError):
    """A file of the store is damaged or missing."""


class LockedError(ReplayError):
    """Another writer has the store open."""


class StoreError(ReplayError, ValueError):
    """The path cannot be used: it is a file, someone else's folder, another store or a newer format."""


class RemoteError(ReplayError, OSError):
    """A URL could not be reached, read or written."""


class StateError(ReplayError, ValueError):
    """The buffer cannot take the call: it is closed, read-only, or belongs to another process."""
