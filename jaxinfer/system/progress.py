"""Says what a long wait is for: in a live line on a terminal, and elsewhere in the log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from queue import Empty, SimpleQueue

from tqdm import tqdm

logger = logging.getLogger("jaxinfer")

_SILENT_SECONDS = 0.75  # a shorter wait needs no word
_TICK_SECONDS = 0.25
_LOG_SECONDS = 10  # between two lines about one wait

_waits: list[Callable[[], str]] = []  # one may lie inside another, so the newest that has a text speaks


class _Line(tqdm):
    """With a lock of its own: Ctrl-C in a caller's bar can leave tqdm's held, and we would wait for ever."""

    monitor_interval = 0


_Line.set_lock(threading.RLock())


@contextmanager
def waiting(what: str | Callable[[], str]) -> Iterator[None]:
    """`what` may be a function, which another thread calls now and then. While it gives "", nothing shows."""
    stop: SimpleQueue[None] = SimpleQueue()

    def describe() -> str:
        return what() if callable(what) else what

    speaker = threading.Thread(target=_speak, args=(describe, stop), name="jaxinfer-progress", daemon=True)
    try:
        _waits.append(describe)
        speaker.start()
        yield
    finally:
        _waits.remove(describe)
        stop.put(None)
        with suppress(RuntimeError):  # Ctrl-C came before it started
            speaker.join()  # so that its line is gone before the caller prints


def _speak(describe: Callable[[], str], stop: SimpleQueue) -> None:
    began, logged, line, pause = time.monotonic(), -_LOG_SECONDS, None, _SILENT_SECONDS
    with suppress(OSError, ValueError):  # standard error may be closed
        while not _is_stopped(stop, pause):
            pause, seconds = _TICK_SECONDS, int(time.monotonic() - began)
            newer = takewhile(lambda other: other is not describe, _waits[::-1])
            text = "" if any(other() for other in newer) else describe()
            if not text:
                line = None if line is None else line.close()
            elif sys.stderr and sys.stderr.isatty():
                line = _Line(bar_format="{desc}", leave=False) if line is None else line
                line.set_description_str(f"{text} [{seconds} s]")
            elif seconds >= logged + _LOG_SECONDS:
                logger.info(f"{text}...")
                logged = seconds
        if line is not None:
            line.close()


def _is_stopped(stop: SimpleQueue, seconds: float) -> bool:
    with suppress(Empty):
        stop.get(timeout=seconds)
        return True
    return False
