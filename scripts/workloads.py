"""The benchmark model in jaxinfer, and the timing that the scripts share."""

import tempfile
from collections.abc import Sequence
from typing import Any

import standard
from standard import DEFAULT_SHAPE, SHAPES, Engine, prompt, save_tokenizer

from jaxinfer import LLM, SamplingParams
from jaxinfer.checkpoint import open_checkpoint

__all__ = ["as_engine", "benchmark_llm", "prompt", "seconds"]


def benchmark_llm(model: str | None, shape: str = DEFAULT_SHAPE, **options: Any) -> LLM:
    """That model or, without one, that shape with random weights."""
    if model:
        return LLM(model, **options)
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder, open_checkpoint(SHAPES[shape]).config.vocab_size)
        return LLM(SHAPES[shape], load_format="dummy", tokenizer=folder, **options)


def as_engine(llm: LLM) -> Engine:
    def generate(prompts: Sequence[list[int]], params: list[SamplingParams]) -> list[list[int]]:
        return [output.outputs[0].token_ids for output in llm.generate(prompts, params, use_tqdm=False)]

    return Engine(SamplingParams, generate)


def seconds(llm: LLM, prompts: Sequence[list[int]], lengths: Sequence[int], **sampling: Any) -> float:
    return standard.seconds(as_engine(llm), prompts, lengths, **sampling)
