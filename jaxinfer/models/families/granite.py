"""Dense Granite: Llama with four multipliers."""

from jaxinfer.models._settings import count, flag, number
from jaxinfer.models.families.family import Family, Fields, Settings
from jaxinfer.models.families.llama import attention_biases
from jaxinfer.models.rope import NO_ROPE, RopeConfig

MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def _multipliers(settings: Settings) -> Fields:
    return {key: number(settings, key, 1.0) for key in MULTIPLIERS}


class Granite3(Family):
    model_types = ("granite",)
    architectures = ("GraniteForCausalLM",)

    def features(self, settings: Settings) -> Fields:
        return attention_biases(settings) | _multipliers(settings) | {"mlp_bias": flag(settings, "mlp_bias")}


class Granite4(Family):
    """Without experts and Mamba, a layer is attention and the MLP that all tokens share."""

    model_types = ("granitemoehybrid",)
    architectures = ("GraniteMoeHybridForCausalLM",)
    stored_modules = {
        "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
        "shared_mlp.output_linear": ("mlp.down_proj",),
    }

    def settings(self, config: Settings) -> Settings:
        cure = "use a Granite whose layers are all attention, with no experts, such as granite-4.0-350m"
        if (experts := config.get("num_local_experts", 8)) != 0:
            raise ValueError(f"num_local_experts is {experts!r}, a mixture of experts (MoE); {cure}")
        layers = count(config, "num_hidden_layers")
        kinds = config.get("layer_types") or config.get("layers_block_type")
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise ValueError(
                f"layer_types must name each of {layers} layers, or they are Mamba layers; {cure}"
            )
        if others := [kind for kind in kinds if kind not in ("attention", "full_attention")]:
            raise ValueError(f"layer_types has {others[0]!r} layers, which are not supported; {cure}")
        return {**config, "intermediate_size": count(config, "shared_intermediate_size", 1024)}

    def rope(self, settings: Settings) -> RopeConfig:
        if (kind := settings.get("position_embedding_type")) not in ("rope", "nope", None):
            raise ValueError(f"position_embedding_type {kind!r} is not supported; only 'rope' and 'nope' are")
        return super().rope(settings) if kind == "rope" else NO_ROPE

    def features(self, settings: Settings) -> Fields:
        return attention_biases(settings) | _multipliers(settings)
