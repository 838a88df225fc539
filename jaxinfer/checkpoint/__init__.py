"""Reading checkpoints: from the hub, a Hugging Face folder or a converted folder."""

from jaxinfer.checkpoint.checkpoint import Checkpoint, open_checkpoint
from jaxinfer.checkpoint.tensors import check_shapes, check_tied_head
from jaxinfer.checkpoint.tokenizer_files import find_tokenizer

__all__ = ["Checkpoint", "check_shapes", "check_tied_head", "find_tokenizer", "open_checkpoint"]
