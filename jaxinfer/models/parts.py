"""The model as the parts that programs call, each split once into a structure and a flat list of weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.layers import Build, RMSNorm, Split, Vocabulary
from jaxinfer.models.llama import DecoderLayer

M = TypeVar("M", bound=nnx.Module)


class WeightType(NamedTuple):
    """A weight as one device holds it: padded and packed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    shards: int


class Part(Generic[M]):
    """Walking a module on every call would cost more than a decode step, so programs take bare arrays."""

    def __init__(self, make: Callable[[], M], shards: int) -> None:
        self._graph, state = nnx.split(nnx.eval_shape(make))
        self._tree = jax.tree.structure(state)
        self._types = {
            ".".join(map(str, path)): WeightType(
                value.shape, value.dtype, shards if isinstance(value, Split) else 1
            )
            for path, value in nnx.to_flat_state(state)
        }

    def weight_types(self, prefix: str) -> dict[str, WeightType]:
        """By name, in the order that `bind` takes."""
        return {prefix + name: held for name, held in self._types.items()}

    def bind(self, weights: Sequence[jax.Array]) -> M:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))


class ModelParts:
    def __init__(self, config: ModelConfig, build: Build) -> None:
        vocabulary = partial(Vocabulary, config.vocab_size, config.hidden_size, build)
        self.embedding = Part(vocabulary, build.shards)
        self.head = Part(partial(vocabulary, config.head_scheme), build.shards)
        self.norm = Part(partial(RMSNorm, config.hidden_size, config.rms_norm_eps, build), build.shards)
        self.layers = {
            kind: Part(partial(DecoderLayer, config, kind, build), build.shards)
            for kind in set(config.layers)
        }

        self.embedding_types = self.embedding.weight_types("model.embed_tokens.")
        self.head_types = (
            self.embedding_types if config.tie_word_embeddings else self.head.weight_types("lm_head.")
        )
        self.norm_types = self.norm.weight_types("model.norm.")
        self.layer_types = [
            self.layers[kind].weight_types(f"model.layers.{index}.")
            for index, kind in enumerate(config.layers)
        ]

    def weight_types(self) -> dict[str, WeightType]:
        groups = self.embedding_types, *self.layer_types, self.norm_types, self.head_types
        return {name: held for group in groups for name, held in group.items()}
