"""The calls that scripts for vLLM make, with a model."""

import asyncio
import shutil
from dataclasses import asdict

import pytest
from huggingface_hub import constants
from jaxinfer.tokenizers import get_tokenizer

from jaxinfer import LLM, EngineArgs, SamplingParams, TokensPrompt
from jaxinfer.distributed import cleanup_dist_env_and_memory
from jaxinfer.instance.plan import make_plan
from jaxinfer.options.engine import EngineOptions
from jaxinfer.utils import FlexibleArgumentParser
from jaxinfer.v1.engine.async_llm import AsyncEngineArgs, AsyncLLM
from tests.checkpoint.test_hub import NAME, hub  # noqa: F401 (a fixture)
from tests.support.helpers import SIZES, bits, generate, params

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_script_makes_its_llm_from_flags(llm, tiny_model):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=tiny_model)
    args = parser.parse_args(["--enforce-eager", *(f"--{name}={value}" for name, value in SIZES.items())])
    assert vars(args).items() <= asdict(EngineArgs.from_cli_args(args)).items()
    own = LLM(**vars(args))
    assert bits(generate(own, "a")) == bits(generate(llm, "a"))
    del own
    cleanup_dist_env_and_memory()


def test_a_script_streams_from_engine_args(llm, tiny_model):
    async def last_output():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_model, swap_space=4, **SIZES))
        prompt = TokensPrompt(prompt_token_ids=[1, 2, 3], multi_modal_data={})
        stream = engine.generate(request_id="r", prompt=prompt, sampling_params=params(), lora_request=None)
        outputs = [output async for output in stream]
        engine.shutdown()
        return outputs[-1:]

    assert bits(asyncio.run(last_output())) == bits(generate(llm, [[1, 2, 3]]))


def test_a_tokenizer_loads_without_its_model(llm, tiny_model):
    tokenizer = get_tokenizer(tiny_model, tokenizer_mode="auto", trust_remote_code=False, revision="main")
    assert tokenizer.encode("Hello") == llm.get_tokenizer().encode("Hello")


def test_a_chat_template_is_used_and_shows_in_the_fingerprint(llm, tiny_model, tmp_path):
    (tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}")
    own = LLM.from_engine_args(EngineArgs(tiny_model, chat_template=tmp_path / "t.jinja", **SIZES))
    assert own.chat(HELLO, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt == "Q: Hello"
    assert own.fingerprint != llm.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "absent.jinja"}, "path of a file"),
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
        ({"chat_template": "{{ a }}", "skip_tokenizer_init": True}, "chat_template needs a tokenizer"),
        ({"download_dir": __file__}, "download_dir must be a folder"),
    ],
)
def test_a_bad_template_or_folder_is_refused_before_loading(tiny_model, options, message):
    with pytest.raises(ValueError, match=message):
        make_plan(tiny_model, EngineOptions.parse(SIZES | options))


def test_download_dir_holds_the_model_its_tokenizer_and_its_drafter(hub, tmp_path, monkeypatch):  # noqa: F811
    drafter = {"method": "draft_model", "model": NAME, "num_speculative_tokens": 1}
    options = EngineOptions.parse(SIZES | {"download_dir": tmp_path / "own", "speculative_config": drafter})
    assert make_plan(NAME, options).checkpoint.tensors()
    assert not list((tmp_path / "cache").rglob("*.json"))
    shutil.rmtree(hub.folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert make_plan(NAME, options).description.tokenizer
