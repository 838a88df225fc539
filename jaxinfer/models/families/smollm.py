"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from jaxinfer.models._settings import count, flag
from jaxinfer.models.families.family import Fields, Settings, layer_window, one_of_each_layer, sliding_window
from jaxinfer.models.families.llama import Llama
from jaxinfer.models.rope import NO_ROPE, RopeConfig


class SmolLM3(Llama):
    model_types = ("smollm3",)
    architectures = ("SmolLM3ForCausalLM",)
    defaults = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True}

    def rope(self, settings: Settings) -> RopeConfig:
        return RopeConfig.from_hf(settings, default_theta=2e6)

    def layer(self, settings: Settings, index: int) -> Fields:
        if settings.get("no_rope_layers") is None:
            rotates = (index + 1) % count(settings, "no_rope_layer_interval", 4)
        else:  # despite its name, 1 means RoPE
            rotates = one_of_each_layer(settings, "no_rope_layers", (0, 1))[index]
        window = sliding_window(settings) if flag(settings, "use_sliding_window") else None
        return {
            "window": layer_window(settings, index, window, slides=not rotates),
            "rope": None if rotates else NO_ROPE,
        }
