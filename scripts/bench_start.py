"""Time from starting Python to the first token, with a cold compile cache and then with a warm one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from standard import SHAPES, add_shape_flag, report, save_tokenizer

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_flag(parser)
    shape = SHAPES[parser.parse_args().shape]
    with tempfile.TemporaryDirectory() as tokenizer:
        save_tokenizer(tokenizer, json.loads((shape / "config.json").read_bytes())["vocab_size"])
        command = ["-m", "jaxinfer.generate", f"--model={shape}", "--load-format=dummy", f"--prompt={PROMPT}"]
        command += [f"--tokenizer={tokenizer}", "--max-tokens=1"]
        for name, words in (
            ("a script", ["-c", SCRIPT, str(shape), tokenizer, PROMPT]),
            ("the command", command),
        ):
            with tempfile.TemporaryDirectory() as cache:
                cold, warm = (seconds_to_first_byte(words, cache) for _ in range(2))
            report(f"start of {name}", cold_s=cold, warm_s=warm)


if __name__ == "__main__":
    main()
