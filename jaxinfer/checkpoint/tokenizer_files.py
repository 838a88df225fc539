"""Finding the files that a tokenizer is loaded from."""

import os
from pathlib import Path
from typing import Any

from jaxinfer.checkpoint.converted_format import is_converted
from jaxinfer.checkpoint.sources import HubRepository, open_source
from jaxinfer.options.engine import check_other_options
from jaxinfer.text.tokenizer import Tokenizer

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    "tokenizer_config.json",  # the surest to exist, and the first file found tells which commit is meant
    *_VOCABULARIES,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def find_tokenizer(
    name_or_folder: str | os.PathLike, revision: str | None = None, download_dir: str | None = None
) -> Path | None:
    """A local folder that AutoTokenizer can load offline, or None if the source has no vocabulary."""
    source = open_source(name_or_folder, revision, download_dir)
    is_converted(source)  # refuses damaged files
    # AutoTokenizer takes the tokenizer's class from config.json when nothing else names it.
    paths = {name: source.find(name) for name in (*TOKENIZER_FILES, "config.json")}
    if isinstance(source, HubRepository) and not any(paths.values()):
        raise source.missing("tokenizer.json")
    return next((path.parent for name in _VOCABULARIES if (path := paths[name])), None)


def get_tokenizer(
    tokenizer_name: str | os.PathLike,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    **vllm_options: Any,
) -> Any:
    """What `LLM.get_tokenizer` gives, without loading a model."""
    check_other_options(vllm_options, "revision", "download_dir")
    if folder := find_tokenizer(tokenizer_name, revision, download_dir):
        return Tokenizer(folder).hf
    raise ValueError(f"{tokenizer_name} has no tokenizer files. Name one that has a tokenizer.json.")
