"""The exceptions that replaydb raises. Each message names the field or file, the cause and the way out."""


class ReplayError(Exception):
    """The base of every error that is replaydb's own.

    Other bad arguments are a plain `ValueError` or `TypeError`, and a failing disk is an `OSError`.
    docs/troubleshooting.md goes through the common messages.
    """


class SchemaError(ReplayError, ValueError):
    """A row, declaration, role, view or agent does not fit the buffer's fields.

    It is also raised for a value that cannot be stored, and for an object that does not fit its saved state.
    """


class NotEnoughRows(ReplayError, ValueError):
    """The buffer or partition is empty or unknown, or has too few valid starts for the batch."""


class CapacityError(ReplayError, ValueError):
    """A row has no room, or a capacity would drop rows."""


class CorruptionError(ReplayError):
    """A file of the store is damaged or missing."""


class LockedError(ReplayError):
    """Another writer has the store open."""


class StoreError(ReplayError, ValueError):
    """The path cannot be used: it is a file, someone else's folder, another store or a newer format."""


class RemoteError(ReplayError, OSError):
    """An object store could not be reached, read or written."""


class StateError(ReplayError, ValueError):
    """The buffer cannot take the call: it is closed, read-only, or belongs to the parent process."""
