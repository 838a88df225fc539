"""Llama 2 and 3, and Mistral."""

from typing import ClassVar

from jaxinfer.models._settings import flag
from jaxinfer.models.families.family import Family, Fields, Settings, layer_window, sliding_window


def attention_biases(settings: Settings) -> Fields:
    return dict.fromkeys(("qkv_bias", "o_bias"), flag(settings, "attention_bias"))


class Llama(Family):
    model_types = ("llama",)
    # The first conversions spell it the second way.
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")

    def features(self, settings: Settings) -> Fields:
        return attention_biases(settings) | {"mlp_bias": flag(settings, "mlp_bias")}


class Mistral(Family):
    model_types = ("mistral", "ministral")  # transformers saves one with layer_types under the second
    architectures = ("MistralForCausalLM", "MinistralForCausalLM")
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}

    def layer(self, settings: Settings, index: int) -> Fields:
        return {"window": layer_window(settings, index, sliding_window(settings), slides=True)}
