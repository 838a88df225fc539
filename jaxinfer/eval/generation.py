"""Turns the `generation_kwargs` of lm-eval's requests into sampling parameters."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs

from jaxinfer.sampling_params import SamplingParams


def sampling_params(
    requests: Sequence[Instance], max_gen_toks: int, seed: int, eos_text: str | None
) -> Iterator[SamplingParams]:
    """Each request gets a seed of its own, so that neither other tasks nor --limit change its sample."""
    repeats: Counter[str] = Counter()
    for request in requests:
        context, given = request.args
        try:
            params = _read(given, max_gen_toks, eos_text)
        except ValueError as error:
            raise ValueError(f"In the generation_kwargs of {request.task_name}: {error}") from None
        base = seed if params.seed is None else params.seed
        identity = json.dumps([base, request.task_name, request.doc_id, context])
        params.seed = int.from_bytes(hashlib.sha256(f"{identity} {repeats[identity]}".encode()).digest()[:8])
        repeats[identity] += 1
        yield params


def _read(given: Mapping[str, Any], max_gen_toks: int, eos_text: str | None) -> SamplingParams:
    options = normalize_gen_kwargs(dict(given), max_gen_toks)
    if options.pop("num_beams", 1) != 1:
        raise ValueError("jaxinfer has no beam search. Pass --gen_kwargs num_beams=1.")
    if options.pop("n", 1) != 1:
        raise ValueError(
            "lm-eval reads one sample a request, so n must be 1. For more, set the task's repeats."
        )
    stop = options.pop("stop", None) or []
    stops = [*options.pop("until"), *(stop if isinstance(stop, list) else [stop]), eos_text]
    defaults = {
        "max_tokens": options.pop("max_gen_toks"),
        "temperature": 1.0 if options.pop("do_sample") else 0.0,
        "stop": [text for text in stops if text],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    return SamplingParams(**defaults | options)
