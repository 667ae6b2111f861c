"""Which files a source stands for: those of a list, a glob, a folder or an archive, and their one format."""

import bz2
import glob
import gzip
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

from replaydb._platform.files import file_name
from replaydb._store.disk.layout import IDENTITY
from replaydb._store.disk.scratch import Scratch
from replaydb._store.remote.urls import remote_url, shown
from replaydb.formats import _registry
from replaydb.formats._source import SKIP_BAD, FormatError, Importer, is_the_disks_fault, warn_skipped
from replaydb.formats._trees.opening import check_downloaded, kind_of
from replaydb.formats._trees.tree import natural

Sources: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_COMPRESSED: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DATA = (".h5", ".hdf5", ".npz", ".npy", ".pkl", ".pickle", ".zarr")
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete")
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    RuntimeError,
    ValueError,
)
_DEPTH = 4


def named_paths(source: Sources) -> list[Path]:
    """In natural order, with globs expanded."""
    found: dict[Path, None] = {}
    for item in [source] if isinstance(source, str | bytes | os.PathLike) else source:
        if remote_url(item):
            raise ValueError(f"Cannot import straight from {shown(item)}. Download it to a folder first.")
        path = Path(item).expanduser()
        matches = [path] if os.path.lexists(path) else list(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise FileNotFoundError(f"There is nothing to import at {path}.")
        found |= dict.fromkeys(matches)
    if not found:
        raise FileNotFoundError("There is nothing to import: the list of files is empty.")
    return sorted(found, key=_in_order)


def _in_order(path: Path) -> Any:
    return [natural(part) for part in path.parts]


class Files:
    """Attributes:
    paths: What `importer` is to read.
    are_episodes: They were chosen by `episodes=`.
    """

    def __init__(
        self, format: str | None, options: Mapping[str, Any], skip_bad: bool, scratch: Callable[[], Scratch]
    ) -> None:
        self._format, self._options, self._skip_bad, self._scratch = format, options, skip_bad, scratch
        self.cleanup = ExitStack()
        self._unpacked: dict[str, str] = {}
        self._last: Importer | None = None
        self.are_episodes = False

    def find(self, named: list[Path]) -> tuple[Importer, list[Path]]:
        by_format: dict[str, dict[Path, None]] = {}
        for path in named:
            found = list(self._within(path, 0, is_named=len(named) == 1))
            if not found and len(named) == 1:
                raise _registry.unknown(path, self._format)
            if not found:
                warn_skipped(path, "it is in no known format")
            for importer, file in found:
                by_format.setdefault(importer.name, {})[file] = None
        where = named[0] if len(named) == 1 else "The source"
        if not by_format:
            raise _registry.unknown(named[0], self._format)
        names = [name for name in by_format if not _registry.IMPORTERS[name].general] or list(by_format)
        if len(names) > 1:
            raise FormatError(
                f"{where} holds several formats ({', '.join(names)}). Choose one with format= (--format), or "
                "name the files with a pattern."
            )
        paths = list(by_format.pop(names[0]))
        for file in (file for others in by_format.values() for file in others):
            if file.suffix != paths[0].suffix or self._skip_bad:
                warn_skipped(file, f"it is not in the format {names[0]!r}, as the others are")
                continue
            raise FormatError(f"{file} is not in the format {names[0]!r}, as {paths[0]} is. {SKIP_BAD}")
        return _registry.IMPORTERS[names[0]], paths

    def as_named(self, message: str) -> str:
        """With the archives' paths in place of those that they were unpacked to."""
        for unpacked, archive in reversed(self._unpacked.items()):
            message = message.replace(unpacked, archive)
        return message

    def _within(self, path: Path, depth: int, is_named: bool) -> Iterator[tuple[Importer, Path]]:
        """`is_named`: it is all that the user asked for, so it cannot be skipped."""
        try:
            if episodes := self._episode_files(path):
                self.are_episodes = True
                yield from (own for file in episodes for own in self._within(file, _DEPTH, False))
                return
            if _is_data(path) or is_named:
                check_downloaded(path)
            importer = None if _is_plain_tar(path) else self._importer_of(path)
            inner = self._unpack(path) if importer is None and (not depth or _is_data(path)) else None
        except FormatError as error:
            if is_named or not self._skip_bad:
                error.args = (str(error) if is_named or SKIP_BAD in str(error) else f"{error} {SKIP_BAD}",)
                raise
            warn_skipped(path, error)
            return
        if importer:
            yield importer, path
        elif inner:
            yield from self._within(inner, depth + inner.is_file(), is_named) if depth <= _DEPTH else ()
        elif path.is_dir() and depth < _DEPTH:
            if is_named:
                _registry.check_is_no_store(path, self._format)
            for child in () if (path / IDENTITY).is_file() else _children(path):
                yield from self._within(child, depth + 1, False)

    def _episode_files(self, path: Path) -> list[Path]:
        pattern = self._options.get("episodes")
        if not isinstance(pattern, str) or self.are_episodes or not path.is_dir() or kind_of(path) == "zarr":
            return []
        matches = glob.glob(pattern.strip("/"), root_dir=path, recursive=True)
        return sorted((path / match for match in matches), key=_in_order)

    def _importer_of(self, path: Path) -> Importer | None:
        """The files of a folder are nearly always alike, and asking every format about each takes long."""
        if path.suffix in _UNFINISHED and _is_data(path):
            raise FormatError(f"{path} is a download that has not finished.")
        if not (self._last and not self._last.general and self._last.detect(path)):
            found = _registry.find_importer(path, self._format, self._options)
            self._last = found or self._last
            return found
        return self._last

    def _unpack(self, path: Path) -> Path | None:
        """What an archive or a compressed file holds; None for anything else."""
        suffix = path.suffix.lower()
        is_tar = suffix in (".tar", ".tgz") or path.stem.lower().endswith(".tar") or _is_plain_tar(path)
        if not path.is_file() or not (is_tar or suffix in (".zip", *_COMPRESSED)):
            return None
        if not self._unpacked:
            self._folder = self.cleanup.enter_context(self._scratch()).path
        (folder := self._folder / f"{len(self._unpacked)}.unpacked").mkdir()
        target = folder if is_tar or suffix == ".zip" else folder / path.stem
        self._unpacked[str(target)] = str(path)
        members: dict[str, Path] = {}
        try:
            if is_tar:
                members = _untar(path, folder)
            elif suffix == ".zip":
                with zipfile.ZipFile(path) as archive:
                    members = {name: Path(archive.extract(name, folder)) for name in archive.namelist()}
            else:
                with _COMPRESSED[suffix](path) as packed, target.open("wb") as file:
                    shutil.copyfileobj(packed, file, 1 << 20)
        except (*_DAMAGE, OSError) as error:
            if is_the_disks_fault(error):
                raise
            raise FormatError(f"{path} is damaged or only partly downloaded: {error}.") from error
        _check_apart(path, members)
        while target.is_dir() and len(inside := _children(target)) == 1 and inside[0].is_dir():
            target = inside[0]
        return target


def _is_data(path: Path) -> bool:
    """By its name, which may go on with `.gz` or the like."""
    name = path.name.lower()
    return name.endswith(_DATA) or (
        path.suffix.lower() in (".zip", *_COMPRESSED, *_UNFINISHED) and path.stem.lower().endswith(_DATA)
    )


def _is_plain_tar(path: Path) -> bool:
    """A zip reader would take it for its last member, if that is a `.npz`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(262)[257:] == b"ustar"


def _children(folder: Path) -> list[Path]:
    try:
        names = os.listdir(folder)
    except PermissionError:
        warn_skipped(folder, "it may not be read")
        return []
    return [folder / name for name in sorted(names, key=natural) if not name.startswith((".", "__MACOSX"))]


def _untar(path: Path, folder: Path) -> dict[str, Path]:
    """Only plain files, and only below `folder`. Returns where each went."""
    unpacked = {}
    with tarfile.open(path) as archive:
        for member in archive:
            parts = [
                part for part in member.name.replace("\\", "/").split("/") if part not in ("", ".", "..")
            ]
            if member.isfile() and parts and (content := archive.extractfile(member)):
                target = folder.joinpath(*(file_name(part.replace(":", "_")) for part in parts))
                target.parent.mkdir(parents=True, exist_ok=True)
                unpacked["/".join(parts)] = target
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file, 1 << 20)
        # tarfile stops quietly at a missing or damaged header. A whole archive goes on with zeros.
        rest: Any = archive.fileobj
        if rest.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends too early")
        while rest.read(1 << 20):  # A compressed one has its checksum at the very end.
            pass
    return unpacked


def _check_apart(archive: Path, unpacked: dict[str, Path]) -> None:
    """On Windows and macOS, a file would silently replace one whose name differs only in case."""
    seen: dict[str, Path] = {}
    for name, file in unpacked.items():
        other = seen.setdefault(str(file).casefold(), file)
        if str(other) != str(file) and file.is_file() and other.samefile(file):
            raise FormatError(
                f"{archive} holds two files named {name!r} but for case, which this disk ignores."
            )
