"""Imports go one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRONT_ENDS = ["jaxinfer.llm", "jaxinfer.async_llm", "jaxinfer.client", "jaxinfer.core", "jaxinfer.serve"]
FORBIDDEN = {
    "pallas_kernels": ["jaxinfer", "convert", "torch"],
    "jaxinfer": ["convert", "scripts", "tests", "torch"],
    "jaxinfer/engine": ["jax", "flax", "pallas_kernels", "jaxinfer.runtime", "jaxinfer.models", *FRONT_ENDS],
    "jaxinfer/models": ["jaxinfer.runtime", "jaxinfer.engine", "jaxinfer.checkpoint", *FRONT_ENDS],
    "jaxinfer/checkpoint": ["jaxinfer.runtime", "jaxinfer.engine", *FRONT_ENDS],
    "jaxinfer/text": ["jax", "jaxinfer.runtime", "jaxinfer.engine", *FRONT_ENDS],
    "jaxinfer/runtime": FRONT_ENDS,
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_package_imports_nothing_above_it(package):
    found = [(file.name, name) for file in (ROOT / package).rglob("*.py") for name in imports_of(file)]
    assert found
    forbidden = tuple(f"{name}." for name in FORBIDDEN[package])
    assert [(file, name) for file, name in found if f"{name}.".startswith(forbidden)] == []
