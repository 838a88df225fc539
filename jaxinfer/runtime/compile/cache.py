"""Executables on disk. Unlike JAX's own cache, a hit skips tracing and lowering, and no global is set."""

import hashlib
import importlib.metadata
import logging
import os
import pickle
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
from jax.experimental import serialize_executable

import jaxinfer
import pallas_kernels
from jaxinfer.options.values import refusal
from jaxinfer.runtime.compile import environment
from jaxinfer.system.files import remove_abandoned, write_whole

logger = logging.getLogger("jaxinfer")

_DEFAULT_BYTES = 4 * 2**30
_NAME = re.compile("[0-9a-f]{64}")  # the folder may hold other people's files too


@cache
def _source_digest() -> str:
    """Of all the code, since programs trace functions and constants from outside `runtime` too."""
    folders = Path(jaxinfer.__file__).parent, Path(pallas_kernels.__file__).parent
    files = sorted(
        file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".json")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _most_bytes() -> int:
    setting = os.environ.get("JAXINFER_CACHE_BYTES") or str(_DEFAULT_BYTES)
    if not setting.isdecimal():
        raise refusal("JAXINFER_CACHE_BYTES", "a whole number of bytes", setting)
    return int(setting)


def _evict(folder: Path, most_bytes: int) -> None:
    """Keeps the programs that were used last. Other threads and processes may be doing the same."""
    remove_abandoned(folder, "?" * 64)
    entries = []
    for name in filter(_NAME.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):
            status = (folder / name).stat()
            entries.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            (folder / name).unlink(missing_ok=True)


class CompileCache:
    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxinfer"
        setting = os.environ.get("JAXINFER_CACHE_DIR", str(default))
        self._folder = Path(setting).expanduser() if setting and not mesh.is_multi_process else None
        self._most_bytes, self._writable = _most_bytes(), True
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

    @property
    def keeps_programs(self) -> bool:
        return self._writable and self._folder is not None

    def _path(self, description: str) -> Path | None:
        name = hashlib.sha256((self._context + description).encode()).hexdigest()
        return self._folder and self._folder / name

    def remembers(self, fact: str) -> bool:
        """Whether it was found true with this code, on such devices."""
        return bool((path := self._path(fact)) and os.path.exists(path))

    def remember(self, fact: str) -> None:
        with suppress(OSError):  # it is then found again
            if path := self._path(fact):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(0o600)

    def load(self, description: str) -> jax.stages.Compiled | None:
        if not (path := self._path(description)):
            return None
        try:
            content = memoryview(path.read_bytes())
        except OSError:
            return None
        digest, payload = content[:32], content[32:]
        if hashlib.sha256(payload).digest() != digest:
            return None
        with suppress(OSError):  # a read-only cache serves too
            os.utime(path)
        code, in_tree, out_tree = pickle.loads(payload)
        return serialize_executable.deserialize_and_load(
            code, in_tree, out_tree, self._devices[0].client, self._devices
        )

    def store(self, description: str, compiled: jax.stages.Compiled) -> None:
        # With JAX's own cache on, this may have come from there, and would not survive a second serialising.
        if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            return
        if not (self._writable and (path := self._path(description))):
            return
        payload = pickle.dumps(serialize_executable.serialize(compiled))
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files are code
            write_whole(path, [hashlib.sha256(payload).digest(), payload])
            _evict(path.parent, self._most_bytes)
        except OSError as error:
            self._writable = False
            logger.warning(
                f"New programs are not cached ({error}). Set JAXINFER_CACHE_DIR to a writable folder."
            )
