"""The rows that change the number of devices."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxinfer.instance.plan import make_plan
from jaxinfer.options.engine import EngineOptions
from jaxinfer.verify.subject import Outcome, Row, Subject
from jaxinfer.verify.traffic import Traffic


def _weight_parts(subject: Subject) -> tuple[int, str]:
    arrays = subject.instance.runner.weights.arrays.values()
    count = max(len({repr(shard.index) for shard in array.addressable_shards}) for array in arrays)
    return count, f"weights in {count} part{'s' * (count > 1)}"


def _kv_parts(subject: Subject) -> tuple[int, str]:
    shards = subject.instance.runner.caches[0].addressable_shards
    count = len({repr(shard.index[0]) for shard in shards if np.asarray(shard.data).any()})
    return count, f"KV written in {count} pool{'s' * (count > 1)}"


def check_parallelism(
    model: str, options: dict[str, Any], kv_heads: int, traffic: Traffic
) -> Iterator[Outcome]:
    """Each size becomes the next larger one or, with too few devices for that, the next smaller one."""
    parsed = EngineOptions.parse(options)
    devices = parsed.devices or jax.local_devices()
    tensor, context = parsed.tensor_parallel_size, parsed.decode_context_parallel_size
    divisors = [size for size in range(1, kv_heads + 1) if kv_heads % size == 0]
    for name, given, sizes, other_size, count_parts in (
        ("tensor_parallel_size", tensor, divisors, context, _weight_parts),
        ("decode_context_parallel_size", context, range(1, context + 2), tensor, _kv_parts),
    ):
        disturbance = f"another {name}"
        others = [size for size in sizes if size > given] + [size for size in reversed(sizes) if size < given]
        size = next((size for size in others if size * other_size <= len(devices)), None)
        if size is None:
            too_few = others and f"it takes {others[0] * other_size} devices, not {len(devices)}"
            yield Row(disturbance, None, too_few or "the model has one KV head"), None
            continue
        changed = options | {name: size, "devices": devices[: size * other_size]}
        if refusal := _refusal(model, changed):
            yield Row(disturbance, None, f"with {size}: {refusal}"), None
            continue
        subject = Subject(model, changed)
        # A GPU's kernels and context ranks share a long request's keys out. Otherwise it only takes longer.
        shares_keys = subject.instance.runner.model.build.backend.opaque or subject.layout.limits.ranks > 1
        trial = subject.run(traffic if shares_keys else traffic.without_the_long_one())
        parts, evidence = count_parts(subject)
        del subject
        yield Row(disturbance, (parts > 1) == (size > 1), f"{given} became {size}: {evidence}"), trial


def _refusal(model: str, options: dict[str, Any]) -> str | None:
    """Only planning may refuse. An error in loading or running is a fault, and is not skipped."""
    try:
        make_plan(model, EngineOptions.parse(options))
    except ValueError as error:
        return str(error)
    return None
