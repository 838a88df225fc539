"""Converting a checkpoint so that the target appears complete or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.checkpoint.checkpoint import CONFIG, GENERATION_CONFIG
from jaxinfer.checkpoint.drafters import eagle_tensors
from jaxinfer.checkpoint.sources import open_source
from jaxinfer.checkpoint.tokenizer_files import TOKENIZER_FILES

_NAMED_TEMPLATES = "additional_chat_templates"


def convert(
    source: str | os.PathLike,
    target: str | os.PathLike,
    revision: str | None = None,
    quantize: str | None = None,
) -> None:
    """Writes `source`, a hub name or a folder, to the new or empty folder `target`."""
    folder = Path(os.path.realpath(os.path.expanduser(target)))
    _check_target(folder)
    origin = open_source(source, revision)
    if weights := eagle_tensors(origin):
        if quantize:
            raise ValueError(f"{source} is an EAGLE head, which cannot be quantised; leave out --quantize")
    else:
        checkpoint = open_checkpoint(source, revision)
        if quantize and checkpoint.config.schemes():
            raise ValueError(f"{source} is quantised already; convert it without --quantize")
        origin, weights = checkpoint.source, checkpoint.tensors()
    config = origin.require(CONFIG)
    files = [path for name in (GENERATION_CONFIG, *TOKENIZER_FILES) if (path := origin.find(name))]
    files += config.parent.glob(f"{_NAMED_TEMPLATES}/*.jinja")
    tensors = weights.stored

    # Only now, so that a refusal does not wait seconds for Orbax to load.
    from convert.quantizing import quantized_config_file, quantized_tensors
    from convert.weights import write_weights

    if quantize:
        tensors = quantized_tensors(checkpoint.config, tensors, quantize)

    try:
        with _staging_for(folder) as staging:
            write_weights(tensors, staging)
            for file in files:
                copy = staging / file.relative_to(config.parent)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
            # The config goes last: without it, what a killed run leaves does not open.
            settings = quantized_config_file(config, quantize) if quantize else config.read_bytes()
            (staging / CONFIG).write_bytes(settings)
    except OSError as error:
        raise ValueError(
            f"cannot write {folder} ({error}); give a writable place with enough room"
        ) from error


def _check_target(folder: Path) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{folder} already exists and is not an empty folder; give a new folder")
    except OSError as error:
        raise ValueError(f"cannot look into {folder} ({error.strerror}); give a new folder") from error
    # The final rename cannot replace a mount point, and would strand a shell in a deleted folder.
    if os.path.ismount(folder) or folder == Path.cwd():
        raise ValueError(f"{folder} is a mount point or the current folder; give a new folder inside it")


@contextmanager
def _staging_for(folder: Path) -> Iterator[Path]:
    """A sibling that becomes `folder` in one rename, which fails if `folder` has been filled meanwhile."""
    staging = folder.with_name(f"{folder.name}.partial-{secrets.token_hex(4)}")
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
