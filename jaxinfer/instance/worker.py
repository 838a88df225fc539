"""The one thread on which an engine touches JAX and its own state.

A caller's mesh, trace and settings are local to the caller's thread, so they do not reach this one. Nor
does Ctrl-C, so a step is never torn. Calls from several threads simply queue.
"""

import atexit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import jax

from jaxinfer.system.call_thread import CallThread, finish_all

T = TypeVar("T")

atexit.register(finish_all)  # again, so that it runs before JAX drops its backends

_pinned = ExitStack()  # never closed, so each setting lasts as long as its thread


@contextmanager
def tracing_settings() -> Iterator[None]:
    """JAX's defaults for what decides the types and the arithmetic of a traced function."""
    with (
        jax.enable_x64(False),
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def _pin_settings() -> None:
    """Override, for this thread alone, what the host program set for all threads."""
    for setting in (
        tracing_settings(),
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        _pinned.enter_context(setting)


class Worker(CallThread):
    def __init__(self) -> None:
        super().__init__("jaxinfer")
        self.call(_pin_settings)

    def iterate(self, work: Iterator[T]) -> Iterator[T]:
        """Advance `work` one item a call, so that Ctrl-C stops it soon and others get their turn."""
        done: Any = object()
        while (item := self.call(next, work, done)) is not done:
            yield item
