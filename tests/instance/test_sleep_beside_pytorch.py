"""A PyTorch trainer in the engine's process gets the memory that `sleep` releases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import SIZES

# The allocator is chosen as JAX starts, so this needs a process of its own.
SCRIPT = """
import json, sys, torch
from transformers import AutoModelForCausalLM
from jaxinfer import LLM
from tests.support.helpers import bits, generate

GB = 10**9
sizes = json.loads(sys.argv[2]) | {"num_gpu_blocks_override": 40 * GB // (16 * 1024)}
llm = LLM(sys.argv[1], enable_sleep_mode=True, gpu_memory_utilization=0.55, **sizes)
before = llm.fingerprint, bits(generate(llm, [[1, 2, 3]]))
awake, total = torch.cuda.mem_get_info()
assert awake < total - 40 * GB
llm.sleep()
assert torch.cuda.mem_get_info()[0] > awake + 30 * GB  # other tests may share the card
activations = torch.empty(total - 39 * GB, dtype=torch.uint8, device="cuda")  # this could not fit before
trainer = AutoModelForCausalLM.from_pretrained(sys.argv[1]).cuda()
del activations
torch.cuda.empty_cache()
llm.wake_up(["weights"])
llm.update_weights(trainer.named_parameters())
llm.wake_up(["kv_cache"])
assert (llm.fingerprint, bits(generate(llm, [[1, 2, 3]]))) == before
"""


@pytest.mark.hopper
@pytest.mark.gpu_rl
def test_the_trainer_gets_the_memory_and_hands_back_its_weights(tiny_model):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")}
    command = [sys.executable, "-c", SCRIPT, tiny_model, json.dumps(SIZES)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
