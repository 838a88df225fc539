"""All that a step reads and replaces on the devices."""

from dataclasses import dataclass
from typing import Any

from jaxinfer.runtime.decoder import Memory
from jaxinfer.runtime.programs import Run
from jaxinfer.runtime.seats import Seats


@dataclass
class Frame:
    run: Run  # a rehearsal's only compiles, and then the other fields hold shapes
    seats: Seats
    memory: Memory
    draft_memory: Any
