"""The model families that the one decoder runs, and where their config.json files differ."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.models._settings import count, flag, number

_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", "LLaMAForCausalLM"),  # the first conversions spell it the second way
    "mistral": ("MistralForCausalLM", "MinistralForCausalLM"),
    "qwen2": ("Qwen2ForCausalLM",),
    "qwen3": ("Qwen3ForCausalLM",),
    "granite": ("GraniteForCausalLM",),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM",),
}
_SUPPORTED = (
    "use a dense Llama 2 or 3, Mistral, Qwen2, Qwen2.5, Qwen3 or Granite language model (model_type "
    f"{', '.join(map(repr, _ARCHITECTURES))}, with an architecture such as LlamaForCausalLM)"
)

# What transformers takes an absent key to mean. A key that is null means something else.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "granite": {"max_position_embeddings": 2048},
    "granitemoehybrid": {"max_position_embeddings": 2048, "num_local_experts": 8},
}

GRANITES = ("granite", "granitemoehybrid")
MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")

# The modules that a family stores in its own way, each with the Llama modules whose rows it holds in turn.
STORED_MODULES: dict[str, dict[str, tuple[str, ...]]] = {
    "granitemoehybrid": {
        "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
        "shared_mlp.output_linear": ("mlp.down_proj",),
    },
}


def with_family_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a model of any other family."""
    family, architectures = config.get("model_type"), config.get("architectures")
    if family == "ministral":  # transformers' name for a Mistral with layer_types, once it has saved one
        family = "mistral"
    if not isinstance(family, str) or family not in _ARCHITECTURES:
        experts = any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
        raise ValueError(
            f"model_type {family!r} with architectures {architectures!r}"
            f"{', a mixture of experts (MoE),' * experts} is not supported; {_SUPPORTED}"
        )
    if architectures and architectures not in [[name] for name in _ARCHITECTURES[family]]:
        raise ValueError(f"architectures {architectures!r} is not supported; {_SUPPORTED}")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act {config['hidden_act']!r} is not supported; only 'silu' is")
    if config.get("dual_chunk_attention_config"):
        raise ValueError(
            "dual_chunk_attention_config is not supported; remove it to use plain attention, "
            "as transformers does"
        )
    settings = _DEFAULTS[family] | dict(config) | {"model_type": family}
    return _as_dense_granite(settings) if family == "granitemoehybrid" else settings


def _as_dense_granite(config: dict[str, Any]) -> dict[str, Any]:
    """Without experts and Mamba, a layer is attention and the MLP that all tokens share."""
    cure = "use a Granite whose layers are all attention, with no experts, such as granite-4.0-350m"
    if (experts := config["num_local_experts"]) != 0:
        raise ValueError(f"num_local_experts is {experts!r}, a mixture of experts (MoE); {cure}")
    layers = count(config, "num_hidden_layers")
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise ValueError(f"layer_types must name each of {layers} layers, or they are Mamba layers; {cure}")
    if others := [kind for kind in kinds if kind not in ("attention", "full_attention")]:
        raise ValueError(f"layer_types has {others[0]!r} layers, which are not supported; {cure}")
    return config | {"intermediate_size": count(config, "shared_intermediate_size", 1024)}


def has_rope(config: Mapping[str, Any]) -> bool:
    if config.get("model_type") != "granitemoehybrid":
        return True
    if (kind := config.get("position_embedding_type")) not in ("rope", "nope", None):
        raise ValueError(f"position_embedding_type {kind!r} is not supported; only 'rope' and 'nope' are")
    return kind == "rope"


def multipliers(config: Mapping[str, Any]) -> dict[str, Any]:
    """Values for the fields of ModelConfig with these names. Other families ignore the keys."""
    return {key: number(config, key, 1.0) for key in MULTIPLIERS if config["model_type"] in GRANITES}


def stored_module(family: str, module: str) -> str:
    """The module of the family's checkpoints that holds this one."""
    for stored, held in STORED_MODULES.get(family, {}).items():
        for name in held:
            if module.endswith(f".{name}"):
                return module.removesuffix(name) + stored
    return module


def layer_features(config: Mapping[str, Any]) -> dict[str, Any]:
    """Values for the fields of ModelConfig with these names."""
    family = config["model_type"]
    attention_bias = family in ("llama", "qwen3", *GRANITES) and flag(config, "attention_bias")
    return {
        "qkv_bias": attention_bias or family == "qwen2",
        "o_bias": attention_bias,
        "mlp_bias": family in ("llama", "granite") and flag(config, "mlp_bias"),
        "qk_norm": family == "qwen3",
    }


def layer_windows(config: Mapping[str, Any], num_layers: int) -> list[int | None]:
    family, kinds = config["model_type"], config.get("layer_types")
    if family in ("llama", *GRANITES):
        return [None] * num_layers
    enabled = family == "mistral" or flag(config, "use_sliding_window")
    window = count(config, "sliding_window") if enabled and config["sliding_window"] is not None else None
    if kinds is None:
        first = count(config, "max_window_layers", 28, least=0) if window and family != "mistral" else 0
        return [window if index >= first else None for index in range(num_layers)]
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != num_layers or any(kind not in known for kind in kinds):
        raise ValueError(f"layer_types must be one of {known} for each of {num_layers} layers, not {kinds!r}")
    if window is None and "sliding_attention" in kinds:
        raise ValueError(
            "layer_types has sliding_attention, but there is no window; set sliding_window, "
            "and for Qwen use_sliding_window too"
        )
    return [window if kind == "sliding_attention" else None for kind in kinds]
