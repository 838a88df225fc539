"""The path from which vLLM's scripts import this name."""

from jaxinfer.options.flags import Parser as FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
