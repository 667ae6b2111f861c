"""Looks through nested lists, which in Python would take as long as converting them."""

from numpy import ndarray


def holds_only(items, frozenset types not None, int levels):
    """Whether all the items, down through `levels` of lists and tuples, have these exact types.

    A plain array counts as its items' type.
    """
    return _holds_only(items, types, levels)


cdef bint _holds_only(items, frozenset types, int levels) except -1:
    accepted = None
    for item in items:
        kind = type(item)
        if kind is accepted:
            continue
        if kind is list or kind is tuple:
            if levels <= 1 or not _holds_only(item, types, levels - 1):
                return False
        elif kind in types:
            accepted = kind
        elif kind is not ndarray or item.dtype.type not in types:
            return False
    return True
