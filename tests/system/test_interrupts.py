"""Ctrl-C at any moment. Each trial runs in a process of its own, since a failure is a deadlock."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import SIZES

AT_EVERY_BYTECODE = """
import itertools, sys
from dis import opmap
import numpy as np
from jaxinfer import KVBundle
from jaxinfer.instance.worker import Worker

worker, bundle = Worker(), KVBundle.seal([1], np.zeros((1, 1, 2, 1, 64, 2), np.float32), "", {})

def survives(call, moment):
    steps = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        # CPython looks for signals as a function begins, after a call and as a loop turns.
        if event == "opcode":
            after_call = last.get(frame) in CALLS
            last[frame] = frame.f_code.co_code[frame.f_lasti]
        if (event == "call" or (event == "opcode" and after_call)) and next(steps) == moment:
            raise KeyboardInterrupt
        return trace

    last = {}
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    worker.call(bundle.verify)
    return next(steps) <= moment

CALLS = {code for name, code in opmap.items() if name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")}
for call in (lambda: worker.call(sum, range(10**5)), bundle.verify):
    assert next(moment for moment in itertools.count() if survives(call, moment)) > 10
"""

AT_RANDOM = """
import json, random, signal, sys, time
from jaxinfer import LLM, SamplingParams

llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
params = SamplingParams(temperature=0, max_tokens=2, logprobs=1)
generate = lambda: llm.generate([[1, 2, 3]], params, use_tqdm=False)[0].outputs
expected, began = generate(), time.monotonic()
generate()
seconds = time.monotonic() - began
signal.signal(signal.SIGALRM, signal.default_int_handler)
for count in range(int(sys.argv[3])):
    try:
        # Most of the caller's own code runs in the first moments.
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + seconds * random.random() ** 3)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            assert generate() == expected
        time.sleep(0.01)
    except KeyboardInterrupt:
        pass
assert generate() == expected
assert llm._instance.worker.call(lambda: not llm._instance.loop.engine.unfinished)
"""


def run(script, *words, seconds):
    watchdog = f"import faulthandler; faulthandler.dump_traceback_later({seconds}, exit=True)"
    command = [sys.executable, "-c", watchdog + script, *map(str, words)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_no_moment_wedges_a_thread():
    run(AT_EVERY_BYTECODE, seconds=120)


@pytest.mark.exhaustive
def test_generate_survives_20000_interrupts(tiny_model):
    run(AT_RANDOM, tiny_model, json.dumps(SIZES | {"skip_tokenizer_init": True}), 20_000, seconds=1800)


def test_exit_waits_for_the_call_under_way_but_not_for_an_endless_chain():
    script = """
import time
from jaxinfer.system.call_thread import CallThread
thread = CallThread("test")
step = lambda: thread.start(step)
step()
thread.start(lambda: (time.sleep(0.2), print("finished")))
"""
    assert run(script, seconds=60) == "finished\n"
