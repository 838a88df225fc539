"""Rollouts at temperature 0.9, scored exactly, before and after new weights come in from a Flax state."""

import sys

import jax
from flax import nnx
from safetensors.flax import load_file
from transformers.utils import cached_file

from jaxinfer import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model, logprobs_mode="processed_logprobs")
params = SamplingParams(temperature=0.9, n=4, max_tokens=24, logprobs=0)
prompt = "The three primary colours are"

# A trainer's state: its paths spell the Hugging Face names.
tensors = load_file(str(cached_file(model, "model.safetensors")))
state = nnx.from_flat_state(
    {tuple(name.split(".")): nnx.Param(w.astype("float32")) for name, w in tensors.items()}
)

for _ in range(2):
    rollouts = llm.generate(prompt, params, use_tqdm=False)[0].outputs
    scores = llm.score(prompt, [rollout.token_ids for rollout in rollouts], params, use_tqdm=False)
    gap = max(
        abs(sampled[token].logprob - scored)
        for rollout, score in zip(rollouts, scores, strict=True)
        for token, sampled, scored in zip(
            rollout.token_ids, rollout.logprobs or [], score.logprobs, strict=True
        )
    )
    print(f"fingerprint {llm.fingerprint}: the largest gap between sampled and scored logprobs is {gap}")

    llm.sleep()  # the trainer gets the engine's memory
    state = jax.tree.map(lambda weight: weight * 0.99, state)  # in place of an optimiser step
    llm.update_weights(state)
    llm.wake_up()
