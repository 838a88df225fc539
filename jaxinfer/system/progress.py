"""Says what a long wait is for: in a live line on a terminal, and elsewhere in the log."""

import _thread
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from queue import Empty, SimpleQueue

from tqdm import tqdm

logger = logging.getLogger("jaxinfer")

_SILENT_SECONDS = 0.75  # a shorter wait needs no word
_TICK_SECONDS = 0.25
_LOG_SECONDS = 10  # between two lines about one wait

_waits: list[Callable[[], str]] = []  # one may lie inside another, so the newest that has a text speaks
_screen = threading.Lock()  # held while a wait has a line, because tqdm would put a second one a row down


class _Line(tqdm):
    """With a lock of its own: Ctrl-C in a caller's bar can leave tqdm's held, and we would wait for ever."""

    monitor_interval = 0


_Line.set_lock(threading.RLock())


@contextmanager
def waiting(what: str | Callable[[], str]) -> Iterator[None]:
    """`what` may be a function, which another thread calls now and then. While it gives "", nothing shows."""
    stop, stopped = SimpleQueue[None](), SimpleQueue[None]()

    def describe() -> str:
        return what() if callable(what) else what

    try:
        _waits.append(describe)
        _thread.start_new_thread(_speak, (describe, stop, stopped))  # Ctrl-C can tear `Thread.start`
        yield
    finally:
        stop.put(None)
        with suppress(ValueError):  # Ctrl-C came first
            _waits.remove(describe)
        _has_word(stopped, 1)  # so that its line is gone before the caller prints


def _speak(describe: Callable[[], str], stop: SimpleQueue, stopped: SimpleQueue) -> None:
    began, logged, line, pause = time.monotonic(), -_LOG_SECONDS, None, _SILENT_SECONDS
    with suppress(OSError, ValueError), ExitStack() as shown:  # standard error may be closed
        while not _has_word(stop, pause):
            pause, seconds = _TICK_SECONDS, int(time.monotonic() - began)
            newer = takewhile(lambda other: other is not describe, _waits[::-1])
            text = "" if any(other() for other in newer) else describe()
            if not text:
                shown.close()
                line = None
            elif sys.stderr and sys.stderr.isatty():
                if line is None and _screen.acquire(blocking=False):
                    shown.callback(_screen.release)
                    line = shown.enter_context(_Line(bar_format="{desc}", leave=False))
                if line is not None:
                    line.set_description_str(f"{text} [{seconds} s]")
            elif seconds >= logged + _LOG_SECONDS:
                logger.info(f"{text}...")
                logged = seconds
    stopped.put(None)


def _has_word(queue: SimpleQueue, seconds: float) -> bool:
    with suppress(Empty):
        queue.get(timeout=seconds)
        return True
    return False
