"""Time jaxinfer and `transformers.generate` on the CPU, in one run.

A figure is output tokens per second over a whole call, prefill included: the best of three runs.
"""

import random
from argparse import ArgumentParser
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from jaxinfer import LLM, SamplingParams
from scripts.command import report
from scripts.workloads import timed

PROMPT_TOKENS, NEW_TOKENS = 32, 96


def with_transformers(model: Any, prompts: list[list[int]]) -> None:
    ids, lengths = torch.tensor(prompts), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


def main(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name, rng = parser.parse_args().model, random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    engines: dict[str, Any] = {
        "jaxinfer": partial(LLM(name).generate, sampling_params=params, use_tqdm=False)
    }
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        engines[f"transformers {dtype}"] = partial(with_transformers, model)
    for batch in (1, 16):
        best = dict.fromkeys(engines, 0.0)
        for _ in range(3):  # taking turns, so that a busy moment costs each engine alike
            prompts = [[rng.randrange(10, 10000) for _ in range(PROMPT_TOKENS)] for _ in range(batch)]
            for engine, generate in engines.items():
                best[engine] = max(best[engine], batch * NEW_TOKENS / timed(generate, prompts)[1])
        report(f"{batch}x{PROMPT_TOKENS}", **best)
