"""Random changes to bytes, and to trees of JSON values."""

import struct

EDGES = [
    0,
    1,
    2,
    7,
    8,
    255,
    256,
    65535,
    *(2**n + d for n in (20, 28, 30, 31, 32, 46, 61, 63) for d in (-1, 0)),
]


def mutated(rng, data, *, resize):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6]) if data else 0):
        at = rng.randrange(len(data)) if data else 0
        how = rng.randrange(6 if resize else 4)
        if how == 0:
            data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        elif how == 1:
            data[at : at + 1] = rng.randbytes(len(data[at : at + 1]))
        elif how == 2:
            at -= at % rng.choice([1, 4])
            word = struct.pack("<Q", rng.choice(EDGES))[: rng.choice([4, 4, 8])]
            data[at : at + len(word)] = word[: len(data) - at]
        elif how == 3:
            other = data[rng.randrange(len(data) or 1) :][: min(rng.choice([4, 8, 64]), len(data) - at)]
            data[at : at + len(other)] = other
        elif how == 4:
            del data[at : at + rng.choice([1, 8, len(data)])]
        else:
            data[at:at] = rng.randbytes(rng.choice([1, 8]))
    return bytes(data)


def mutate_tree(rng, node):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    value = node[key]
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        mutate_tree(rng, value)
    elif rng.random() < 0.1:
        del node[key]
    elif type(value) is int and rng.random() < 0.9:
        node[key] = rng.choice(
            [value + 1, value - 1, value * 2, value // 2, value + 8, -1, rng.choice(EDGES)]
        )
    elif isinstance(value, list) and value and rng.random() < 0.5:
        value.append(value[0])
    else:
        node[key] = rng.choice(
            [None, True, False, "", "object", "uint8", "../x", "small", [], {}, 0, 1e308, [None]]
        )
