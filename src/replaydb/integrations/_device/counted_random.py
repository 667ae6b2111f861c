"""The torch ring hashes a count on the device to draw, since a `torch.Generator` cannot be compiled."""

from replaydb.integrations._device.arrays import Array, Basics, Scalar

# SplitMix64's increment and multipliers, as signed numbers.
_GOLDEN, _FIRST, _SECOND = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class CountedRandom:
    def __init__(self, arrays: Basics, count: Array, most: int) -> None:
        """`count` is advanced in place. No bound will be above `most`."""
        self._arrays, self._count, self._bits = arrays, count, 63 - most.bit_length()

    def _numbers(self, size: int, bits: int) -> Array:
        numbers = self._arrays.arange(0, size) + self._count
        self._arrays.assign(self._count, self._count + size)
        numbers *= _GOLDEN
        for multiplier in (_FIRST, _SECOND):
            numbers ^= numbers >> 32
            numbers *= multiplier
        numbers >>= 64 - bits
        numbers &= (1 << bits) - 1
        return numbers

    def integers(self, count: int, bound: Scalar) -> Array:
        if self._bits < 38:  # Too few to scale evenly, so it takes a division.
            return self._numbers(count, 62) % bound
        return self._numbers(count, self._bits) * bound >> self._bits

    def fractions(self, rows: int, count: int) -> Array:
        return self._arrays.cast(self._numbers(rows * count, 24).reshape(rows, count), "float32") * 2.0**-24
