"""The kernels that a function runs on the GPU, with their times."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

Kernel = tuple[float, float, str]  # its start and end in microseconds, and its name


def trace(function: Callable[[], object]) -> list[Kernel]:
    """In the order of their ends. The function must wait for its results."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            function()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    kernels = (
        (event.start_ns / 1e3, event.end_ns / 1e3, event.name)
        for plane in data.planes
        if "GPU" in plane.name
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
        if not event.name.startswith("Memcpy") or "D2D" in event.name
    )
    return sorted(kernels, key=lambda kernel: kernel[1])
