"""The one thread on which an engine touches JAX and its own state.

A caller's mesh, trace and settings are local to the caller's thread, so they do not reach this one. Nor
does Ctrl-C, so a step is never torn. Calls from several threads simply queue.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_pinned = ExitStack()  # never closed, so each setting lasts as long as its thread


def _pin_settings() -> None:
    """Override, for this thread alone, what the host program set for all threads."""
    for setting in (
        jax.enable_x64(False),
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        _pinned.enter_context(setting)


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "jaxinfer", initializer=_pin_settings)

    def start(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._thread.submit(function, *args)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.start(function, *args).result()

    def iterate(self, work: Iterator[T]) -> Iterator[T]:
        """Advance `work` one item a call, so that Ctrl-C stops it soon and others get their turn."""
        done: Any = object()
        while (item := self.call(next, work, done)) is not done:
            yield item
