"""Executables on disk. Unlike JAX's own cache, a hit skips tracing and lowering, and no global is set."""

import hashlib
import importlib.metadata
import logging
import os
import pickle
import tempfile
from functools import cache
from pathlib import Path

import jax
from jax.experimental import serialize_executable

import jaxinfer
import pallas_kernels
from jaxinfer.runtime import environment

logger = logging.getLogger("jaxinfer")


@cache
def _source_digest() -> str:
    """Of all the code, since programs trace functions and constants from outside `runtime` too."""
    folders = Path(jaxinfer.__file__).parent, Path(pallas_kernels.__file__).parent
    files = sorted(
        file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".json")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class CompileCache:
    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxinfer"
        setting = os.environ.get("JAXINFER_CACHE_DIR", str(default))
        self._folder = Path(setting).expanduser() if setting and not mesh.is_multi_process else None
        self._devices, device = list(mesh.devices.flat), mesh.local_devices[0]
        self._context = repr(
            (
                _source_digest(),
                importlib.metadata.version("flax"),
                environment.compiler_versions(device),
                environment.xla_flags(device),
                environment.cpu_features() if device.platform == "cpu" else device.device_kind,
                mesh.device_ids.tolist(),
            )
        )

    def _path(self, description: str) -> Path | None:
        name = hashlib.sha256((self._context + description).encode()).hexdigest()
        return self._folder and self._folder / name

    def load(self, description: str) -> jax.stages.Compiled | None:
        if not (path := self._path(description)):
            return None
        try:
            content = path.read_bytes()
        except OSError:
            return None
        digest, payload = content[:32], content[32:]
        if hashlib.sha256(payload).digest() != digest:
            return None
        code, in_tree, out_tree = pickle.loads(payload)
        return serialize_executable.deserialize_and_load(
            code, in_tree, out_tree, self._devices[0].client, self._devices
        )

    def store(self, description: str, compiled: jax.stages.Compiled) -> None:
        # With JAX's own cache on, this may have come from there, and would not survive a second serialising.
        if jax.config.jax_compilation_cache_dir or not (path := self._path(description)):  # type: ignore[attr-defined]
            return
        payload = pickle.dumps(serialize_executable.serialize(compiled))
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files are code
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            os.replace(file.name, path)
        except OSError as error:
            self._folder = None
            logger.warning(
                f"The compile cache is off ({error}). Set JAXINFER_CACHE_DIR to a writable folder."
            )
