"""Checking stored tensors against a config, and reading them one at a time, whatever their format."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxinfer.models.config import EMBEDDING, HEAD, ModelConfig

_FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")
_FAULTS_SHOWN = 6


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


class LazyTensors(Mapping[str, np.ndarray]):
    """Each lookup reads one tensor, and keeps nothing."""

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self.stored = stored

    def __getitem__(self, name: str) -> np.ndarray:
        return self.stored[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def select_tensors(config: ModelConfig, stored: Mapping[str, StoredTensor], source: str) -> LazyTensors:
    """Exactly the tensors that `config` needs, once all of them have been checked."""
    names, faults = _match(config, {name: tensor.shape for name, tensor in stored.items()})
    faults[f"not {'/'.join(_FLOAT_DTYPES)}"] = [
        f"{name} is {stored[name].dtype}"
        for name in names.values()
        if stored[name].dtype not in _FLOAT_DTYPES
    ]
    _refuse(faults, source)
    check_tied_head(config, LazyTensors(stored), source)
    return LazyTensors({name: stored[stored_name] for name, stored_name in names.items()})


def check_shapes(config: ModelConfig, shapes: Mapping[str, tuple[int, ...]], source: str) -> dict[str, str]:
    """Maps each name that `config` needs to its name in `shapes`, or reports all faults in one ValueError."""
    names, faults = _match(config, shapes)
    _refuse(faults, source)
    return names


def check_tied_head(config: ModelConfig, tensors: Mapping[str, Any], source: str) -> None:
    """Refuses a tied model whose head is not its embedding, as transformers would untie the two."""
    embedding = _stored_name(EMBEDDING, tensors)
    if not config.tie_word_embeddings or embedding is None or HEAD not in tensors:
        return
    pair = np.asarray(tensors[embedding]), np.asarray(tensors[HEAD])
    # By rows, to need no third array of this size.
    if not all(np.array_equal(*rows) for rows in zip(*pair, strict=True)):
        raise ValueError(
            f"{source}: {HEAD} differs from {embedding}, but the config ties them; set "
            f"tie_word_embeddings to false in config.json to use both, or remove {HEAD}"
        )


def _stored_name(name: str, stored: Mapping[str, Any]) -> str | None:
    # transformers also loads weights that were saved from the decoder alone, without the prefix.
    return next((spelling for spelling in (name, name.removeprefix("model.")) if spelling in stored), None)


def _match(
    config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The stored name of each needed tensor that is there, and the faults by kind."""
    needed = config.tensor_shapes()
    names = {name: found for name in needed if (found := _stored_name(name, shapes))}
    expected = {found: needed[name] for name, found in names.items()}
    if config.tie_word_embeddings and HEAD in shapes:
        names = {EMBEDDING: HEAD} | names
        expected[HEAD] = needed[EMBEDDING]
    return names, {
        "missing": [name for name in needed if name not in names],
        "unknown": [
            str(name)
            for name in shapes
            if name not in expected and not str(name).endswith("rotary_emb.inv_freq")
        ],
        "misshapen": [
            f"{name} is {tuple(shapes[name])} instead of {shape}"
            for name, shape in expected.items()
            if tuple(shapes[name]) != shape
        ],
    }


def _refuse(faults: Mapping[str, list[str]], source: str) -> None:
    reports = [
        f"{len(found)} {kind} ({', '.join(found[:_FAULTS_SHOWN])}{', ...' * (len(found) > _FAULTS_SHOWN)})"
        for kind, found in faults.items()
        if found
    ]
    if reports:
        raise ValueError(
            f"the tensors of {source} do not fit the model's config: {'; '.join(reports)}. "
            "Use weights and a config.json from the same model"
        )
