"""Keeping the processes of an engine that spans several hosts in step. All run the same script."""

import hashlib

import numpy as np
from jax.experimental.multihost_utils import process_allgather


def least_of_all(count: int) -> int:
    """The smallest of the processes' counts, so that all plan alike."""
    words = process_allgather(np.array([count], np.uint64).view(np.uint32))
    return int(np.array(words).view(np.uint64).min())


def check_same(what: str, description: bytes) -> None:
    """Raises in every process, unless all give the same bytes. Left alone, they would hang or mix results."""
    digests = process_allgather(np.frombuffer(hashlib.sha256(description).digest(), np.uint32))
    if differing := [str(process) for process, digest in enumerate(digests) if (digest != digests[0]).any()]:
        raise ValueError(
            f"Process {', '.join(differing)} has other {what} than process 0. "
            "Make the same calls, with the same arguments and from one thread, in every process."
        )
