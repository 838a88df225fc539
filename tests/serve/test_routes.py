import pytest

pytest.importorskip("fastapi")

import jaxinfer
from jaxinfer.serve.logprobs import LogprobWriter, by_token_id
from tests.serve.servers import CHAT, COMPLETIONS, HELLO, PLAIN, joined, offline_bits, served_bits
from tests.support.helpers import SIZES, generate, params, random_ids
from tests.support.tiny import BOS, END_OF_TURN

LETTERS = list(range(64, 90))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.3, "seed": 1, "n": 3, "min_p": 0.05, "top_k": 40, "top_p": 0.8},
        {"presence_penalty": 1, "frequency_penalty": -0.5, "repetition_penalty": 1.5},
        {"logit_bias": {"70": 100}, "stop_token_ids": [70], "min_tokens": 4},
        {"allowed_token_ids": [64, 65, 66], "bad_words": ["aa", "bb"], "max_tokens": 30},
        {"allowed_token_ids": [64], "stop": "aaaa", "include_stop_str_in_output": True},
        {"allowed_token_ids": [BOS], "skip_special_tokens": False, "spaces_between_special_tokens": False},
    ],
)
def test_sampling_fields_give_the_offline_bits_whole_and_streamed(server, llm, options):
    prompts = [random_ids(1, 9), random_ids(2, 30)]
    whole = server.post(prompt=prompts, **PLAIN | options)["choices"]
    assert served_bits(whole) == offline_bits(generate(llm, prompts, params(**options)))
    assert joined(server.chunks(prompt=prompts, **PLAIN | options)) == whole


def test_a_chat_streams_to_its_whole_reply(server):
    body = {"messages": HELLO, "n": 2, "seed": 4, "max_tokens": 30, "logprobs": True, "top_logprobs": 1}
    body |= {"allowed_token_ids": LETTERS[:3], "stop": ["abc", "ccc"]}
    whole = server.post(CHAT, **body)
    assert {choice["stop_reason"] for choice in whole["choices"]} & {"abc", "ccc"}
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.chunks(CHAT, **body, stream_options=usage)
    assert joined(chunks) == whole["choices"]
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert all(chunk["usage"] and chunk["object"] == "chat.completion.chunk" for chunk in chunks)
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["total_tokens"]) == (
        [],
        whole["usage"]["total_tokens"],
    )
    entry = whole["choices"][0]["logprobs"]["content"][0]
    assert bytes(entry["bytes"]).decode() == entry["token"]


def test_echo_and_prompt_logprobs(server, llm):
    (expected,) = generate(llm, "Sky?", params(prompt_logprobs=2))
    (choice,) = server.post(prompt="Sky?", echo=True, prompt_logprobs=2, **PLAIN)["choices"]
    assert choice["text"] == "Sky?" + expected.outputs[0].text
    assert choice["prompt_logprobs"] == [
        position and {str(token): vars(entry) for token, entry in position.items()}
        for position in expected.prompt_logprobs
    ]
    assert joined(server.chunks(prompt="Sky?", echo=True, prompt_logprobs=2, **PLAIN)) == [choice]

    reply = server.post(prompt="Sky?", echo=True, max_tokens=0, logprobs=2)
    alone = reply["choices"][0]["logprobs"]
    assert alone == {name: column[:5] for name, column in choice["logprobs"].items()}
    assert (alone["tokens"], alone["token_logprobs"][0]) == (["<s>", *"Sky?"], None)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("Sky?", 0)


def test_a_chats_top_logprobs_are_the_likeliest_in_order(server, llm):
    options = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "return_tokens_as_token_ids": True}
    content = server.post(CHAT, **body, **options)["choices"][0]["logprobs"]["content"]
    positions = llm.chat(HELLO, params(temperature=1, **options), use_tqdm=False)[0].outputs[0].logprobs
    assert any(len(position) == 3 for position in positions)
    for entry, position in zip(content, positions, strict=True):
        by_rank = {found.rank: (f"token_id:{token}", found.logprob) for token, found in position.items()}
        assert [(top["token"], top["logprob"]) for top in entry["top_logprobs"]] == [by_rank[1], by_rank[2]]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("prompt", "offsets"),
    [("a é<|end|>b", [0, 0, 1, 2, 2, 3, 10]), ([BOS, 64, END_OF_TURN, 65], [0, 3, 4, 11])],
)
def test_text_offsets_point_into_the_text(server, prompt, offsets, skip):
    body = PLAIN | {"prompt": prompt, "echo": True, "skip_special_tokens": skip, "n": 2}
    body |= {"temperature": 2, "seed": 0, "allowed_token_ids": [BOS, 64, 65, 127]}  # 127 is half a character
    choices = server.post(**body)["choices"]
    assert joined(server.chunks(**body)) == choices
    for choice in choices:
        columns = choice["logprobs"]
        assert columns["text_offset"][: len(offsets)] == offsets and BOS in choice["token_ids"]
        for token, offset in list(zip(columns["tokens"], columns["text_offset"], strict=True))[
            len(offsets) :
        ]:
            assert choice["text"].startswith("" if skip and token == "<s>" else token, offset)


def test_a_logprob_that_failed_is_null_and_not_the_floor():
    positions = [{1: jaxinfer.Logprob(float("-inf"), 9)}, {2: jaxinfer.Logprob(float("nan"))}]
    columns = LogprobWriter(None, True, 1).for_completion([1, 2], positions, [0, 0])
    assert (columns["token_logprobs"], columns["top_logprobs"]) == (
        [-9999, None],
        [{"token_id:1": -9999}, {}],
    )
    assert by_token_id(positions)[1][2]["logprob"] is None


@pytest.mark.parametrize("prompt", ["Same", ["Same", "Same"]])
def test_a_reply_gives_the_seed_that_replays_it(server, prompt):
    body = PLAIN | {"prompt": prompt, "temperature": 1, "n": 2}
    first, second = server.post(**body), server.post(**body)
    samples = [tuple(choice["token_ids"]) for choice in first["choices"] + second["choices"]]
    assert len(set(samples)) == len(samples)
    assert server.post(**body, seed=first["seed"])["choices"] == first["choices"]


def test_max_tokens_shrinks_to_the_room_that_is_left(server):
    reply = server.post(prompt=[1] * (SIZES["max_model_len"] - 3), max_tokens=100, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


def test_tokenize_and_detokenize(server, llm):
    tokenizer = llm.get_tokenizer()
    reply = server.post("/tokenize", prompt="Été", return_token_strs=True)
    assert (reply["tokens"], reply["count"]) == (tokenizer.encode("Été"), 6)
    assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(reply["tokens"])
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"prompt": "<s>Été"}
    chat = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert server.post("/tokenize", messages=HELLO)["tokens"] == chat


def test_small_routes(server):
    assert server.http.get("/version").json() == {"version": jaxinfer.__version__}
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == SIZES["max_model_len"]
    assert server.http.get("/absent").json()["error"]["type"] == "NotFoundError"
    named = server.http.post(COMPLETIONS, json={"prompt": "a", "novel": 1}, headers={"X-Request-Id": "mine"})
    assert named.json()["id"] == "cmpl-mine"


def test_metrics_count_a_request_whose_steps_add_several_tokens(server, llm):
    server.wait_until_idle()
    before, options = server.metrics(), {"allowed_token_ids": [64], "max_tokens": 200}
    chunks = server.chunks(prompt="aaaaaaa", **PLAIN | options)
    grown = server.growth_since(before)
    assert served_bits(joined(chunks)) == offline_bits(generate(llm, "aaaaaaa", params(**options)))
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (8, 200)
    assert (grown["request_success_total:length"], grown["prefix_cache_queries_total"]) == (1, 8)
    accepted = grown["spec_decode_num_accepted_tokens_total"]
    assert (
        0 < grown["spec_decode_num_drafts_total"] <= accepted == grown["spec_decode_num_draft_tokens_total"]
    )
    assert accepted == sum(grown[f"spec_decode_num_accepted_tokens_per_pos_total:{i}"] for i in range(2))
    assert grown["inter_token_latency_seconds_count"] == 199 - accepted
    for name in ("time_to_first_token", "e2e_request_latency", "request_time_per_output_token"):
        assert grown[f"{name}_seconds_count"] == 1
    phases = sum(grown[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode"))
    assert phases == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    lengths = [grown[f"request_{name}_tokens_sum"] for name in ("prompt", "generation", "max_num_generation")]
    assert lengths == [8, 200, 200]
    assert 'vllm:num_requests_running{engine="0",model_name="tiny"}' in server.http.get("/metrics").text
