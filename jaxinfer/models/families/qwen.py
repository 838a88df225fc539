"""Qwen2, Qwen2.5 and dense Qwen3."""

from jaxinfer.models._settings import count, flag
from jaxinfer.models.families.family import Family, Fields, Settings, layer_window, sliding_window
from jaxinfer.models.families.llama import attention_biases


class Qwen2(Family):
    model_types = ("qwen2",)
    architectures = ("Qwen2ForCausalLM",)
    defaults = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}

    def features(self, settings: Settings) -> Fields:
        return {"qkv_bias": True}

    def layer(self, settings: Settings, index: int) -> Fields:
        window = sliding_window(settings) if flag(settings, "use_sliding_window") else None
        slides = window is not None and index >= count(settings, "max_window_layers", 28, least=0)
        return {"window": layer_window(settings, index, window, slides)}


class Qwen3(Qwen2):
    model_types = ("qwen3",)
    architectures = ("Qwen3ForCausalLM",)
    defaults = Qwen2.defaults | {"head_dim": 128}

    def features(self, settings: Settings) -> Fields:
        return attention_biases(settings) | {"qk_norm": True}
