"""Progress bars."""

import threading
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    _Base = tqdm[Any]
else:
    _Base = tqdm


class Bar(_Base):
    """tqdm's own lock is a named semaphore on macOS and from Python 3.14, and a kill warns of its leak."""


Bar.set_lock(threading.RLock())
