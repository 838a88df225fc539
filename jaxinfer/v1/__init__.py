"""Part of a path from which vLLM's scripts import."""
