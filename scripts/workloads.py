"""The benchmark model in jaxinfer, and the timing that the scripts share."""

import tempfile
from collections.abc import Sequence
from typing import Any

import standard
from standard import SHAPE, Engine, prompt, save_tokenizer

from jaxinfer import LLM, SamplingParams
from jaxinfer.checkpoint import open_checkpoint

__all__ = ["CONFIG", "SHAPE", "as_engine", "benchmark_llm", "prompt", "seconds"]

CONFIG = open_checkpoint(SHAPE).config


def benchmark_llm(model: str | None, **options: Any) -> LLM:
    """That model or, by default, the benchmark's shape with random weights."""
    if model:
        return LLM(model, **options)
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder, CONFIG.vocab_size)
        return LLM(SHAPE, load_format="dummy", tokenizer=folder, **options)


def as_engine(llm: LLM) -> Engine:
    def generate(prompts: Sequence[list[int]], params: list[SamplingParams]) -> list[list[int]]:
        return [output.outputs[0].token_ids for output in llm.generate(prompts, params, use_tqdm=False)]

    return Engine(SamplingParams, generate)


def seconds(llm: LLM, prompts: Sequence[list[int]], lengths: Sequence[int], **sampling: Any) -> float:
    return standard.seconds(as_engine(llm), prompts, lengths, **sampling)
