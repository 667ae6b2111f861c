"""Encodes a call's raw frames before its rows are staged, each distinct frame of a stream once."""

from collections.abc import Callable, Hashable, Sequence

from replaydb._images.codecs import CODECS
from replaydb._images.coder import Coder, Value
from replaydb._images.frame import RAW, Encoder, Frame, Job
from replaydb._images.threads import run_all

Streams = Sequence[Hashable]


class Recorder:
    """A layout's."""

    def __init__(self, families: Sequence[tuple[Coder, Sequence[int]]]) -> None:
        """A family is the columns that share frames: an `x`, and then any `next_x`."""
        self.families = families
        self.restart()

    def restart(self) -> None:
        """At a checkpoint. What is encoded after it must not depend on what a resumed run would lack."""
        self._encoders: list[Encoder] = [
            CODECS[coder.codec].encoder(coder.geometry.size, coder.quality) for coder, _ in self.families
        ]

    def encode(
        self, values: dict[int, list[Value]], streams: Streams, latest: Callable[[Hashable, int], Value]
    ) -> None:
        """Replaces the raw frames in `values`, by column. `latest` gives a column of a stream's last row."""
        jobs, pixels = list[Job](), 0
        for encoder, (coder, columns) in zip(self._encoders, self.families, strict=True):
            if new := _new_frames([values[k] for k in columns], streams, lambda s: latest(s, columns[-1])):  # noqa: B023
                jobs += encoder.jobs(new)
                pixels += len(new) * coder.geometry.size.height * coder.geometry.size.width
        run_all(jobs, pixels)


def _new_frames(
    columns: list[list[Value]], streams: Streams, latest: Callable[[Hashable], Value]
) -> list[tuple[Hashable, Frame]]:
    """A frame that its stream has just had becomes that one, so `obs` reads as the last `next_obs` did."""
    new, recent = [], dict[Hashable, Value]()
    for row, stream in enumerate(streams):
        for column in columns:
            if any(frame.codec == RAW for frame in column[row]):
                known = {frame.identity: frame for frame in recent.get(stream) or latest(stream)}
                for frame in column[row]:
                    if frame.codec == RAW and frame.identity not in known:
                        known[frame.identity] = Frame(RAW, frame.identity, frame.payload)
                        new.append((stream, known[frame.identity]))
                column[row] = tuple(known[f.identity] if f.codec == RAW else f for f in column[row])
            recent[stream] = column[row]
    return new
