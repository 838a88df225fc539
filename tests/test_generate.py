import functools
import logging
import os
import re
import subprocess
import sys
import threading

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.generate import main, make_parser
from jaxinfer.instance import instance
from jaxinfer.options.engine import EngineOptions
from jaxinfer.options.flags import engine_options

FOR_ONE_PROMPT = EngineOptions(max_num_seqs=1, enable_prefix_caching=False)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


@pytest.fixture(scope="module")
def shared_instance():
    return functools.cache(instance.Instance)


@pytest.fixture
def generate(tiny_model, shared_instance, monkeypatch, capsys):
    monkeypatch.setattr(instance, "Instance", shared_instance)

    def generate(*flags):
        assert main(["--model", tiny_model, "--prompt", "Hello", *map(str, flags)]) == 0
        return capsys.readouterr().out

    return generate


def python(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.run([sys.executable, *words], **options)


def test_the_command_prints_only_the_text_and_reports_how_to_replay_it(tiny_model, llm):
    done = python("-m", "jaxinfer.generate", "--model", tiny_model, "--prompt", "Hello", "--chat", text=False)
    seed = int(re.search(rf"seed (\d+), fingerprint {llm.fingerprint}", done.stderr.decode())[1])
    (result,) = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(seed=seed, max_tokens=256))
    assert (done.returncode, done.stdout.decode()) == (0, result.outputs[0].text)
    assert b"backend on" in done.stderr


def test_text_streams_and_no_part_of_a_stop_string_leaks(
    generate, llm, tiny_model, shared_instance, monkeypatch
):
    options = {"seed": 3, "max_tokens": 40, "allowed_token_ids": list(range(64, 90))}
    text = llm.generate("Hello", SamplingParams(**options))[0].outputs[0].text
    flags = ["--request-seed", 3, "--max-tokens", 40, "--allowed-token-ids", *range(64, 90)]
    assert generate(*flags, "--stop", text[20:26], "unmet") == text[:20]
    assert generate(*flags, "--stop", text[-3:] + "!") == text

    # Each step waits until all tokens so far are printed, or a slow reader would get several at once.
    loop, pieces, printed = shared_instance(tiny_model, FOR_ONE_PROMPT).loop, [], threading.Condition()
    step, before = loop._step, loop.stats.generated_tokens

    def write(piece):
        with printed:
            pieces.append(piece)
            printed.notify()

    def paced():
        with printed:
            assert printed.wait_for(lambda: len("".join(pieces)) == loop.stats.generated_tokens - before, 60)
        step()

    monkeypatch.setattr(sys.stdout, "write", write)
    monkeypatch.setattr(loop, "_step", paced)
    generate(*flags)
    assert list(filter(None, pieces)) == list(text)


def test_seeds_repeat_and_replay_a_sampled_run(generate, caplog):
    with caplog.at_level(logging.INFO, "jaxinfer"):
        text = generate("--max-tokens", 20, "--seed", 5)
    reported = re.search(r"seed (\d+)", caplog.text)[1]
    assert text == generate("--max-tokens", 20, "--seed", 5) != generate("--max-tokens", 20)
    assert text == generate("--max-tokens", 20, "--request-seed", reported)


def test_flags_override_the_checkpoints_defaults(generate, llm, tiny_model, shared_instance, monkeypatch):
    defaults = shared_instance(tiny_model, FOR_ONE_PROMPT).description.sampling_defaults
    monkeypatch.setitem(defaults, "temperature", 0)
    monkeypatch.setitem(defaults, "max_tokens", 5)
    for flags, count in (([], 5), (["--max_tokens=12"], 12)):
        (result,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=count))
        assert generate(*flags) == result.outputs[0].text


def test_an_early_end_names_its_cause(generate, ending_early, caplog):
    with ending_early("error"), pytest.raises(ValueError, match="stopped being finite"):
        generate()
    with ending_early("length", "kv_pool"):
        generate()
    assert "all that the KV pool holds" in caplog.text


def test_vllms_spellings_are_taken_and_values_stay_text():
    words = "--prompt=--top_k --max_num_seqs 3 --no-enable_prefix_caching --enforce-eager --swap-space 4"
    args = make_parser().parse_args([*words.split(), "--pipeline-parallel-size=1", "--stop", "1_0", r"\n"])
    assert engine_options(args) == {"max_num_seqs": 3, "enable_prefix_caching": False}
    assert (args.prompt, args.stop) == ("--top_k", ["1_0", r"\n"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt a --logprobs 0", "--logprobs does not go with --prompt"),
        ("--prompt a --prompt-logprobs 1", "--prompt-logprobs does not"),
        ("--prompt a --n 2", "--n above 1 does not"),
        ("--prompt a --no-detokenize", "--no-detokenize does not"),
        ("--prompt a --output out", "--output does not"),
        ("--prompt a --top-p 2", "top_p must be"),
        ("--prompt a --dtype int4", "dtype must be"),
        ("--prompt a --pipeline-parallel-size 2", "does not support pipeline_parallel_size, except as 1"),
        ("--prompt=", "is empty"),
        ("--input in.jsonl", "needs --output"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(flags, message, monkeypatch):
    monkeypatch.setattr(instance, "Instance", lambda *_: pytest.fail("loaded the model"))
    with pytest.raises(ValueError, match=message):
        main(flags.split())


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--help", 0, ""),
        ("--prompt a --max-token 3", 2, "Did you mean --max-tokens?"),
        ("--prompt two words", 2, "Put quotes"),
        ("--prompt a --top-p 2", 1, "top_p must be"),
    ],
)
def test_help_and_errors_are_short_and_import_no_jax(flags, status, message):
    done = python("-X", "importtime", "-m", "jaxinfer.generate", *flags.split())
    lines = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert (done.returncode, len(lines)) == (status, 1 if status else 0)
    assert message in "".join(lines)
    assert not re.search(r"\| +jax$", done.stderr, re.MULTILINE)


def test_ctrl_c_and_a_closed_pipe_exit_quietly():
    start = "import signal; from jaxinfer.system.command import run_command; run_command(lambda: "
    interrupted = python("-c", start + "signal.raise_signal(signal.SIGINT))")
    assert (interrupted.returncode, interrupted.stderr) == (130, "")
    reader, writer = os.pipe()
    os.close(reader)
    unread = python("-c", start + "print('text'))", stdout=writer)
    os.close(writer)
    assert (unread.returncode, unread.stderr) == (141, "")
