"""Moves a prompt's KV between the page pool and a bundle. Only `Export.bundle` runs off the worker thread."""

import reprlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxinfer.engine.page_pool import extend_hashes
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.instance.jobs import Job
from jaxinfer.kv_bundle import BLOCK, KVBundle, bits_of
from jaxinfer.options.differences import differences
from jaxinfer.runtime.kv_pages import SLICE, KVPages


@dataclass(eq=False)
class Export(Job):
    """A job whose one request keeps its pages. The loop reads them before it reports the job finished."""

    fingerprint_parts: dict[str, Any] = field(default_factory=dict)  # set on submission
    _kv: np.ndarray | None = None
    _slices_read: int = 0

    def read_slice(self, pool: KVPages) -> bool:
        """Returns whether more is left."""
        pages, length = self.samples[0].progress.kept_pages, self.asked.prompt_length
        if self._kv is None:
            self._kv = np.empty((-(-length // BLOCK), *pool.block_shape), pool.dtype)
        index, blocks = self._slices_read, SLICE // BLOCK
        target = bits_of(self._kv[index * blocks :][:blocks])
        target[:] = pool.read(pages[index * pool.slice_pages :][: pool.slice_pages])[: len(target)]
        self._slices_read += 1
        return self._slices_read * SLICE < length

    def bundle(self) -> KVBundle:
        (request,) = self.samples
        length, kv = request.asked.prompt_length, self._kv
        if kv is None or self._slices_read * SLICE < length:
            raise ValueError("This export was aborted before its KV was read. Export it again.")
        kv[-1, ..., (length - 1) % BLOCK + 1 :, :] = 0  # what the pages' last owners left
        return KVBundle.seal(request.token_ids[:length], kv, self.fingerprint, self.fingerprint_parts)


def check_fingerprint(bundle: KVBundle, fingerprint: str, parts: Mapping[str, Any]) -> None:
    if bundle.fingerprint != fingerprint:
        named = "; ".join(differences(bundle.fingerprint_parts, parts)) or "no named part"
        raise ValueError(
            f"The KV bundle has the fingerprint {reprlib.repr(bundle.fingerprint)}, and this LLM has "
            f"{fingerprint!r}. They differ in {named}. Export it from an LLM like this one."
        )


def import_bundle(bundle: KVBundle, cache_salt: str | None, scheduler: Scheduler, pages: KVPages) -> int:
    """Caches a verified bundle's whole pages, as many as no request holds. Returns the tokens now cached."""
    limits, pool, kv, dtype = scheduler.limits, scheduler.pool, bundle.kv, pages.dtype
    length, size = len(bundle.token_ids), limits.page_size
    if not limits.prefix_caching:
        raise ValueError("import_kv fills the prefix cache, which is off. Set enable_prefix_caching=True.")
    if (kv.shape[1:], kv.dtype) != (pages.block_shape, dtype):
        raise ValueError(
            f"The KV bundle has {kv.dtype} blocks of shape {kv.shape[1:]}, and this model has {dtype} blocks "
            f"of shape {pages.block_shape}. Export it again."
        )
    if length > limits.longest:
        raise ValueError(
            f"The KV bundle is too large: it has {length} tokens, and the pool holds {limits.longest}. "
            "Enlarge the pool with gpu_memory_utilization or num_gpu_blocks_override."
        )

    hashes: list[bytes] = []
    extend_hashes(hashes, array("i", bundle.token_ids.tobytes()), length // size, size, cache_salt)
    cached = pool.lookup(hashes)
    held = pool.acquire(cached, pool.room(cached, len(hashes) - len(cached)))
    assert held is not None
    try:
        if fresh := held[len(cached) :]:
            pages.write(kv, len(cached), fresh)
        for page, key in zip(fresh, hashes[len(cached) :], strict=False):
            pool.publish(page, key)
        pool.imported.update(fresh)
    finally:
        pool.release(held)
    return len(held) * size
