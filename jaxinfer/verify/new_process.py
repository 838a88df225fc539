"""Runs a generator in a process of its own, which never outlasts its use and is never waited for in vain."""

import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self


class NewProcess:
    """An iterator over what `work(*args)` yields there. It raises the refusals that `work` does."""

    def __init__(self, work: Callable[..., Iterator[Any]], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        # As bytes, so that its slow imports come after the process is set up.
        self._process = context.Process(target=_run, args=(theirs, pickle.dumps((work, args))), daemon=True)
        with theirs:
            self._process.start()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        Thread(target=self._listen, args=(ours,), daemon=True).start()  # a full pipe would stall the work

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        answer = self._answers.get()
        if not isinstance(answer, Exception):
            return answer
        if isinstance(answer, EOFError):
            self._process.join()
            raise ValueError(
                f"A process that verify started ended with status {self._process.exitcode}. "
                "If it printed no error above, it may have run out of memory: free some."
            )
        self.end()
        raise answer

    def end(self) -> None:
        """Its memory is free once this returns."""
        self._process.kill()
        self._process.join()

    def _listen(self, pipe: Connection) -> None:
        try:
            with pipe:
                while True:
                    self._answers.put(pipe.recv())
        except (EOFError, OSError):
            self._answers.put(EOFError())


def _run(pipe: Connection, pickled: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends us
    # transformers takes seconds to import PyTorch wherever it finds it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    # The parent has the terminal, and gives the same warnings.
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere), suppress(BrokenPipeError):
        work, args = pickle.loads(pickled)
        try:
            for answer in work(*args):
                pipe.send(answer)
        except ValueError as error:
            pipe.send(ValueError(str(error)))
        else:
            pipe.send(StopIteration())
