"""Pages that a sliding window has left behind, given to other positions while the request still runs."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxinfer.engine.limits import Limits, Window
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.verify.subject import Row, Subject
from jaxinfer.verify.traffic import NEW_TOKENS, Traffic

_ENDLESS = 2**31  # a window that leaves nothing behind
_CHUNK = 128


def never_freeing(windows: Sequence[Window]) -> tuple[Window, ...]:
    return tuple(window._replace(size=_ENDLESS) for window in windows)


def pool_of(blocks: int, limits: Limits) -> dict[str, Any]:
    """Limits under which this many blocks fill up, as no window gives pages back to the main pool."""
    if blocks * limits.main_tables >= limits.pages:
        return {"pages": limits.pages}
    windows = tuple(window if window.pages else window._replace(size=_ENDLESS) for window in limits.windows)
    return {"pages": blocks * limits.main_tables, "windows": windows}


def windows_row(subject: Subject) -> Row:
    name, limits = "pages behind a sliding window freed and reused", subject.layout.limits
    if not limits.windows:
        return Row(name, None, "it takes a model whose window is shorter than max_model_len")
    size, chunk = limits.page_size, min(_CHUNK, limits.step_rows)
    whole = replace(limits, windows=never_freeing(limits.windows))
    window, longest = max(window.size for window in limits.windows), whole.longest
    length = min(window + 1024, subject.layout.max_length, longest) - NEW_TOKENS
    if length < window + 2 * size:
        return Row(name, None, f"it takes a max_model_len and a pool of {window + 2 * size + NEW_TOKENS}")

    rng = random.Random(3)
    prompt = [rng.randrange(subject.vocab_size) for _ in range(length)]
    sampled = SamplingParams(max_tokens=NEW_TOKENS, logprobs=subject.logprobs, ignore_eos=True)
    prompts = [prompt, prompt, prompt[: -size - 1]]  # the later ones find the first one's last window cached
    traffic = Traffic(prompts, [replace(sampled, seed=seed) for seed in range(len(prompts))])
    kept = subject.run(traffic, windows=whole.windows)

    # The smallest pools that hold one of them, so that whatever is freed is soon written over.
    tight = replace(limits, step_rows=chunk)
    held = [limits.ranks * tight.most_held(window.size) for window in limits.windows]
    windows = tuple(w._replace(pages=min(w.pages, n)) for w, n in zip(limits.windows, held, strict=True))
    sizes = range(limits.ranks, limits.pages + 1, limits.ranks)
    pages = next(n for n in sizes if replace(tight, pages=n, windows=windows).longest >= length + NEW_TOKENS)
    freed = subject.run(traffic, step_rows=chunk, pages=pages, windows=windows)
    count = freed.stats.freed_window_pages
    return Row(name, count > kept.stats.freed_window_pages, f"{count} pages freed", kept.difference(freed))
