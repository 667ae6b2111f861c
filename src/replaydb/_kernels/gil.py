"""Long copies let go of the GIL. Getting it back takes a switch interval while another thread runs Python."""

from contextvars import ContextVar

# A thread that cannot afford that wait sets this, and keeps the GIL through copies of fewer bytes.
kept_below = ContextVar("kept_below", default=0)
