"""Finding the files that a tokenizer is loaded from."""

import os
from pathlib import Path

from jaxinfer.checkpoint.converted_format import is_converted
from jaxinfer.checkpoint.sources import HubRepository, open_source

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    "tokenizer_config.json",  # the surest to exist, and the first file found tells which commit is meant
    *_VOCABULARIES,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def find_tokenizer(name_or_folder: str | os.PathLike, revision: str | None = None) -> Path | None:
    """A local folder that AutoTokenizer can load offline, or None if the source has no vocabulary."""
    source = open_source(name_or_folder, revision)
    is_converted(source)  # refuses damaged files
    # AutoTokenizer takes the tokenizer's class from config.json when nothing else names it.
    paths = {name: source.find(name) for name in (*TOKENIZER_FILES, "config.json")}
    if isinstance(source, HubRepository) and not any(paths.values()):
        raise source.missing("tokenizer.json")
    return next((path.parent for name in _VOCABULARIES if (path := paths[name])), None)
