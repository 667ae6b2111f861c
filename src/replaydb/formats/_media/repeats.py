"""Shows a recorded video frame several times in a row, without encoding it again.

A store keeps a repeated frame once, but a video file needs a packet for each row. A key's packet can simply
be written again. Another frame's cannot, so packets that say "no change" follow it.
"""

import itertools
from fractions import Fraction
from functools import lru_cache

import numpy as np

from replaydb._images import video
from replaydb._images.frame import Size
from replaydb._images.scaling import av
from replaydb.formats._media.packets import packet_of

_PERIOD = 16  # x264 numbers its frames modulo this.


@lru_cache(8)
def _unchanged(size: Size) -> list[bytes]:
    """What follows a group of two that stands still. It holds no pixels, so it fits any such group."""
    encoder = av().CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *size[:2], "yuv420p"
    encoder.time_base, encoder.thread_count = Fraction(1, 30), 1
    encoder.options = {"preset": "veryfast", "tune": "fastdecode,zerolatency", "qp": "26"}
    grey, packets = np.full((size.height * 3 // 2, size.width), 128, np.uint8), list[bytes]()
    for number in range(2 + _PERIOD):
        picture = av().VideoFrame.from_ndarray(grey, format="yuv420p")
        picture.pts = number
        packets += map(bytes, encoder.encode(picture))
    return packets[2:]


def lengthened(group: video.Group, repeats: int) -> video.Group | None:
    """With its last picture that many times more. None unless decoding shows exactly that."""
    if group.format != "h264" or len(group.packets) != 2:
        return None
    packets = [*group.packets, *itertools.islice(itertools.cycle(_unchanged(group.size)), repeats)]
    decoder = av().CodecContext.create("h264", "r")
    decoder.thread_count, decoder.extradata = 1, group.extradata or None
    decoder.options = {"err_detect": "explode"}
    given = itertools.chain(map(packet_of, packets), [None])
    pictures = (picture.to_ndarray() for packet in given for picture in decoder.decode(packet))
    try:
        same = [np.array_equal(a, b) for a, b in itertools.pairwise(pictures)][1:]
    except (av().FFmpegError, ValueError):
        return None
    return group._replace(packets=packets) if same == [True] * repeats else None
