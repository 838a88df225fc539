"""The model as the parts that programs call, each split once into a structure and a flat list of weights."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxinfer.models.config import EMBEDDING, HEAD, ModelConfig
from jaxinfer.models.llama import AddRMSNorm, DecoderLayer, Embedding
from pallas_kernels.backend import Backend

M = TypeVar("M", bound=nnx.Module)


class Part(Generic[M]):
    """Walking a module on every call would cost more than a decode step, so programs take bare arrays."""

    def __init__(self, build: Callable[[], M]) -> None:
        self._graph, state = nnx.split(nnx.eval_shape(build))
        self._tree = jax.tree.structure(state)
        self.shapes = {".".join(map(str, path)): value.shape for path, value in nnx.to_flat_state(state)}

    def bind(self, weights: Sequence[jax.Array]) -> M:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))


class ModelParts:
    def __init__(self, config: ModelConfig, dtype: DTypeLike, backend: Backend) -> None:
        self.embedding = Part(lambda: Embedding(config, dtype, backend))
        self.layer = Part(lambda: DecoderLayer(config, dtype, backend))
        self.norm = Part(lambda: AddRMSNorm(config, dtype, backend))

        self.embedding_names = [EMBEDDING]
        self.layer_names = [
            [f"model.layers.{index}.{name}" for name in self.layer.shapes]
            for index in range(config.num_layers)
        ]
        self.norm_names = ["model.norm.weight"]
        self.head_names = [EMBEDDING if config.tie_word_embeddings else HEAD]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight's shape on the device, padded and packed."""
        groups: list[tuple[Part, list[str]]] = [(self.layer, names) for names in self.layer_names]
        groups += [(self.embedding, self.embedding_names), (self.embedding, self.head_names)]
        groups += [(self.norm, self.norm_names)]
        return {
            name: shape
            for part, names in groups
            for name, shape in zip(names, part.shapes.values(), strict=True)
        }
