"""Gives each row of a LeRobot episode its frame of a `video` feature."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.formats._datasets.lerobot_meta import Clip, Feature, field_name
from replaydb.formats._media.mp4_reading import Ints, Mp4, Playhead
from replaydb.formats._source import FormatError, warn
from replaydb.formats._trees.array import FileArray
from replaydb.schema import Field

LOSSLESS = Field(compress=True)
_KEPT = Field(compress="video")
_SLOW_GROUP = 16
_DEPTH_LEVELS = 1 << 12


class Camera:
    """All of a feature's files are looked at first, since one field keeps all of them in the same way."""

    def __init__(self, key: str, feature: Feature, fps: float, tolerance: float) -> None:
        self._name, self._details = field_name(key), feature.details
        self._fps, self._tolerance = fps, tolerance
        self._open: Mp4 | None = None
        self._is_kept, self._depth_format = True, ""

    def look_over(self, paths: Iterable[Path]) -> None:
        reasons, frames, groups, formats = [], 0, 0, Counter[str]()
        for path in paths:
            with suppress(FormatError):  # Its episodes will say so.
                file = self._file(path)
                reasons += [f"{path} cannot be kept as it is, since {file.unkept}"] * bool(file.unkept)
                frames, groups = frames + len(file.times), groups + file.group_count
                formats[file.pixel_format] += 1
        usual = max(formats, key=formats.__getitem__, default="")
        if usual.startswith("gray16") or (usual == "gray12le" and self._details.get("is_depth_map")):
            self._is_kept, self._depth_format = False, usual[:6] + "le"
        elif reasons:
            self._is_kept = False
            warn(
                f"{self._name!r} was decoded and stored losslessly, which takes far more room: {reasons[0]}. "
                f"To encode it anew, pass {self._transcoding('video')}."
            )
        elif frames > _SLOW_GROUP * groups:
            warn(
                f"{self._name!r} has a key frame only every {frames // groups:,} frames, and reading a "
                "frame decodes all since its key. For quicker reading, at a second loss, pass "
                f"{self._transcoding('jpeg')}."
            )

    def _transcoding(self, codec: str) -> str:
        return f'fields={{"{self._name}": Field(compress="{codec}")}} (--compress {self._name}={codec})'

    def _file(self, path: Path) -> Mp4:
        if self._open is None or self._open.path != path:
            self._open = Mp4(path)
        return self._open

    def array(self, clip: Clip, timestamps: NDArray[Any]) -> FileArray:
        file = self._file(clip.path)
        numbers = self._numbers(file, clip, timestamps.astype(np.float64))
        shape = len(numbers), *file.size[:2], 1 if self._depth_format else 3
        if self._is_kept:
            return FileArray(shape, np.dtype(np.uint8), lambda a, b: file.frames(numbers[a:b]), _KEPT)
        playhead, format = Playhead(file), self._depth_format or "rgb24"
        levels = self._millimetres() if format == "gray12le" else None

        def read(start: int, stop: int) -> Any:
            pictures = [playhead.picture(number).to_ndarray(format=format) for number in numbers[start:stop]]
            values = np.reshape(pictures, (-1, *shape[1:]))
            return values if levels is None else levels.take(values, mode="clip")

        return FileArray(shape, np.dtype(np.uint16 if self._depth_format else np.uint8), read, LOSSLESS)

    def _numbers(self, file: Mp4, clip: Clip, timestamps: NDArray[np.float64]) -> Ints:
        if not (np.diff(timestamps) > 0).all() or not np.isfinite(clip.start + timestamps).all():
            raise FormatError(f"The timestamps do not rise, so they tell no frames in {file.path}.")
        times, half = clip.start + timestamps, 0.5 / self._fps
        numbers = file.nearest(times)
        found = file.times[numbers]
        # Else a row would get a frame of the episode next to its own.
        if (outside := (found < clip.start - half) | (found > clip.stop - half)).any():
            raise FormatError(
                f"{file.path} has fewer frames than there are rows: {outside.sum():,} of {len(times):,} "
                f"rows lie outside the episode's {clip.start:.3f} to {clip.stop:.3f} s."
            )
        if len(far := np.flatnonzero(np.abs(found - times) > self._tolerance)):
            row = far[0]
            if times[row] > file.times[-1] + half:
                raise FormatError(f"{file.shortfall()}, and row {row:,} needs the one at {times[row]:.3f} s.")
            raise FormatError(
                f"{file.path} has no frame at {times[row]:.4f} s, for row {row:,}: the nearest is at "
                f"{found[row]:.4f} s. To take it, raise tolerance_s (--tolerance-s)."
            )
        return numbers

    def _millimetres(self) -> NDArray[np.uint16]:
        """What each of LeRobot's 12-bit codes stands for. The defaults are its own."""
        defaults = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
        given = {name: self._details.get(name) for name in defaults}
        try:
            low, high, shift, is_log = (
                float(defaults[n] if own is None else own) for n, own in given.items()
            )
            with np.errstate(all="raise"):
                if is_log:
                    metres = np.geomspace(low + shift, high + shift, _DEPTH_LEVELS) - shift
                else:
                    metres = np.linspace(low, high, _DEPTH_LEVELS)
                return np.asarray(np.rint(metres * 1000).clip(0, 0xFFFF).astype(np.uint16))
        except (TypeError, ValueError, ArithmeticError):
            raise FormatError(f"The depths of {self._name!r} cannot be worked out from {given}.") from None
