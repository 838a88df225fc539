"""Two processes with two CPU devices each, on loopback."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import pytest

from tests.contract.parallel.scenario import short_result

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares with CPU processes")


@contextmanager
def two_processes(model, fate):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.contract.parallel.scenario", model, str(port)]
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"JAX_NUM_CPU_DEVICES": "2"}}
    processes = [subprocess.Popen([*command, str(index), fate], **options) for index in range(2)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.exhaustive
def test_two_processes_give_one_devices_bits_and_refuse_to_diverge(tiny_model, one_device):
    # Both are read at once: neither exits before the other, and a report can overfill its pipe.
    with ThreadPoolExecutor(2) as readers, two_processes(tiny_model, "finish") as processes:
        for output in readers.map(lambda process: process.communicate(timeout=900)[0], processes):
            report = json.loads(output.splitlines()[-1])
            assert "Process 1 has other requests or seeds than process 0" in report["refusal"]
            assert "Process 1 has other KV to import than process 0" in report["import"]
            assert report["results"] == one_device[1]


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_processes_agree_until_one_dies_and_the_other_then_ends_with_an_error(tiny_model, one_device, victim):
    with two_processes(tiny_model, "loop") as processes:
        for process in processes:
            first = next(line for line in process.stdout if line.startswith("running"))
            assert first == f"running {short_result(one_device[0])}\n"
        processes[victim].kill()
        processes[1 - victim].communicate(timeout=300)  # or a full pipe could hold it
        assert processes[1 - victim].returncode != 0
