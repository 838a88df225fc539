"""Reading checkpoints: from the hub, a Hugging Face folder or a converted folder."""

from jaxinfer.checkpoint.checkpoint import Checkpoint, open_checkpoint
from jaxinfer.checkpoint.tokenizer_files import find_tokenizer

__all__ = ["Checkpoint", "find_tokenizer", "open_checkpoint"]
