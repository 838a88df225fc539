"""A thread that runs calls in order, and that Ctrl-C in a caller cannot wedge.

Ctrl-C raises between any two bytecodes, so it can leave one of `threading`'s conditions or semaphores held,
as in `ThreadPoolExecutor.submit` and `Future.result`. A queue and a plain lock are C, and cannot be torn.
"""

import atexit
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_running: dict[threading.Thread, SimpleQueue] = {}
_exiting = threading.Event()


class _Outcome(Future[T]):
    def __init__(self) -> None:
        super().__init__()
        unsettled = self._unsettled = threading.Lock()
        unsettled.acquire()
        self.add_done_callback(lambda _: unsettled.release())

    def result(self, timeout: float | None = None) -> T:
        if timeout is None:
            with self._unsettled:  # after this, the other thread needs the future's condition no more
                pass
        try:
            return super().result(timeout)
        finally:
            del self  # or an error's traceback would lead back to the error, and keep all that it saw


class CallThread:
    """It ends once nothing refers to it. Python's exit waits for the calls that are queued."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue = SimpleQueue()
        self._feeder: int | None = None  # the thread that is inside `feed`
        weakref.finalize(self, self._calls.put, None)
        thread = threading.Thread(target=_serve, args=(self._calls,), name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # it tore the wait inside `start`
                raise error.__context__ from None
            raise
        _running[thread] = self._calls

    def start(self, function: Callable[..., T], *args: Any) -> Future[T]:
        if _exiting.is_set():
            raise RuntimeError("Python is exiting, so jaxinfer takes no more work.")
        if self._feeder == threading.get_ident():
            raise RuntimeError(
                "An iterable cannot use the LLM that is reading it. Make that call beforehand."
            )
        outcome: Future[T] = _Outcome()
        self._calls.put((outcome, function, args))
        return outcome

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.start(function, *args).result()

    def feed(self, consume: Callable[[Iterator[Any]], T], items: Iterable[Any]) -> T:
        """Runs `consume` as one call, on items that the caller's thread makes, each when it is wanted."""
        wanted: SimpleQueue[bool] = SimpleQueue()
        made: SimpleQueue[list | None] = SimpleQueue()  # an item, none at the end, or None after a failure

        def received() -> Iterator[Any]:
            while True:
                wanted.put(True)
                if (box := made.get()) is None:
                    raise InterruptedError
                if not box:
                    return
                yield box.pop()

        def run() -> T:
            try:
                return consume(received())
            finally:
                wanted.put(False)

        source = iter(items)
        try:
            outcome = self.start(run)
            while wanted.get():
                self._feeder = threading.get_ident()
                box = list(itertools.islice(source, 1))
                self._feeder = None
                made.put(box)
        except BaseException:
            self._feeder = None
            made.put(None)
            raise
        try:
            return outcome.result()
        finally:
            del outcome  # as in `_Outcome.result`


def _serve(calls: SimpleQueue) -> None:
    while call := calls.get():
        _run(*call)
        del call  # an idle thread must keep no model alive
    _running.pop(threading.current_thread(), None)


def _run(outcome: Future, function: Callable[..., Any], args: tuple) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)
            del outcome  # as in `_Outcome.result`


@atexit.register
def finish_all() -> None:
    """A thread that was still in XLA as Python ended would crash the process."""
    _exiting.set()
    for thread, calls in _running.copy().items():
        calls.put(None)
        thread.join()
