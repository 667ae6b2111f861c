"""Pictures that show their row's number, even after lossy encoding."""

import numpy as np

SHAPE = 48, 64, 3
_BITS = 8


def picture(number, shape=SHAPE):
    bits = (number >> np.arange(_BITS)) & 1
    pixels = np.empty(shape, np.uint8)
    pixels[:] = (40 + 170 * bits)[np.arange(shape[1]) * _BITS // shape[1], None]
    pixels[shape[0] // 2 :] = (200, 90, 30)[: shape[2]]  # Shows swapped channels.
    return pixels


def numbers_in(pictures):
    pictures = np.asarray(pictures)
    height, width = pictures.shape[1:3]
    columns = ((np.arange(_BITS) + 0.5) * width / _BITS).astype(int)
    bits = pictures[:, height // 4, columns].reshape(len(pictures), _BITS, -1).mean(axis=2) > 125
    return (bits << np.arange(_BITS)).sum(axis=1).tolist()
