import os
import signal
import stat
import subprocess
import sys

import pytest

from jaxinfer.system.files import staged, write_whole


@pytest.fixture(params=["nameless", "staged"])
def way(request, monkeypatch):
    if request.param == "staged":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_a_file_is_private_and_appears_whole_or_not_at_all(tmp_path, way):
    def interrupted():
        yield b"half"
        raise KeyboardInterrupt

    path = tmp_path / "a[1]"
    for content in (b"old", b"new"):
        write_whole(path, [content, memoryview(b"!")])
        with pytest.raises(KeyboardInterrupt):
            write_whole(path, interrupted())
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], content + b"!")
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_what_a_killed_writer_staged_is_removed_but_not_a_live_ones(tmp_path):
    path, mine = tmp_path / "a[1]", tmp_path / "a[1].partial-0123abcd"
    mine.mkdir()
    script = """
import os, pathlib, sys
from jaxinfer.system.files import staged
with staged(pathlib.Path(sys.argv[1])) as new:
    new.write_text("killed")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 2
    with staged(path) as slow:
        slow.write_text("slow")
        with staged(path) as quick:
            quick.write_text("quick")
    assert (sorted(tmp_path.iterdir()), path.read_text()) == ([path, mine], "slow")
