"""The bytes that a model's parts take on a device, worked out from its config alone."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxinfer.models.adapters import adaptable_shapes
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.eagle_config import EagleConfig
from jaxinfer.models.layers import Build
from jaxinfer.models.parts import ModelParts
from jaxinfer.models.shapes import tensor_bytes
from jaxinfer.runtime.kv_type import kv_dtype
from jaxinfer.runtime.placement import Placement
from pallas_kernels.backend import SEGMENT, Backend
from pallas_kernels.context import WholeContext

_WAITING_SHARE = 1 / 8  # of a state's size, for the tokens that the GPU kernels keep waiting beside it


def weight_bytes(config: ModelConfig | EagleConfig | None, dtype: np.dtype, rows: int | None = None) -> int:
    """With `rows`, it counts only the experts that so many rows are likely to choose."""
    sizes = tensor_bytes(config, dtype.itemsize) if config else {}
    experts = (config.decoder if isinstance(config, EagleConfig) else config).experts if config else None
    share = 1 - (1 - experts.chosen / experts.count) ** rows if experts and rows else 1
    return sum(round(size * (share if ".experts." in name else 1)) for name, size in sizes.items())


def _row_width(config: ModelConfig) -> int:
    """How many activations a row has at once, those in each of its experts included."""
    experts = config.experts
    in_experts = experts.chosen * 2 * (config.hidden_size + experts.width) if experts else 0
    in_delta_net = 3 * config.recurrent.channels if config.recurrent else 0
    return 10 * config.hidden_size + config.intermediate_size + in_experts + in_delta_net


def token_bytes(config: ModelConfig | EagleConfig | None, dtype: np.dtype) -> int:
    """Of one position's KV."""
    decoder = config.decoder if isinstance(config, EagleConfig) else config
    if decoder is None:
        return 0
    return sum(state.values_per_token for state in decoder.kv_states) * kv_dtype(decoder, dtype).itemsize


def slot_bytes(config: ModelConfig | EagleConfig | None, dtype: np.dtype) -> int:
    """Of one request's state in all delta nets."""
    layers = config.layers if isinstance(config, ModelConfig) else ()
    return sum(layer.recurrent.size(dtype.itemsize) for layer in layers if layer.recurrent)


def adapter_bytes(config: ModelConfig, dtype: np.dtype, rank: int, shards: int = 1) -> int:
    """Of one slot on one device. Shards split only the outputs."""
    shapes = adaptable_shapes(config).values() if rank else ()
    return rank * sum(inputs + outputs // shards for outputs, inputs in shapes) * dtype.itemsize


@dataclass(frozen=True)
class Footprint:
    """Of a model and its drafter, on one device."""

    config: ModelConfig
    drafter: ModelConfig | EagleConfig | None
    drafts: int
    dtype: np.dtype
    backend: Backend
    shards: int  # tensor ranks
    ranks: int  # context ranks
    length: int  # of the longest request
    page_size: int
    placement: Placement
    adapter_slots: int
    adapter_rank: int

    @cached_property
    def weights(self) -> int:
        """The model's are counted as the backend pads and packs them."""
        parts = ModelParts(self.config, Build(self.dtype, WholeContext(self.backend, max_length=0)))
        size = sum(math.prod(held.shape) * held.dtype.itemsize for held in parts.weight_types().values())
        return size // self.shards + weight_bytes(self.drafter, self.dtype)

    @property
    def adapters(self) -> int:
        return self.adapter_slots * adapter_bytes(self.config, self.dtype, self.adapter_rank, self.shards)

    @property
    def snapshot(self) -> int:
        return slot_bytes(self.config, self.dtype) // self.shards

    @property
    def seat(self) -> int:
        """Its recurrent states. A draft model keeps one more for each draft."""
        size = self.snapshot + (self.drafts + 1) * slot_bytes(self.drafter, self.dtype)
        return size + int(size * _WAITING_SHARE) * self.backend.opaque

    @property
    def main_page(self) -> int:
        size = self._page(table=0) + token_bytes(self.drafter, self.dtype) * self.page_size
        if isinstance(self.drafter, EagleConfig):  # it keeps a hidden state for each page
            size += self.ranks * self.drafter.decoder.hidden_size * self.dtype.itemsize
        return size

    @property
    def window_pages(self) -> int:
        """A page in each table but the main one."""
        tables = len(self.placement.windows)
        if self.placement.shares_pool:
            return self.main_page * tables
        return sum(map(self._page, range(1, 1 + tables)))

    @property
    def block(self) -> int:
        """A page in every table."""
        return self.main_page + self.window_pages

    def working(self, seats: int, rows: int, logit_rows: int, shares_prefixes: bool) -> int:
        """What a step of so many `rows` needs, with the seats' tables and RoPE's."""
        config, backend, itemsize = self.config, self.backend, self.dtype.itemsize
        activation = itemsize if backend.opaque else 8
        size = (
            rows * _row_width(config) * activation
            + logit_rows * config.vocab_size * 4
            + (2 * seats + 64 + sum(rotation.width for rotation in config.rotations)) * self.length * 4
            + 2**28 * (2 if shares_prefixes else 1)  # a margin, and the states of shared prefixes
        )
        if backend.opaque and any(scheme.dtype == "int4" for scheme in config.schemes().values()):
            # A large step may expand gate and up, or the head.
            outputs = max(2 * config.intermediate_size, config.vocab_size if config.head_scheme else 0)
            size += outputs * config.hidden_size * itemsize // self.shards
        if self.drafter:  # its own hidden states, and those that it reads from the model
            size += rows * 12 * config.hidden_size * activation
        if self.ranks > 1:  # a prompt's later chunks gather one layer of its KV
            widest = max(state.values_per_token for state in config.kv_states)
            size += (self.length + self.ranks * SEGMENT) * widest * kv_dtype(config, self.dtype).itemsize
        return size

    def _page(self, table: int) -> int:
        values = self.placement.values_per_token(table) * self.page_size
        return values * kv_dtype(self.config, self.dtype).itemsize // self.shards
