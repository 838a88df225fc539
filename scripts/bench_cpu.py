"""Time jaxinfer and `transformers.generate` on the CPU in one run: a JSON line for each batch size.

A figure is output tokens per second over a whole call, prefill included: the best of three runs.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from jaxinfer import LLM, SamplingParams

PROMPT_TOKENS, NEW_TOKENS = 32, 96
Generate = Callable[[list[list[int]]], object]


def with_transformers(model: Any, prompts: list[list[int]]) -> None:
    ids = torch.tensor(prompts)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    engines: dict[str, Generate] = {
        "jaxinfer": partial(LLM(name).generate, sampling_params=params, use_tqdm=False)
    }
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        engines[f"transformers {dtype}"] = partial(with_transformers, model)

    rng = random.Random(0)
    for batch in (1, 16):
        best = dict.fromkeys(engines, 0.0)
        for _ in range(3):  # taking turns, so that a busy moment costs each engine alike
            prompts = [[rng.randrange(10, 10000) for _ in range(PROMPT_TOKENS)] for _ in range(batch)]
            for engine, generate in engines.items():
                start = time.perf_counter()
                generate(prompts)
                best[engine] = max(best[engine], round(batch * NEW_TOKENS / (time.perf_counter() - start), 1))
        print(json.dumps({"requests": batch} | best), flush=True)


if __name__ == "__main__":
    main()
