"""Ctrl-C at a chosen point of a call."""

import itertools
import sys


def interrupted(call, at):
    """Raises KeyboardInterrupt at the `at`th point where Python looks for signals. False if it had fewer."""
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(points) == at:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(points) > at  # It was raised where Python ignores exceptions.
