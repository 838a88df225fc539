"""The path from which vLLM's scripts import these names."""

from jaxinfer.async_llm import AsyncLLM
from jaxinfer.options.engine_args import AsyncEngineArgs

__all__ = ["AsyncEngineArgs", "AsyncLLM"]
