"""Reads and writes other programs' replay files and datasets."""

from replaydb.formats._exporting import EXPORT_FORMATS, export_to
from replaydb.formats._importing import import_from, preview_import
from replaydb.formats._registry import FORMATS
from replaydb.formats._source import FormatError, SkippedFileWarning, SourceWarning
from replaydb.formats._summary import ImportSummary

__all__ = [
    "EXPORT_FORMATS",
    "FORMATS",
    "FormatError",
    "ImportSummary",
    "SkippedFileWarning",
    "SourceWarning",
    "export_to",
    "import_from",
    "preview_import",
]
