"""What the end-to-end tests share."""

import random
import struct

from jaxinfer import LLM, SamplingParams

# One set of sizes, so that most tests share their compiled programs.
SIZES = {"max_model_len": 1280, "num_gpu_blocks_override": 256, "block_size": 16, "max_num_seqs": 16}
SIZES["max_num_batched_tokens"] = 256
# Each bucket costs a compilation, and so does each size of pool. Prefer these to sizes of a test's own.
FEW_BUCKETS = {"max_num_seqs": 4, "max_num_batched_tokens": 16}
SMALL_POOL = {"max_num_seqs": 8, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 80}


def small_llm(model, **options):
    return LLM(model, **SIZES | options)


def random_ids(seed, length, vocab_size=256):
    rng = random.Random(seed)
    return [rng.randrange(vocab_size) for _ in range(length)]


def params(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12, "logprobs": 2, "ignore_eos": True} | options)


def generate(llm, prompts, sampling=None):
    return llm.generate(prompts, sampling or params(), use_tqdm=False)


def logprob_bits(positions):
    return [
        found and [(token, struct.pack("d", p.logprob), p.rank) for token, p in found.items()]
        for found in positions or []
    ]


def bits(outputs):
    """Everything that the contract covers, with floats as their bytes."""
    return [
        (
            logprob_bits(output.prompt_logprobs),
            [(c.token_ids, c.text, c.finish_reason, logprob_bits(c.logprobs)) for c in output.outputs],
        )
        for output in outputs
    ]


def chosen_logprobs(completion):
    return [
        found[token].logprob for token, found in zip(completion.token_ids, completion.logprobs, strict=True)
    ]
