"""Adds the speed in tokens to the progress bar of a call or a batch file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from jaxinfer.engine.stats import Stats
from jaxinfer.system.progress import waiting


@contextmanager
def showing_speed(bar: Any, stats: Stats, compiling: Callable[[], str]) -> Iterator[None]:
    """Keeps a bar moving while no prompt finishes. Compiling is explained, and left out of the speed."""
    generated, computed, last, seconds = stats.generated_tokens, stats.computed_tokens, time.monotonic(), 0.0

    def tick() -> str:
        nonlocal last, seconds
        activity, now = compiling(), time.monotonic()
        last, seconds = now, seconds + (now - last) * (not activity)
        written = stats.generated_tokens - generated
        read = max(stats.computed_tokens - computed - written, 0)
        if isinstance(bar, tqdm) and seconds and (read or written):
            bar.set_postfix_str(
                f"{read / seconds:.0f} tokens/s in, {written / seconds:.0f} out", refresh=False
            )
            if sys.stderr.isatty():
                bar.refresh(nolock=True)  # Ctrl-C in the caller can leave the lock held
        return activity

    with waiting(tick):
        yield
        tick()
