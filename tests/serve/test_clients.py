"""Outside clients, unchanged, against a server process."""

import asyncio
import json
import subprocess
import sys

import pytest

pytest.importorskip("fastapi")

from tests.serve.servers import CHAT, COMPLETIONS, HELLO, KEY, ROOT, ask, joined, run, wait_until
from tests.support.helpers import chosen_logprobs, generate, params

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as openai calls /v1/completions


@pytest.fixture
def client(server):
    openai = pytest.importorskip("openai")
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def test_openai_completions_have_the_offline_bits(client, llm):
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "n": 2, "max_tokens": 20, "logprobs": 2}
    extras, prompts = {"top_k": 50, "repetition_penalty": 1.2, "ignore_eos": True}, ["Été ☀", "Sky?"]
    samples = [c for output in generate(llm, prompts, params(**options, **extras)) for c in output.outputs]
    assert [model.id for model in client.models.list()] == ["tiny", "other"]

    reply = client.completions.create(model="tiny", prompt=prompts, **options, extra_body=extras)
    assert [(c.index, c.text, c.logprobs.token_logprobs) for c in reply.choices] == [
        (index, c.text, chosen_logprobs(c)) for index, c in enumerate(samples)
    ]
    assert (reply.system_fingerprint, reply.seed) == (llm.fingerprint, 7)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (15, 80)

    texts = [""] * 4
    for chunk in client.completions.create(
        model="other", prompt=prompts, **options, extra_body=extras, stream=True
    ):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [c.text for c in samples]


def test_openai_chat_has_the_offline_bits(client, llm):
    (expected,) = llm.chat(HELLO, params(temperature=1, seed=3, ignore_eos=False), use_tqdm=False)[0].outputs
    options = {"model": "tiny", "messages": HELLO, "seed": 3, "max_completion_tokens": 12}
    options |= {"logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(**options) as stream:
        streamed = [event.snapshot for event in stream if event.type == "chunk"][-1]
    for reply in (client.chat.completions.create(**options), streamed):
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert [entry.logprob for entry in choice.logprobs.content] == chosen_logprobs(expected)
        assert [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content] == [
            sorted((entry.logprob for entry in position.values()), reverse=True)[:2]
            for position in expected.logprobs
        ]


def test_openai_raises_its_own_errors(client):
    import openai

    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="absent", prompt="a")
    with pytest.raises(openai.BadRequestError, match="response_format"):
        client.chat.completions.create(model="tiny", messages=HELLO, response_format={"type": "yaml"})
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_lm_eval_has_the_offline_bits(server, llm):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    def requests(kind, *arguments):
        return [Instance(kind, {}, pair, 0) for pair in arguments]

    model = LocalCompletionsAPI(
        server.url + COMPLETIONS,
        model="tiny",
        auth_token=KEY,
        header={"Authorization": f"Bearer {KEY}"},
        batch_size=2,
    )
    context = model.tok_encode("Sky?")
    greedy = generate(llm, context, params(max_tokens=3))[0].outputs[0].token_ids
    endings = [greedy, *map(model.tok_encode, ["blue", "green, mostly"])]
    scores = llm.score(context, endings, use_tqdm=False)
    expected = [(sum(score.logprobs), score.is_greedy) for score in scores]
    assert [is_greedy for _, is_greedy in expected] == [True, False, False]
    assert model._loglikelihood_tokens([(None, context, ending) for ending in endings]) == expected
    pairs = requests("loglikelihood", ("Sky?", "blue"), ("Sky?", "green, mostly"))
    assert model.loglikelihood(pairs) == expected[1:]

    prompts, stops = ["Grass is ", "2 + 2"], ["e", "\n\n", "x", "y", "z"]
    sampling = params(max_tokens=24, stop=stops, ignore_eos=False)
    outputs = generate(llm, list(map(model.tok_encode, prompts)), sampling)
    asked = requests(
        "generate_until", *((prompt, {"until": stops, "max_gen_toks": 24}) for prompt in prompts)
    )
    assert model.generate_until(asked) == [output.outputs[0].text for output in outputs]


def test_a_thousand_requests_of_vllm_bench_serve_at_once(server, llm):
    common = {"model": "tiny", "temperature": 0.0, "stream": True, "ignore_eos": True}
    common |= {"stream_options": {"include_usage": True}, "top_p": None, "top_k": None}
    completion = common | {"prompt": "Hello", "max_tokens": 2, "logprobs": None, "repetition_penalty": 1.0}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    chat = common | {"messages": parts, "max_completion_tokens": 2}

    def release_when_all_have_arrived():
        places = ("num_requests_running", "num_requests_waiting", "request_success_total:length")
        wait_until(lambda: sum(map(server.growth_since(before).get, places)) >= 1128)
        blocker.close()

    async def main():
        async with server.session() as session:
            asked = [ask(session, *pair) for pair in [(completion, COMPLETIONS), (chat, CHAT)] * 500]
            return await asyncio.gather(*asked, asyncio.to_thread(release_when_all_have_arrived))

    before = server.metrics()
    # The thousand queue behind these, so they are all in the server together.
    with server.send_raw(prompt="a", n=128, max_tokens=1200, ignore_eos=True) as blocker:
        wait_until(lambda: server.metrics()["num_requests_waiting"])
        *replies, _ = run(main())
    assert server.growth_since(before)["request_success_total:abort"] > 16
    assert {(len(chunks[-1]["choices"]), chunks[-1]["usage"]["completion_tokens"]) for chunks in replies} == {
        (0, 2)
    }
    texts = {joined(chunks)[0]["text"] for chunks in replies[::2]}
    assert texts == {generate(llm, "Hello", params(max_tokens=2))[0].outputs[0].text}
    messages = {joined(chunks)[0]["message"]["content"] for chunks in replies[1::2]}
    assert messages == {llm.chat(HELLO, params(max_tokens=2), use_tqdm=False)[0].outputs[0].text}


def test_the_load_script(server):
    flags = f"--api-key {KEY} --clients 2 --requests 3 --prompt-tokens 8 --output-tokens 20"
    command = [sys.executable, "-m", "scripts.bench", "server", server.url, *flags.split()]
    figures = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert (figures["requests"], figures["output_tokens"]) == (3, 60)
    assert list(figures["first_token_ms"]) == list(figures["between_tokens_ms"]) == ["p50", "p90", "p99"]
