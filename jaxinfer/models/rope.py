"""Rotary position embeddings: their settings, and their table, which is built on the host."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jaxinfer.models._settings import count, flag, number

logger = logging.getLogger("jaxinfer")

_BLOCK_ROWS = 256


@dataclass(frozen=True)
class RopeConfig:
    """Fields that a kind does not use keep their defaults, so equal rotations compare equal."""

    kind: str = "default"
    theta: float = 10000.0
    factor: float = 1.0
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_length: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0
    divisors: tuple[float, ...] = ()  # longrope's, one for each pair
    share: float = 1.0  # of a head that turns: its first dimensions or, if proportional, its first pairs

    @classmethod
    def from_hf(
        cls, config: Mapping[str, Any], default_theta: float = 10000.0, may_be_partial: bool = False
    ) -> "RopeConfig":
        scaling, parameters = _flat(config, "rope_scaling"), _flat(config, "rope_parameters")
        rope, places = scaling or parameters, (scaling, parameters, config)
        kind = rope.get("rope_type", rope.get("type", "default"))
        shares = [settings for settings in places if settings.get("partial_rotary_factor") is not None]
        share = number(shares[0] if shares else {}, "partial_rotary_factor", 1)
        if share > 1 or (share < 1 and not may_be_partial and kind != "proportional"):
            raise ValueError(
                f"partial_rotary_factor={share!r} is not supported for this model; set it to 1.0"
            )
        # transformers forgets the theta of rope_parameters once a user adds rope_scaling.
        thetas = [settings for settings in places if settings.get("rope_theta") is not None]
        theta = number(thetas[0] if thetas else {}, "rope_theta", default_theta)
        if any(settings["rope_theta"] != theta for settings in thetas):
            logger.warning(f"config.json has several values of rope_theta, and {theta} wins. Keep only one.")
        if rope.get("type", kind) != kind or (kind == "default" and rope.get("factor") not in (None, 1)):
            logger.warning(
                f"config.json's RoPE, {dict(rope)}, is read as {kind!r}. Name its kind in rope_type."
            )
        return replace(_read_kind(kind, theta, rope, config), share=share)

    def max_length(self, trained_length: int) -> int:
        if self.kind == "linear":
            return int(trained_length * self.factor)
        if self.kind == "yarn" and self.original_length:
            # Qwen's users add yarn to a config whose max_position_embeddings they leave alone.
            return max(trained_length, int(self.original_length * self.factor))
        return trained_length  # llama3 and longrope configs already state their extended length


NO_ROPE = RopeConfig("none")


class Rotation(NamedTuple):
    rope: RopeConfig
    head_dim: int

    @property
    def width(self) -> int:
        """Of its table. The dimensions of a head from here on do not turn."""
        return self.head_dim if self.rope.kind == "proportional" else int(self.head_dim * self.rope.share)

    def check(self) -> None:
        if self.width % 2 or not self.width:
            raise ValueError(
                f"partial_rotary_factor turns {self.width} of a head's dimensions; make that even"
            )
        if self.rope.kind == "longrope" and len(self.rope.divisors) != self.width // 2:
            raise ValueError(
                f"short_factor and long_factor must have {self.width // 2} numbers, one for each pair that "
                f"turns, not {len(self.rope.divisors)}"
            )


def trained_length(config: Mapping[str, Any]) -> int:
    return count(config, "max_position_embeddings", 2048)


def _read_kind(kind: Any, theta: float, rope: Mapping[str, Any], config: Mapping[str, Any]) -> RopeConfig:
    if kind == "default":
        return RopeConfig(kind, theta)
    if kind in ("linear", "proportional"):
        return RopeConfig(kind, theta, number(rope, "factor", None if kind == "linear" else 1))
    if kind not in ("llama3", "yarn", "longrope"):
        why = ", since it changes with the length" if kind == "dynamic" else ""
        raise ValueError(
            f"RoPE kind {kind!r} is not supported{why}; "
            "use default, linear, llama3, yarn, longrope or proportional"
        )
    # Unlike rope_theta, this key wins at the top level in transformers.
    key, length = "original_max_position_embeddings", trained_length(config)
    original_length = count(rope if config.get(key) is None else config, key, length)
    if kind != "llama3":
        return (_read_yarn if kind == "yarn" else _read_longrope)(rope, theta, original_length, length)
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if high <= low:
        raise ValueError(f"high_freq_factor ({high}) must be greater than low_freq_factor ({low})")
    return RopeConfig(kind, theta, number(rope, "factor"), low, high, original_length)


def _read_longrope(
    rope: Mapping[str, Any], theta: float, original_length: int, trained_length: int
) -> RopeConfig:
    """transformers picks the table by a batch's longest sequence. We pick the one for the model's longest."""
    key = "long_factor" if trained_length > original_length else "short_factor"
    if not isinstance(divisors := rope.get(key), list):
        raise ValueError(f"longrope's {key} must be a list of numbers, not {divisors!r}")
    factor = number(rope, "factor", trained_length / original_length)
    if key == "short_factor" and rope.get("factor") is None and rope.get("attention_factor") is None:
        logger.warning(
            "longrope's gain follows max_position_embeddings, and is now 1. If you lowered that, keep the "
            'gain with "rope_scaling": {"factor": its old value / original_max_position_embeddings}.'
        )
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_length, 2)))
    return RopeConfig(
        "longrope",
        theta,
        attention_factor=number(rope, "attention_factor", gain),
        divisors=tuple(number({key: divisor}, key) for divisor in divisors),
    )


def _flat(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    rope = config.get(key) or {}
    if not isinstance(rope, Mapping) or any(isinstance(value, Mapping) for value in rope.values()):
        raise ValueError(f"{key} must be one flat object for all layers, not {rope!r}")
    return rope


def _read_yarn(
    rope: Mapping[str, Any], theta: float, original_length: int, trained_length: int
) -> RopeConfig:
    if theta <= 1:
        raise ValueError(f"yarn needs a rope_theta above 1, not {theta}")
    factor = number(rope, "factor", trained_length / original_length)
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * number(rope, "mscale")) / (1 + growth * number(rope, "mscale_all_dim"))
    return RopeConfig(
        "yarn",
        theta,
        factor,
        original_length=original_length,
        beta_fast=number(rope, "beta_fast", 32),
        beta_slow=number(rope, "beta_slow", 1),
        truncate=flag(rope, "truncate", "truncate" not in rope),
        attention_factor=number(rope, "attention_factor", gain),
    )


def rope_tables(rotations: Sequence[Rotation], length: int, dtype: DTypeLike) -> np.ndarray:
    return np.hstack([rope_table(*rotation, length, dtype) for rotation in rotations])


def rope_table(rope: RopeConfig, head_dim: int, length: int, dtype: DTypeLike) -> np.ndarray:
    """A row has a position's cosines, then its sines, rounded once from float64."""
    width = Rotation(rope, head_dim).width
    frequencies, table = _frequencies(rope, width), np.empty((length, width), dtype)
    for start in range(0, length, _BLOCK_ROWS):
        # Always a whole block, so that a row takes the same path through NumPy at every length.
        angles = np.outer(np.arange(start, start + _BLOCK_ROWS), frequencies)
        block = np.hstack([np.cos(angles), np.sin(angles)]) * rope.attention_factor
        table[start : start + _BLOCK_ROWS] = _round_to(block, table.dtype)[: length - start]
    return table


def _frequencies(rope: RopeConfig, head_dim: int) -> np.ndarray:
    if rope.kind == "none":
        return np.zeros(head_dim // 2)  # a turn by no angle changes no value
    # Python's power, because NumPy's varies with the CPU's vector instructions.
    plain = np.array([rope.theta ** (-i / head_dim) for i in range(0, head_dim, 2)])
    stretched = plain / rope.factor
    if rope.kind == "longrope":
        return plain / rope.divisors
    if rope.kind == "proportional":
        return np.where(np.arange(len(plain)) < int(rope.share * head_dim // 2), stretched, 0)
    if rope.kind == "llama3":
        assert rope.original_length and rope.low_freq_factor and rope.high_freq_factor
        turns = rope.original_length * plain / (2 * np.pi)
        kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    elif rope.kind == "yarn":
        kept = 1 - _yarn_ramp(rope, head_dim)
    else:
        return stretched
    return (1 - kept) * stretched + kept * plain


def _yarn_ramp(rope: RopeConfig, head_dim: int) -> np.ndarray:
    """Rises from 0, at the pair that turns `beta_fast` times in the original length, to 1 at `beta_slow`."""
    assert rope.original_length
    first, last = (
        head_dim / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)


def _round_to(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The nearest values of `dtype`, still in float64. A cast to bfloat16 would round to float32 first."""
    info = ml_dtypes.finfo(dtype)
    last_bit = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(values, -last_bit)), last_bit)
