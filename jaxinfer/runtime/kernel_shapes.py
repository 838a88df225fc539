"""The shapes that the GPU kernels take. The portable backend takes any."""

from collections.abc import Iterator

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.schemes import BlockFp8, Int4
from pallas_kernels.mosaic.head_sizes import HEAD_SIZES, query_rows
from pallas_kernels.quantize import BLOCK_OUTPUTS

MOST_EXPERTS, MOST_CHOSEN = 512, 16


def check_kernel_shapes(config: ModelConfig) -> None:
    for limit in _broken_limits(config):
        raise ValueError(
            f"The GPU kernels {limit}. Use backend='portable', which takes any shape but is slower."
        )


def _broken_limits(config: ModelConfig) -> Iterator[str]:
    for kv_heads, head_dim, _ in config.kv_states:
        if head_dim not in HEAD_SIZES:
            *others, last = map(str, HEAD_SIZES)
            yield f"need a head_dim of {', '.join(others)} or {last}, not {head_dim}"
        if config.num_heads > (most := query_rows(head_dim)) * kv_heads:
            yield f"take at most {most} query heads for each KV head"
    for rotation in config.rotations:
        if rotation.width % 32:
            yield f"need RoPE to turn a multiple of 32 dimensions, not {rotation.width}"
    if (state := config.recurrent) and ({state.key_dim, state.value_dim} != {128} or state.taps > 4):
        yield (
            "need a linear_key_head_dim and linear_value_head_dim of 128, and a linear_conv_kernel_dim of "
            f"at most 4, not {state.key_dim}, {state.value_dim} and {state.taps}"
        )
    if (experts := config.experts) and (experts.count > MOST_EXPERTS or experts.chosen > MOST_CHOSEN):
        asked = f"{experts.chosen} of {experts.count}"
        yield f"choose at most {MOST_CHOSEN} of {MOST_EXPERTS} experts, not {asked}"
    for scheme in set(config.schemes().values()):
        if isinstance(scheme, Int4) and scheme.group and scheme.group % 32:
            yield f"need a group_size that is a multiple of 32, not {scheme.group}"
        if isinstance(scheme, BlockFp8) and scheme.rows % BLOCK_OUTPUTS:
            yield f"need FP8 blocks of a multiple of {BLOCK_OUTPUTS} outputs, not {scheme.rows}"
    for name, size in _widths(config):
        if size % 64 or size < 128:
            yield f"need {name} to be a multiple of 64, from 128 up, not {size}"


def _widths(config: ModelConfig) -> Iterator[tuple[str, int]]:
    """Those that a matmul or a norm sums over, by name."""
    yield "hidden_size", config.hidden_size
    for kv_heads, head_dim, _ in config.kv_states:
        yield f"num_attention_heads times a head_dim of {head_dim}", config.num_heads * head_dim
        if config.qk_norm_spans_heads:
            yield f"num_key_value_heads times a head_dim of {head_dim}", kv_heads * head_dim
    if any(layer.has_mlp for layer in config.layers):
        yield "intermediate_size", config.intermediate_size
    if experts := config.experts:
        yield "an expert's width", experts.width
        if experts.gated_width:
            yield "the shared expert's width", experts.gated_width
