"""Phi-3 and Phi-4: a Llama with fused projections, whose RoPE may turn only a part of each head."""

from collections.abc import Mapping

from jaxinfer.models._settings import count
from jaxinfer.models.families.family import Family, Fields, Settings, sliding_window
from jaxinfer.models.rope import RopeConfig


class Phi(Family):
    model_types = ("phi3",)
    architectures = ("Phi3ForCausalLM",)
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    stored_modules = {
        "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    }

    def rope(self, settings: Settings) -> RopeConfig:
        settings = dict(settings)
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(rope := settings.get(key), Mapping) and rope.get("type") in ("su", "yarn"):
                settings[key] = {**rope, "type": "longrope", "rope_type": "longrope"}  # its earlier names
        return RopeConfig.from_hf(settings, may_be_partial=True)

    def layer(self, settings: Settings, index: int) -> Fields:
        window = sliding_window(settings)  # some models state one that no request can fill
        return {"window": window} if window and window < count(settings, "max_position_embeddings") else {}
