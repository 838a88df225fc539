"""A schema on real weights, beside transformers with llguidance's own reading of the tokenizer."""

import json

import llguidance.hf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from jaxinfer import LLM
from jaxinfer.text.grammar_source import WHITESPACE
from tests.support.helpers import FEW_BUCKETS, chosen_logprobs, params

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = {"first_name": {"type": "string"}, "occupation": {"type": "string"}, "age": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}


@pytest.mark.hub
def test_tokens_and_logprobs_are_those_of_transformers_under_llguidances_masks():
    llm = LLM(MODEL, dtype="float32", logprobs_mode="processed_logprobs", max_model_len=256, **FEW_BUCKETS)
    sampling = params(structured_outputs={"json": SCHEMA}, max_tokens=60, ignore_eos=False)
    (output,) = llm.chat([{"role": "user", "content": "Invent a person, in JSON."}], sampling, use_tqdm=False)
    (sample,) = output.outputs
    assert sample.finish_reason == "stop" and json.loads(sample.text).keys() == FIELDS.keys()

    with torch.no_grad():
        ids = torch.tensor([output.prompt_token_ids + sample.token_ids[:-1]])
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")(ids).logits[0]
    schema = json.dumps(SCHEMA | {"x-guidance": {"whitespace_pattern": WHITESPACE}})
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {schema}'
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(llm.get_tokenizer()), grammar)
    theirs = []
    for row, token in zip(logits[-len(sample.token_ids) :], sample.token_ids, strict=True):
        row[np.frombuffer(matcher.compute_logit_bias(), np.uint8) == 0] = -torch.inf
        assert row.argmax() == token and matcher.consume_token(token)
        theirs.append(row.log_softmax(0)[token].item())
    error = np.abs(np.subtract(chosen_logprobs(sample), theirs)).max()
    print(f"{sample.text!r}: largest difference {error:.2g}")
    assert error < 1e-3
