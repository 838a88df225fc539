"""An EAGLE draft head's arithmetic, in one form for all its checkpoint layouts."""

from dataclasses import dataclass
from typing import Literal

from jaxinfer.models.config import ModelConfig

DRAFT_EMBEDDING = "embed_tokens.weight"
FC_BIAS = "fc.bias"
OFFSETS = "d2t"  # integers: draft token i is the target's token i + d2t[i]


@dataclass(frozen=True)
class EagleConfig:
    version: Literal[1, 3]
    # One layer, with the target's vocabulary and its own RoPE. Its max_length is only what it was trained on.
    decoder: ModelConfig
    draft_vocab_size: int
    target_hidden_size: int
    # EAGLE-3: the target's layers whose entering residual streams are joined, in this order.
    taps: tuple[int, ...] = ()
    has_embedding: bool = False  # otherwise it uses the target's
    fc_bias: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, by its canonical name. Linear layers are [out, in]."""
        hidden = self.decoder.hidden_size
        joined = len(self.taps) * self.target_hidden_size
        shapes: dict[str, tuple[int, ...]] = {}
        if self.has_embedding:
            shapes[DRAFT_EMBEDDING] = (self.decoder.vocab_size, hidden)
        shapes["fc.weight"] = (hidden, 2 * hidden if self.version == 1 else joined)
        if self.fc_bias:
            shapes[FC_BIAS] = (hidden,)
        for name, shape in self.decoder.tensor_shapes().items():
            if name.startswith("model.layers.0."):
                shapes[name.removeprefix("model.")] = shape
        if self.version == 1:
            del shapes["layers.0.input_layernorm.weight"]
            return shapes

        for projection in "qkv":  # each reads the embedding and the state side by side
            name = f"layers.0.self_attn.{projection}_proj.weight"
            shapes[name] = (shapes[name][0], 2 * hidden)
        shapes["layers.0.hidden_norm.weight"] = shapes["norm.weight"] = (hidden,)
        shapes["lm_head.weight"] = (self.draft_vocab_size, hidden)
        shapes[OFFSETS] = (self.draft_vocab_size,)
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (joined,)
        if self.fc_norm:
            shapes |= {f"fc_norm.{tap}.weight": (self.target_hidden_size,) for tap in range(len(self.taps))}
        return shapes
