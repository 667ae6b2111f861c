"""Hands bytes to FFmpeg."""

from typing import Any

from replaydb._images.scaling import av


def packet_of(data: bytes) -> Any:
    """A copy, with the padding that decoders read into."""
    packet = av().Packet(len(data))
    packet.update(data)
    return packet
