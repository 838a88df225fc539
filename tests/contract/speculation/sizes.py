"""Engines with few buckets, since each drafter brings programs of its own to compile."""

from jaxinfer import LLM
from tests.support import helpers

SIZES = helpers.SIZES | {"max_model_len": 576, "max_num_seqs": 4, "max_num_batched_tokens": 16}


def small_llm(model, **options):
    return LLM(model, **SIZES | options)
