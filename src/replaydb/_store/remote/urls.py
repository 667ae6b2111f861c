"""Tells URLs from local paths, and shows them without their secrets."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from replaydb._platform.files import path_in_url, resolved

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")  # One letter is a drive, as in C://runs.
_FILE_URL = re.compile(r"(file|local)://(localhost(?=/))?")
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|s?ftp|hdfs|https?|memory):/[^/]")
_CREDENTIALS = re.compile(r"(?<=://)((?:(?!::)[^?])*)@")
_QUERY = re.compile(r"\?(.*)", re.DOTALL)


def remote_url(location: object) -> str | None:
    """The location, if it is a URL other than file://."""
    if isinstance(location, str) and _URL.match(location) and not _FILE_URL.match(location):
        return location
    return None


def local_path(location: PathLike) -> Path:
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise TypeError(f"a store's path is a non-empty str or a Path, not {location!r}")
    if remote_url(text):
        raise ValueError(
            f"the path must be a local directory, not the URL {shown(text)}. To keep checkpoints there too, "
            "pass a directory and mirror=URL"
        )
    if match := _FLATTENED_URL.match(text):
        raise ValueError(f"this {match[1]} URL has lost a slash, as happens in a Path: pass it as a str")
    if match := _FILE_URL.match(text):
        text = path_in_url(text[match.end() :])
    return resolved(Path(text).expanduser())


def below(location: Path | str, name: str) -> Path | str:
    """A folder within a directory, or within a URL, whose query stays at its end."""
    if isinstance(location, Path):
        return location / name
    base, mark, query = location.partition("?")
    return f"{base.rstrip('/')}/{name}{mark}{query}"


def shown(location: PathLike) -> str:
    """For messages: without a user, password or query."""
    text = os.fspath(location)
    return _QUERY.sub("?***", _CREDENTIALS.sub("***@", text)) if remote_url(text) else text


def scrubbed(message: str, url: str) -> str:
    """Another library's message, without the secrets that `url` holds."""
    found = [part for user in _CREDENTIALS.findall(url) for part in (user, user.partition(":")[2])]
    for query in _QUERY.findall(url):
        values = [pair.partition("=")[2] for pair in query.split("&")]
        found += [query, *(value for value in values if len(value) >= 8)]
    for secret in sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True):
        message = message.replace(secret, "***")
    return message
