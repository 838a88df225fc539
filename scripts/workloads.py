"""The benchmark model and the timing that the scripts share."""

import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from jaxinfer import LLM, SamplingParams
from jaxinfer.checkpoint import open_checkpoint

SHAPE = Path(__file__).with_name("llama-3.1-8b")
CONFIG = open_checkpoint(SHAPE).config
_rng = random.Random(0)


def benchmark_llm(model: str | None, **options: Any) -> LLM:
    """That model or, by default, the benchmark's shape with random weights."""
    if model:
        return LLM(model, **options)
    words = models.WordLevel({f"t{i}": i for i in range(CONFIG.vocab_size)}, unk_token="t0")
    with tempfile.TemporaryDirectory() as folder:  # with a tokenizer, detokenising is timed too
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="t128001").save_pretrained(
            folder
        )
        return LLM(SHAPE, load_format="dummy", tokenizer=folder, **options)


def prompt(length: int) -> list[int]:
    """Fresh random ids, so that the prefix cache hits only where a workload shares a prefix on purpose."""
    return [_rng.randrange(10000) for _ in range(length)]


def seconds(llm: LLM, prompts: Sequence[list[int]], lengths: Sequence[int], **sampling: Any) -> float:
    params = [SamplingParams(**{"temperature": 0} | sampling, ignore_eos=True, max_tokens=n) for n in lengths]
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start
