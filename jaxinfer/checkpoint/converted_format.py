"""The weights of a converted checkpoint: an Orbax checkpoint, and a manifest that vouches for it."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint.sources import Folder, Source, read_json
from jaxinfer.checkpoint.tensors import StoredTensor

FORMAT_VERSION = 1
MANIFEST = "jaxinfer.json"
WEIGHTS = "weights"


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def is_converted(source: Source) -> bool:
    """Raises ValueError if the source is converted, but to a format that this code cannot read."""
    path = source.find(MANIFEST) if isinstance(source, Folder) else None
    if path is None:
        return False
    version = read_json(path).get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this jaxinfer reads version {FORMAT_VERSION}; "
            "upgrade jaxinfer, or convert the model again"
        )
    return True


def stored_tensors(source: Source) -> dict[str, StoredTensor]:
    """Checks every file's size now, and a tensor's checksum when it is read."""
    path = source.require(MANIFEST)
    weights = path.parent.resolve() / WEIGHTS
    manifest = read_json(path)
    try:
        sizes = {weights / filename: size for filename, size in manifest["file_sizes"].items()}
        stored = {
            name: StoredTensor(tuple(entry["shape"]), entry["dtype"], partial(_read, weights / name, entry))
            for name, entry in manifest["tensors"].items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise _damaged(path, repr(error)) from error
    for file, size in sizes.items():
        if not file.is_file():
            raise _damaged(file, "it is missing")
        if file.stat().st_size != size:
            raise _damaged(file, f"{file.stat().st_size} bytes instead of {size}")
    return stored


def _read(folder: Path, entry: dict[str, Any]) -> np.ndarray:
    # Orbax's storage library, used directly: a restore parses the whole tree's metadata for each tensor.
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder}/"}}
    try:
        store = tensorstore.open(spec, read=True).result()
        if (list(store.shape), store.dtype.name) != (entry["shape"], entry["dtype"]):
            raise ValueError(f"its shape or dtype is not the one in {MANIFEST}")
        array = np.empty(store.shape, store.dtype.numpy_dtype)
        # Asked for the whole array, TensorStore holds all its chunks as well, which doubles the memory.
        for chunk in _chunks(store.shape, store.chunk_layout.read_chunk.shape or store.shape):
            array[chunk] = store[chunk].read().result()
    except ValueError as error:
        raise _damaged(folder, tensorstore_reason(error)) from error
    if checksum(array) != entry.get("crc32"):
        raise _damaged(folder, "wrong checksum")
    return array


def _chunks(shape: Sequence[int], chunk_shape: Sequence[Any]) -> Iterator[tuple[slice, ...]]:
    slices_by_axis = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, chunk_shape, strict=True)
    ]
    return itertools.product(*slices_by_axis)


def tensorstore_reason(error: Exception) -> str:
    """TensorStore's message, without the pages of bracketed debugging details that it appends."""
    return str(error).partition(" [")[0]


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({reason}); copy or convert the checkpoint again")
