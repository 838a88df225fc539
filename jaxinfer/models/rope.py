"""The table of rotary position embeddings, built on the host."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jaxinfer.models.config import ModelConfig

_BLOCK_ROWS = 256


def rope_table(config: ModelConfig, length: int, dtype: DTypeLike) -> np.ndarray:
    """[length, head_dim]: a position's cosines, then its sines, rounded once from float64."""
    frequencies = _frequencies(config)
    table = np.empty((length, config.head_dim), dtype)
    for start in range(0, length, _BLOCK_ROWS):
        # Always a whole block, so that a row takes the same path through NumPy at every length.
        angles = np.outer(np.arange(start, start + _BLOCK_ROWS), frequencies)
        block = _round_to(np.hstack([np.cos(angles), np.sin(angles)]), table.dtype)
        table[start : start + _BLOCK_ROWS] = block[: length - start]
    return table


def _frequencies(config: ModelConfig) -> np.ndarray:
    rope = config.rope
    # Python's power, because NumPy's varies with the CPU's vector instructions.
    plain = np.array([rope.theta ** (-i / config.head_dim) for i in range(0, config.head_dim, 2)])
    stretched = plain / rope.factor
    if rope.kind != "llama3":
        return stretched
    assert rope.original_length and rope.low_freq_factor and rope.high_freq_factor
    turns = rope.original_length * plain / (2 * np.pi)
    kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return (1 - kept) * stretched + kept * plain


def _round_to(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The nearest values of `dtype`, still in float64. A cast to bfloat16 would round to float32 first."""
    info = ml_dtypes.finfo(dtype)
    last_bit = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(values, -last_bit)), last_bit)
