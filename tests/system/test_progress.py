"""What a user sees during a wait. Each wait here lasts until its word has been said."""

import io
import logging
import sys
import time
from weakref import WeakSet

import pytest
from tqdm import tqdm

from jaxinfer.runtime.compile.programs import Programs
from jaxinfer.system import progress
from jaxinfer.system.progress import waiting
from tests.support.helpers import params, random_ids, small_llm


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.001)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_terminal_shows_the_innermost_wait_and_is_left_clean(monkeypatch):
    monkeypatch.setattr(tqdm, "_instances", WeakSet())  # another test's bar would push ours down a line
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with waiting("Opening"):
        until(lambda: "Opening [" in screen.getvalue())
        with waiting("Downloading"):
            until(lambda: "Downloading [" in screen.getvalue())
        seen = screen.tell()
        until(lambda: "Opening [" in screen.getvalue()[seen:])
    assert not screen.getvalue().rstrip("\r").rpartition("\r")[2].strip()


def test_a_wait_speaks_only_once_the_line_before_it_is_gone(monkeypatch):
    monkeypatch.setattr(tqdm, "_instances", WeakSet())
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    asked, close = [], progress._Line.close

    def close_late(line):
        if not line.disable and "Downloading" in line.desc:
            before = len(asked)
            until(lambda: len(asked) > before + 2)  # the outer wait has had its chance
        close(line)

    monkeypatch.setattr(progress._Line, "close", close_late)
    with waiting(lambda: asked.append(1) or "Opening"):
        with waiting("Downloading"):
            until(lambda: "Downloading [" in screen.getvalue())
        until(lambda: "Opening [" in screen.getvalue().rpartition("Downloading")[2])
    assert "\n" not in screen.getvalue()


def test_elsewhere_a_wait_is_one_log_line(caplog, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 10**6)
    asked = []
    with caplog.at_level(logging.INFO, "jaxinfer"), waiting(lambda: asked.append(1) or "Loading"):
        until(lambda: len(asked) > 5)
    assert caplog.messages == ["Loading..."] and not capsys.readouterr().err


@pytest.mark.parametrize("use_tqdm", [True, False])
def test_a_call_explains_compiling_and_shows_its_speed_unless_it_is_quiet(tiny_model, monkeypatch, use_tqdm):
    small_llm(tiny_model).generate([random_ids(0, 9)], params(), use_tqdm=False)
    llm, compile = small_llm(tiny_model), Programs._compile
    cache = llm._instance.runner._programs._cache
    monkeypatch.setattr(
        cache, "load", lambda name, load=cache.load: None if "'write'" in name else load(name)
    )

    def slowly(*args):
        if use_tqdm:
            until(lambda: "Compiling 1 of 1, first run only" in screen.getvalue())
        return compile(*args)

    monkeypatch.setattr(Programs, "_compile", slowly)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    llm.generate([random_ids(0, 9)], params(), use_tqdm=use_tqdm)
    assert llm.stats.compilations > llm.stats.compile_cache_hits
    assert "tokens/s in" in screen.getvalue() if use_tqdm else not screen.getvalue()
