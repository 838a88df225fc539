"""The baseline for the policy: the same trainer in plain JAX, with XLA's matmuls and cuDNN's attention.

Like the policy, it loops over stacked layers, computes each again in the backward pass, and makes logits only
for the tokens that are scored, a chunk at a time. It takes sequences of one length, and Llama or Qwen3.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.rope import rope_table
from pallas_kernels.reference import rms_norm

LOGIT_ROWS = 1024


def logprobs(
    config: ModelConfig, weights: Mapping[str, jax.Array], tokens: jax.Array, scored: int
) -> jax.Array:
    """Those of the last `scored` tokens of each row."""
    weights = {name: weight.astype(jnp.bfloat16) for name, weight in weights.items()}
    (count, length), eps = tokens.shape, config.rms_norm_eps
    cos, sin = jnp.split(rope_table(config.rope, config.head_dim, length, jnp.float32)[:, None], 2, -1)
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def rotated(x: jax.Array, gain: jax.Array | None) -> jax.Array:
        a, b = jnp.split(x if gain is None else rms_norm(x, gain, eps), 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    @jax.checkpoint
    def layer(hidden: jax.Array, own: Mapping[str, jax.Array]) -> tuple[jax.Array, None]:
        fused = jnp.concatenate([own[f"self_attn.{name}_proj"] for name in "qkv"])
        qkv = (rms_norm(hidden, own["input_layernorm"], eps) @ fused.T).reshape(
            count, length, -1, config.head_dim
        )
        q, k, v = jnp.split(qkv, [config.num_heads, config.num_heads + config.num_kv_heads], 2)
        q, k = rotated(q, own.get("self_attn.q_norm")), rotated(k, own.get("self_attn.k_norm"))
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        hidden += attended.reshape(count, length, -1) @ own["self_attn.o_proj"].T
        x = rms_norm(hidden, own["post_attention_layernorm"], eps)
        wide = jax.nn.silu(x @ own["mlp.gate_proj"].T) * (x @ own["mlp.up_proj"].T)
        return hidden + wide @ own["mlp.down_proj"].T, None

    @jax.checkpoint
    def head(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        matrix = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
        logits = (rms_norm(chunk[0], weights["model.norm.weight"], eps) @ matrix.T).astype(jnp.float32)
        return jnp.take_along_axis(logits, chunk[1][:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)

    first = "model.layers.0."
    modules = [name.removeprefix(first).removesuffix(".weight") for name in weights if name.startswith(first)]
    stacked = {
        module: jnp.stack([weights[f"model.layers.{i}.{module}.weight"] for i in range(config.num_layers)])
        for module in modules
    }
    hidden, _ = lax.scan(layer, weights["model.embed_tokens.weight"][tokens], stacked)
    rows = scored * max(n for n in range(1, max(1, LOGIT_ROWS // scored) + 1) if count % n == 0)
    chunks = (
        hidden[:, -scored - 1 : -1].reshape(-1, rows, config.hidden_size),
        tokens[:, -scored:].reshape(-1, rows),
    )
    return lax.map(head, chunks).reshape(count, scored)
