"""The `jaxinfer` command, and its chat."""

import io
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jaxinfer import SamplingParams, chat
from jaxinfer.llm import instance_of

ROOT = Path(__file__).parents[1]


def jaxinfer(*words):
    """As the installed script calls it."""
    entry = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["jaxinfer"]
    script = "from {0} import {1}; {1}()".format(*entry.split(":"))
    return subprocess.run([sys.executable, "-c", script, *words], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("command", "own_word"),
    [
        ("generate", "--resume"),
        ("chat", "--system"),
        ("serve", "--port"),
        ("convert", "--quantize"),
        ("verify", "disturbance"),
        ("eval", "lm-eval"),
        ("diff", "files of results"),
    ],
)
def test_each_subcommand_gets_the_words_after_it(command, own_word):
    done = jaxinfer(command, "--help")
    assert done.returncode == 0 and own_word in done.stdout, done.stderr


def test_a_missing_or_unknown_subcommand_gets_the_list_and_a_status_is_passed_on():
    assert "verify" in jaxinfer().stdout
    unknown, refused = jaxinfer("genrate"), jaxinfer("generate", "--prompt", "")
    assert unknown.returncode == 2 and "generate" in unknown.stderr
    assert refused.returncode == 1 and refused.stderr == "error: --prompt is empty. Give some text.\n"


@pytest.fixture
def talk(llm, monkeypatch, capsys):
    def talk(typed, *flags):
        monkeypatch.setattr(chat, "load", lambda *_, **__: instance_of(llm))
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return chat.main(["--temperature", "0", "--max-tokens", "6", *flags]), capsys.readouterr().out

    return talk


def answers(llm, questions, *opening):
    messages, texts = list(opening), ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
        messages.append({"role": "assistant", "content": output.outputs[0].text})
        texts += output.outputs[0].text + "\n"
    return texts


def test_a_chat_remembers_its_turns(llm, talk):
    expected = answers(llm, ["Hi", "Go on"], {"role": "system", "content": "Be brief."})
    assert talk("Hi\n\nGo on\n", "--system", "Be brief.") == (0, expected)
    assert expected != answers(llm, ["Hi"]) + answers(llm, ["Go on"])


def test_a_message_that_is_too_long_ends_no_chat(llm, talk, caplog):
    assert talk(f"Hi\n{'a' * 2000}\nGo on\n") == (1, answers(llm, ["Hi", "Go on"]))
    assert re.search("too long.*will not remember", caplog.text)


def test_a_chat_refuses_what_it_cannot_print(talk):
    with pytest.raises(ValueError, match="--logprobs does not go with a chat"):
        talk("Hi\n", "--logprobs", "0")
