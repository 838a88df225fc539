"""The path from which vLLM's scripts import these names."""

from jaxinfer.options.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
