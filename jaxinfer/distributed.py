"""The path from which vLLM's scripts import this name."""

# A deleted LLM leaves no process group behind, so collecting garbage is all that there is to do.
from gc import collect as cleanup_dist_env_and_memory

__all__ = ["cleanup_dist_env_and_memory"]
