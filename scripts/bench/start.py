"""Time from starting Python to the first token, with a cold compile cache and then with a warm one."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser

from scripts.command import add_shape_flag, report
from scripts.workloads import save_tokenizer

SCRIPT = """
import sys
from jaxinfer import LLM, SamplingParams
llm = LLM(sys.argv[1], load_format="dummy", tokenizer=sys.argv[2])
(output,) = llm.generate(sys.argv[3], SamplingParams(max_tokens=1), use_tqdm=False)
print(output.outputs[0].text, flush=True)
"""
PROMPT = "t1"


def seconds_to_first_byte(words: list[str], cache: str) -> float:
    start, settings = time.perf_counter(), os.environ | {"JAXINFER_CACHE_DIR": cache}
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, env=settings) as process:
        assert process.stdout
        process.stdout.read(1)
        spent = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise RuntimeError("The process failed, so its time means nothing.")
    return spent


def main(parser: ArgumentParser) -> None:
    add_shape_flag(parser)
    shape = parser.parse_args().shape
    with tempfile.TemporaryDirectory() as tokenizer:
        save_tokenizer(tokenizer, shape)
        command = ["-m", "jaxinfer.generate", f"--model={shape}", "--load-format=dummy", f"--prompt={PROMPT}"]
        command += [f"--tokenizer={tokenizer}", "--max-tokens=1"]
        script = ["-c", SCRIPT, str(shape), tokenizer, PROMPT]
        for name, words in (("a script", script), ("the command", command)):
            with tempfile.TemporaryDirectory() as cache:
                cold, warm = (seconds_to_first_byte(words, cache) for _ in range(2))
            report(f"start of {name}", cold_s=cold, warm_s=warm)
