"""What the kernels need to know about a GPU."""

from dataclasses import dataclass
from typing import Any

_RESERVED = 1024  # bytes of an SM's shared memory that the driver takes for each block


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    sms: int
    shared_memory: int  # the most bytes that a block may have

    @classmethod
    def of(cls, device: Any) -> "Card":
        major, minor = map(int, device.compute_capability.split("."))
        return cls((major, minor), device.core_count, device.shared_memory_per_block_optin)

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def multiplies_fp8(self) -> bool:
        """With `mma.sync`. The H100 and B200 keep FP8 for their own instructions."""
        return self.capability == (8, 9) or self.capability >= (12, 0)

    def blocks_that_fit(self, shared_memory: int) -> int:
        """On one SM, if each takes this many bytes."""
        # Buffers take whole KiBs, and every kernel has a byte of its own besides.
        if shared_memory > self.shared_memory - 1024:
            return 0
        return (self.shared_memory + _RESERVED) // (shared_memory + _RESERVED)
