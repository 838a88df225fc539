"""Real weights of the families that are too large for every run. SmolLM3 needs 15 GB of memory."""

import gc
import json

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from tests.contract.test_accuracy import TEXT, our_logprobs, their_logprobs
from tests.support.calls import tool

pytestmark = [pytest.mark.hub, pytest.mark.exhaustive]

SMOLLM_3 = "HuggingFaceTB/SmolLM3-3B"
SIZES = {
    "max_model_len": 1280,
    "num_gpu_blocks_override": 81,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 128,
}


@pytest.mark.parametrize("model", ["allenai/OLMo-2-0425-1B-Instruct", SMOLLM_3])
def test_it_agrees_with_transformers(model):
    llm = LLM(model, dtype="float32", **SIZES)
    tokens, ours = our_logprobs(llm, llm.get_tokenizer().encode(TEXT))
    del llm  # one model at a time
    gc.collect()
    error = np.abs(ours - their_logprobs(model, "float32", tokens)).max()
    print(f"largest difference over {len(ours)} tokens: {error:.2g}")
    assert error < 1e-3


@pytest.mark.filterwarnings("error:The chat template leaves out")
def test_smollm3_thinks_calls_a_tool_and_uses_its_answer():
    llm, tools = LLM(SMOLLM_3, **SIZES), [tool("get_temperature", city={"type": "string"})]
    messages = [{"role": "system", "content": "Think briefly, in one sentence."}]
    messages += [{"role": "user", "content": "How warm is it in Oslo now?"}]

    def reply(**options):
        params = SamplingParams(temperature=0, max_tokens=300)
        (output,) = llm.chat(
            messages, params, use_tqdm=False, tools=tools, reasoning_parser="qwen3", **options
        )
        print(repr(output.outputs[0].text))
        return output.outputs[0]

    first = reply()
    (call,) = first.tool_calls
    assert first.reasoning and "<" not in (first.content or "")
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Oslo"})
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "17 degrees Celsius"},
    ]
    assert "17" in reply(chat_template_kwargs={"enable_thinking": False}).content
