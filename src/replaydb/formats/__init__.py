"""Reads and writes other programs' replay files and datasets."""

from replaydb.formats._exporting import EXPORTERS as _EXPORTERS
from replaydb.formats._exporting import export_to
from replaydb.formats._importing import import_from
from replaydb.formats._registry import IMPORTERS as _IMPORTERS
from replaydb.formats._source import FormatError, SkippedFileWarning, SourceWarning

FORMATS = tuple(_IMPORTERS)
"""The names that `import_from` takes as `format`."""

EXPORT_FORMATS = tuple(_EXPORTERS)
"""The names that `export_to` takes as `format`."""

__all__ = [
    "EXPORT_FORMATS",
    "FORMATS",
    "FormatError",
    "SkippedFileWarning",
    "SourceWarning",
    "export_to",
    "import_from",
]
