"""What a config.json says about a model's arithmetic, in one form for all families and versions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jaxinfer.models._settings import count, flag, number
from jaxinfer.models.families import (
    layer_features,
    layer_windows,
    multipliers,
    stored_module,
    with_family_defaults,
)
from jaxinfer.models.quantization import STORED_DTYPES, Scheme, SchemeRules
from jaxinfer.models.rope import RopeConfig
from jaxinfer.models.state import PagedKV
from jaxinfer.options.values import refusal

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# A layer's linear modules, grouped by the input that they share. The keys are fields of LayerConfig.
LINEAR_GROUPS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


@dataclass(frozen=True)
class LayerConfig:
    """What may differ between the layers of one model."""

    window: int | None = None  # query i sees the keys j with i - window < j <= i
    qkv: Scheme | None = None
    o: Scheme | None = None
    gate_up: Scheme | None = None
    down: Scheme | None = None


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    max_length: int
    tie_word_embeddings: bool
    rope: RopeConfig
    layers: tuple[LayerConfig, ...]
    head_scheme: Scheme | None = None
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    residual_multiplier: float = 1.0  # of what attention and the MLP add to the hidden state
    logits_scaling: float = 1.0  # divides the logits

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the contents of a config.json from transformers 4 or 5, or raises ValueError."""
        config = with_family_defaults(config)
        hidden_size = count(config, "hidden_size")
        num_heads = count(config, "num_attention_heads")
        num_kv_heads = count(config, "num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise ValueError(
                f"num_attention_heads ({num_heads}) must be a multiple of "
                f"num_key_value_heads ({num_kv_heads})"
            )
        if config.get("head_dim") is None and hidden_size % num_heads:
            raise ValueError(
                f"hidden_size ({hidden_size}) must be a multiple of num_attention_heads ({num_heads}) "
                "unless head_dim is given"
            )
        head_dim = count(config, "head_dim", hidden_size // num_heads)
        if head_dim % 2:
            raise ValueError(f"head_dim ({head_dim}) must be even, because RoPE rotates pairs")
        tied = flag(config, "tie_word_embeddings")
        num_layers = count(config, "num_hidden_layers")
        trained_length = count(config, "max_position_embeddings", 2048)
        rope = RopeConfig.from_hf(config, trained_length)
        rules = SchemeRules.from_hf(config)
        return cls(
            model_type=config["model_type"],
            vocab_size=count(config, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=count(config, "intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rms_norm_eps=number(config, "rms_norm_eps", 1e-6),
            max_length=rope.max_length(trained_length),
            tie_word_embeddings=tied,
            rope=rope,
            layers=tuple(
                _read_layer(config["model_type"], index, window, rules)
                for index, window in enumerate(layer_windows(config, num_layers))
            ),
            head_scheme=_read_head_scheme(rules, tied),
            **layer_features(config),
            **multipliers(config),
        )

    def state_of(self, layer: LayerConfig) -> PagedKV:
        return PagedKV(self.num_kv_heads, self.head_dim, layer.window)

    @property
    def states(self) -> tuple[PagedKV, ...]:
        """Each layer's."""
        return tuple(map(self.state_of, self.layers))

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        """Those that divide every layer's KV heads."""
        common = math.gcd(*(state.heads for state in self.states))
        return [size for size in range(1, common + 1) if common % size == 0]

    def quantized(self, kind: str) -> "ModelConfig":
        """With per-channel weights and dynamic activations in every linear layer but the head."""
        if not isinstance(kind, str) or kind not in STORED_DTYPES:
            raise refusal("quantization", "'int8' or 'fp8'", kind)
        return self._with_layer_scheme(Scheme(kind))

    def unquantized(self) -> "ModelConfig":
        return replace(self._with_layer_scheme(None), head_scheme=None)

    def _with_layer_scheme(self, scheme: Scheme | None) -> "ModelConfig":
        schemes: dict[str, Any] = dict.fromkeys(LINEAR_GROUPS, scheme)
        return replace(self, layers=tuple(replace(layer, **schemes) for layer in self.layers))

    @lru_cache(8)  # noqa: B019 (a streamed update asks for each tensor)
    def schemes(self) -> Mapping[str, Scheme]:
        """Each quantised module, such as model.layers.0.mlp.up_proj, with its scheme."""
        found = {
            module: getattr(layer, group)
            for index, layer in enumerate(self.layers)
            for group in LINEAR_GROUPS
            for module in linear_modules(index, group)
        }
        found["lm_head"] = self.head_scheme
        return {module: scheme for module, scheme in found.items() if scheme}

    @lru_cache(8)  # noqa: B019
    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor, by its Hugging Face name or, if stored fused, Llama's. Linears are [out, in]."""
        embedding, layer = (self.vocab_size, self.hidden_size), self._layer_shapes()
        modules: dict[str, tuple[tuple[int, ...], bool]] = {"model.embed_tokens": (embedding, False)}
        for index in range(self.num_layers):
            modules |= {f"model.layers.{index}.{name}": found for name, found in layer.items()}
        modules["model.norm"] = (self.hidden_size,), False
        if not self.tie_word_embeddings:
            modules["lm_head"] = embedding, False

        shapes: dict[str, tuple[int, ...]] = {}
        schemes = self.schemes()
        for module, (shape, biased) in modules.items():
            parts = {"weight": shape} | ({"bias": shape[:1]} if biased else {})
            if module in schemes:
                parts |= schemes[module].tensor_shapes(shape[0])
            shapes |= {f"{module}.{part}": found for part, found in parts.items()}
        return shapes

    def _layer_shapes(self) -> dict[str, tuple[tuple[int, ...], bool]]:
        """Each module's weight shape, and whether it has a bias."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        query_width, kv_width = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        head_norms = ("self_attn.q_norm", "self_attn.k_norm") if self.qk_norm else ()
        return {
            "input_layernorm": ((hidden,), False),
            "self_attn.q_proj": ((query_width, hidden), self.qkv_bias),
            "self_attn.k_proj": ((kv_width, hidden), self.qkv_bias),
            "self_attn.v_proj": ((kv_width, hidden), self.qkv_bias),
            "self_attn.o_proj": ((hidden, query_width), self.o_bias),
            **dict.fromkeys(head_norms, ((self.head_dim,), False)),
            "post_attention_layernorm": ((hidden,), False),
            "mlp.gate_proj": ((intermediate, hidden), self.mlp_bias),
            "mlp.up_proj": ((intermediate, hidden), self.mlp_bias),
            "mlp.down_proj": ((hidden, intermediate), self.mlp_bias),
        }


def linear_modules(layer_index: int, group: str) -> list[str]:
    return [f"model.layers.{layer_index}.{name}" for name in LINEAR_GROUPS[group]]


def _read_layer(family: str, index: int, window: int | None, rules: SchemeRules) -> LayerConfig:
    schemes = {
        group: rules.shared_scheme([stored_module(family, name) for name in linear_modules(index, group)])
        for group in LINEAR_GROUPS
    }
    return LayerConfig(window, **schemes)


def _read_head_scheme(rules: SchemeRules, tied: bool) -> Scheme | None:
    cure = "is not supported; use a checkpoint that leaves it unquantised and lists it under ignore"
    if rules.scheme("model.embed_tokens", "Embedding"):
        raise ValueError(f"quantization_config targets the embedding, model.embed_tokens, which {cure}")
    scheme = rules.scheme("lm_head")
    if scheme and tied:
        raise ValueError(
            f"quantization_config targets an lm_head that is tied to the embedding, which {cure}"
        )
    return scheme
