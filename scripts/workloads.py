"""The benchmark model and the timing that the scripts share."""

import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from jaxinfer import LLM, SamplingParams

LLAMA_3_1_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-05,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "eos_token_id": 128001,
    "dtype": "bfloat16",
}

_rng = random.Random(0)


def save_benchmark_model(folder: str) -> None:
    """Llama-3.1-8B's config, and a tokenizer of its size so that detokenising is timed too."""
    Path(folder, "config.json").write_text(json.dumps(LLAMA_3_1_8B))
    words = models.WordLevel({f"t{i}": i for i in range(LLAMA_3_1_8B["vocab_size"])}, unk_token="t0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="t128001").save_pretrained(folder)


def benchmark_llm(model: str | None, **options: Any) -> LLM:
    """That model or, by default, the benchmark's shape with random weights."""
    if model:
        return LLM(model, **options)
    with tempfile.TemporaryDirectory() as folder:
        save_benchmark_model(folder)
        return LLM(folder, load_format="dummy", **options)


def prompt(length: int) -> list[int]:
    """Fresh random ids, so that the prefix cache hits only where a workload shares a prefix on purpose."""
    return [_rng.randrange(10000) for _ in range(length)]


def seconds(llm: LLM, prompts: Sequence[list[int]], lengths: Sequence[int], **sampling: Any) -> float:
    params = [SamplingParams(**{"temperature": 0} | sampling, ignore_eos=True, max_tokens=n) for n in lengths]
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    import sys

    Path(sys.argv[1]).mkdir()
    save_benchmark_model(sys.argv[1])
