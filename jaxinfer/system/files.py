"""Writing a file or a folder so that it appears whole or not at all, and nothing else stays behind."""

import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK, _NEW = "lock", "new"
_STAGING = ".partial-" + "[0-9a-f]" * 8


def write_whole(target: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Only its owner may read the file. It has no name until it is whole, so not even `kill -9` leaves it."""
    try:
        descriptor = os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
    except (AttributeError, OSError):  # macOS and NFS have no such files
        with staged(target) as new, new.open("wb") as file:
            new.chmod(0o600)
            file.writelines(pieces)
        return
    with open(descriptor, "wb") as file:
        file.writelines(pieces)
        file.flush()
        nameless = f"/proc/self/fd/{descriptor}"
        try:
            os.link(nameless, target, src_dir_fd=descriptor)  # without a dir_fd, Python would link the link
        except FileExistsError:
            with staged(target) as new:
                os.link(nameless, new, src_dir_fd=descriptor)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path at which to make a file or a folder, which then becomes `target` in one rename."""
    remove_abandoned(target.parent, glob.escape(target.name))
    staging = target.with_name(f"{target.name}.partial-{secrets.token_hex(4)}")
    try:
        staging.mkdir()
        with (staging / _LOCK).open("wb") as lock:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield staging / _NEW
            (staging / _NEW).replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_abandoned(folder: Path, targets: str) -> None:
    """Removes what killed writers staged for the names that match `targets`. A lock ends with its process."""
    for new in list(folder.glob(f"{targets}{_STAGING}/{_NEW}")):
        with suppress(OSError):
            with new.with_name(_LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(new.parent)
