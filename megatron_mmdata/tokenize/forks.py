"""Makes `fork` wait for the threads that are tokenizing. A child would inherit their locks held: those of a library's
caches, and those of the modules that a first call imports."""

import contextlib
import os
import threading
from collections.abc import Iterator

_entrance, _left, _inside = threading.Lock(), threading.Condition(threading.Lock()), set[int]()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Any number of threads can be inside at once."""
    if (thread := threading.get_ident()) in _inside:
        yield
        return
    try:
        with _entrance:
            _inside.add(thread)
        yield
    finally:
        with _left:
            _inside.discard(thread)
            _left.notify_all()


def _close() -> None:
    _entrance.acquire()
    with _left:
        _left.wait_for(lambda: _inside <= {threading.get_ident()})


os.register_at_fork(before=_close, after_in_parent=_entrance.release, after_in_child=_entrance.release)
