"""Reads and writes other programs' replay files and datasets."""

from replaydb.formats._importing import import_from
from replaydb.formats._registry import IMPORTERS as _IMPORTERS
from replaydb.formats._source import FormatError, SkippedFileWarning, SourceWarning

FORMATS = tuple(_IMPORTERS)
"""The names that `import_from` takes as `format`."""

__all__ = ["FORMATS", "FormatError", "SkippedFileWarning", "SourceWarning", "import_from"]
