"""The progress bar of a call or a batch file: finished prompts, and the speed in tokens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jaxinfer.engine.stats import Stats
from jaxinfer.system.progress import waiting


@contextmanager
def showing_speed(bar: Any, stats: Stats, compiling: Callable[[], str]) -> Iterator[None]:
    """Keeps a tqdm bar moving while no prompt finishes. Compiling is explained, and left out of the speed."""
    start = last = time.monotonic(), stats.generated_tokens, stats.computed_tokens
    paused = 0.0

    def tick() -> str:
        nonlocal last, paused
        now = time.monotonic(), stats.generated_tokens, stats.computed_tokens
        if activity := compiling():
            paused += now[0] - last[0]
        last = now
        seconds, generated, computed = (after - before for before, after in zip(start, now, strict=True))
        if computed and seconds > paused and hasattr(bar, "set_postfix_str"):
            read, written = (
                count / (seconds - paused) for count in (max(computed - generated, 0), generated)
            )
            bar.set_postfix_str(f"{read:.0f} tokens/s in, {written:.0f} tokens/s out", refresh=False)
            bar.update(0)
        return activity

    with waiting(tick):
        yield
    tick()
