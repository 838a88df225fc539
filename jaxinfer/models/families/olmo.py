"""OLMo 2 and 3: norms after each block instead of before, and on Q and K across all their heads."""

from jaxinfer.models.families.family import (
    FULL,
    SLIDING,
    Family,
    Fields,
    Settings,
    layer_window,
    rope_of_kind,
    sliding_window,
)
from jaxinfer.models.families.llama import attention_biases
from jaxinfer.models.norm_names import NormNames
from jaxinfer.models.rope import RopeConfig


class Olmo2(Family):
    model_types = ("olmo2",)
    architectures = ("Olmo2ForCausalLM",)
    defaults = {"rms_norm_eps": 1e-5}

    def features(self, settings: Settings) -> Fields:
        norms = NormNames(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
        return attention_biases(settings) | {"norms": norms, "qk_norm": True, "qk_norm_spans_heads": True}


class Olmo3(Olmo2):
    """Three layers in four have a window, and no RoPE scaling."""

    model_types = ("olmo3",)
    architectures = ("Olmo3ForCausalLM",)
    defaults = Olmo2.defaults | {"sliding_window": 4096, "rope_theta": 5e5}

    def rope(self, settings: Settings) -> RopeConfig:
        return rope_of_kind(settings, FULL, settings["rope_theta"])

    def layer(self, settings: Settings, index: int) -> Fields:
        window = layer_window(settings, index, sliding_window(settings), slides=index % 4 != 3)
        if window is None:
            return {}
        return {"window": window, "rope": rope_of_kind(settings, SLIDING, settings["rope_theta"])}
