"""What a config.json says about a model's arithmetic, in one spelling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# The settings that we implement one value of, with that value. It is also their default.
_FIXED_SETTINGS = {"attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1.0}


@dataclass(frozen=True)
class RopeConfig:
    """Fields that a kind does not use keep their defaults, so equal rotations compare equal."""

    kind: str = "default"
    theta: float = 10000.0
    factor: float = 1.0
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_length: int | None = None

    @classmethod
    def from_hf(cls, config: Mapping[str, Any], trained_length: int) -> "RopeConfig":
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.get(key) or {}
        if not isinstance(rope, Mapping) or any(isinstance(value, Mapping) for value in rope.values()):
            raise ValueError(f"{key} must be one flat object for all layers, not {rope!r}")
        _check_fixed_settings(rope)
        kind = rope.get("rope_type", rope.get("type", "default"))
        theta = _number(rope if "rope_theta" in rope else config, "rope_theta", 10000.0)
        if kind == "default":
            return cls(kind, theta)
        if kind == "linear":
            return cls(kind, theta, _number(rope, "factor"))
        if kind != "llama3":
            raise ValueError(f"RoPE kind {kind!r} is not supported; use default, linear or llama3")
        low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        if high <= low:
            raise ValueError(f"high_freq_factor ({high}) must be greater than low_freq_factor ({low})")
        # Unlike rope_theta, this key wins at the top level in transformers.
        key = "original_max_position_embeddings"
        original_length = _count(config if key in config else rope, key, trained_length)
        return cls(kind, theta, _number(rope, "factor"), low, high, original_length)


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

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the contents of a config.json from transformers 4 or 5, or raises ValueError."""
        _check_supported(config)
        hidden_size = _count(config, "hidden_size")
        num_heads = _count(config, "num_attention_heads")
        num_kv_heads = _count(config, "num_key_value_heads", num_heads)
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
        head_dim = _count(config, "head_dim", hidden_size // num_heads)
        if head_dim % 2:
            raise ValueError(f"head_dim ({head_dim}) must be even, because RoPE rotates pairs")
        tied = config.get("tie_word_embeddings", False)
        if not isinstance(tied, bool):
            raise ValueError(f"tie_word_embeddings must be true or false, not {tied!r}")
        trained_length = _count(config, "max_position_embeddings", 2048)
        rope = RopeConfig.from_hf(config, trained_length)
        return cls(
            model_type=config["model_type"],
            vocab_size=_count(config, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=_count(config, "intermediate_size"),
            num_layers=_count(config, "num_hidden_layers"),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rms_norm_eps=_number(config, "rms_norm_eps", 1e-6),
            # A llama3 config already states its extended length.
            max_length=int(trained_length * rope.factor) if rope.kind == "linear" else trained_length,
            tie_word_embeddings=tied,
            rope=rope,
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, by its Hugging Face name. Linear layers are [out, in]."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        query_width, kv_width = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (query_width, hidden),
            "self_attn.k_proj": (kv_width, hidden),
            "self_attn.v_proj": (kv_width, hidden),
            "self_attn.o_proj": (hidden, query_width),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (intermediate, hidden),
            "mlp.up_proj": (intermediate, hidden),
            "mlp.down_proj": (hidden, intermediate),
        }
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, hidden)}
        for index in range(self.num_layers):
            shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
        shapes["model.norm.weight"] = (hidden,)
        if not self.tie_word_embeddings:
            shapes[HEAD] = (self.vocab_size, hidden)
        return shapes


def _check_supported(config: Mapping[str, Any]) -> None:
    supported = "use a Llama 2 or 3 model (model_type 'llama', architecture LlamaForCausalLM)"
    architectures = config.get("architectures")
    if config.get("model_type") != "llama":
        raise ValueError(
            f"model_type {config.get('model_type')!r} with architectures {architectures!r} "
            f"is not supported; {supported}"
        )
    # The first Llama conversions spell it LLaMA.
    if architectures and architectures not in (["LlamaForCausalLM"], ["LLaMAForCausalLM"]):
        raise ValueError(f"architectures {architectures!r} is not supported; {supported}")
    if config.get("quantization_config"):
        raise ValueError("quantization_config is not supported; use the model's unquantised checkpoint")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act {config['hidden_act']!r} is not supported; only 'silu' is")
    _check_fixed_settings(config)


def _check_fixed_settings(settings: Mapping[str, Any]) -> None:
    for key, supported in _FIXED_SETTINGS.items():
        if settings.get(key) not in (None, supported):
            raise ValueError(f"{key}={settings[key]!r} is not supported; only {supported} is")


def _lookup(settings: Mapping[str, Any], key: str, default: float | None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise ValueError(f"{key} is missing; add it")
    return value


def _count(settings: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = _lookup(settings, key, default)
    if type(value) is not int or value <= 0:
        raise ValueError(f"{key} must be a positive integer, not {value!r}")
    return value


def _number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = _lookup(settings, key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)
