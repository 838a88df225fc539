"""Gradients and entropy, against transformers' in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from jaxinfer import LLM
from tests.support.helpers import params, random_ids, small_llm
from tests.support.marks import EXHAUSTIVE_ON_A_CPU
from tests.support.tiny import save_model

pytestmark = pytest.mark.gpu_rl

TEMPERATURE, TOP_K, BONUS = 0.7, 200, 0.3
# Samples that share a prompt, more rows than one chunk of logits, and tokens both kept and not.
PROMPTS = [random_ids(0, 128)] * 3 + [random_ids(1, 5)]
CONTINUATIONS = [random_ids(2 + i, length) for i, length in enumerate([70, 1, 40, 30])]
ADVANTAGES = np.array([1.0, -2.0, 0.5, 1.5], np.float32)


def theirs(model, dtype, top_k):
    network, entropies = AutoModelForCausalLM.from_pretrained(model, dtype=dtype), []
    network.get_input_embeddings().padding_idx = None  # or that token's embedding would get no gradient
    for prompt, continuation, advantage in zip(PROMPTS, CONTINUATIONS, ADVANTAGES, strict=True):
        logits = network(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1].float()
        if top_k:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
        distribution = torch.distributions.Categorical(logits=logits / TEMPERATURE)
        logprobs = distribution.log_prob(torch.tensor(continuation))
        (advantage * logprobs[logprobs.isfinite()].sum() + BONUS * distribution.entropy().sum()).backward()
        entropies += distribution.entropy().tolist()
    return {name: x.grad.float().numpy() for name, x in network.named_parameters()}, entropies


def ours(llm, top_k):
    policy = llm.policy()
    batch = policy.pack(PROMPTS, CONTINUATIONS, params(temperature=TEMPERATURE, top_k=top_k))

    def objective(weights, batch):
        logprobs, entropy = policy.logprobs_and_entropy(weights, batch)
        # It is -inf if a token is outside the kept set, which must harm no gradient.
        return (logprobs * jnp.asarray(ADVANTAGES)[batch.sequence] + BONUS * entropy).sum(), (
            logprobs,
            entropy,
        )

    gradients, (logprobs, entropy) = policy.jit(jax.grad(objective, has_aux=True))(policy.weights(), batch)
    assert np.isinf(logprobs).any() == bool(top_k)
    return gradients, np.asarray(entropy)[batch.mask]


def largest_error(found, expected):
    assert found.keys() == expected.keys()
    return max(np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in expected.items())


MODELS = {
    "qwen3, tied, with biases and a window": {
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "attention_bias": True,
    }
    | {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 0},
    "granite": {"model_type": "granite", "attention_multiplier": 0.1, "residual_multiplier": 0.3}
    | {"embedding_multiplier": 11.0, "logits_scaling": 3.0},
}


@pytest.mark.parametrize("name", [next(iter(MODELS)), pytest.param("granite", marks=pytest.mark.exhaustive)])
def test_in_float32(tmp_path, name):
    model = save_model(tmp_path, **MODELS[name])
    gradients, entropy = ours(small_llm(model, dtype="float32", logprobs_mode="processed_logprobs"), TOP_K)
    their_gradients, their_entropy = theirs(model, "float32", TOP_K)
    assert largest_error(gradients, their_gradients) < 1e-4
    np.testing.assert_allclose(entropy, their_entropy, atol=1e-4)


@pytest.mark.parametrize("name", [pytest.param(name, marks=EXHAUSTIVE_ON_A_CPU) for name in MODELS])
def test_in_bfloat16_they_are_as_close_as_transformers_own(tmp_path, name):
    model = save_model(tmp_path, **MODELS[name])
    exact, _ = theirs(model, "float32", 0)
    our_error = largest_error(ours(small_llm(model, logprobs_mode="processed_logprobs"), 0)[0], exact)
    their_error = largest_error(theirs(model, "bfloat16", 0)[0], exact)
    print(f"largest relative error {our_error:.2g}, against transformers' {their_error:.2g}")
    assert our_error < 1.5 * their_error


@pytest.mark.hub
@pytest.mark.exhaustive
def test_a_real_model():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    gradients, _ = ours(
        LLM(model, dtype="float32", logprobs_mode="processed_logprobs", max_model_len=1024), 0
    )
    error = largest_error(gradients, theirs(model, "float32", 0)[0])
    print(f"largest relative error {error:.2g}")
    assert error < 1e-3
