"""A real model calls a tool and uses its result, through the official clients and an agent framework."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("anthropic")
pytest.importorskip("openai")

import anthropic
import openai
import pydantic

from tests.serve.servers import KEY, ROOT

pytestmark = [pytest.mark.hub, pytest.mark.exhaustive]

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = {"role": "user", "content": "What is the temperature in Lisbon?"}
RESULT = '{"celsius": 37}'  # which no model would guess
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_temperature", "description": "Get the temperature in a city."}


class City(pydantic.BaseModel):
    city: str


class Report(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def granite(start):
    flags = "--max-model-len 2048 --max-num-seqs 8 --max-num-batched-tokens 128 --num-gpu-blocks-override 512"
    server = start("jaxinfer.serve", MODEL, *flags.split(), "--seed-from-request", "--api-key", KEY)
    yield server
    server.kill()
    assert "Traceback" not in server.log


@pytest.fixture
def client(granite):
    return openai.OpenAI(base_url=f"{granite.url}/v1", api_key=KEY, max_retries=0)


def test_openai_parse_with_a_strict_tool_and_a_schema(client):
    asked = {"tools": [openai.pydantic_function_tool(City, **ABOUT)], "response_format": Report, **GREEDY}
    first = client.chat.completions.parse(messages=[QUESTION], **asked).choices[0].message
    (call,) = first.tool_calls
    assert call.function.parsed_arguments == City(city="Lisbon")
    history = [QUESTION, first, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    last = client.chat.completions.parse(messages=history, **asked).choices[0].message
    assert last.parsed == Report(city="Lisbon", celsius=37)


def test_openai_streamed_tool_calls(client):
    asked = {"tools": [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}], **GREEDY}

    def streamed(history):
        with client.chat.completions.stream(messages=history, **asked) as stream:
            return stream.get_final_completion().choices[0]

    first = streamed([QUESTION])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Lisbon"})
    (whole,) = client.chat.completions.create(messages=[QUESTION], **asked).choices[0].message.tool_calls
    assert (whole.id, whole.function.arguments) == (call.id, call.function.arguments)
    last = streamed([QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}])
    assert last.finish_reason == "stop" and "37" in last.message.content


def test_openai_responses(client):
    asked = {"tools": [{"type": "function", **ABOUT, "parameters": SCHEMA}], **GREEDY}
    (call,) = client.responses.create(input=[QUESTION], **asked).output
    assert json.loads(call.arguments) == {"city": "Lisbon"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    with client.responses.stream(input=[QUESTION, call, result], **asked) as stream:
        assert "37" in stream.get_final_response().output_text


def test_anthropic(granite):
    claude = anthropic.Anthropic(base_url=granite.url, api_key=KEY, max_retries=0)
    asked = {"tools": [ABOUT | {"input_schema": SCHEMA}], "max_tokens": 100, **GREEDY}
    with claude.messages.stream(messages=[QUESTION], **asked) as stream:
        (call,) = (first := stream.get_final_message()).content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Lisbon"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    last = claude.messages.create(
        messages=[QUESTION, {"role": "assistant", "content": [call]}, result], **asked
    )
    assert last.stop_reason == "end_turn" and "37" in last.content[0].text


@pytest.mark.parametrize("kind", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_openais_agents_sdk(granite, kind):
    agents, cities = pytest.importorskip("agents", reason="needs pip install openai-agents"), []
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Get the temperature in a city."""
        cities.append(city)
        return RESULT

    async def run_twice():
        client = openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key=KEY, max_retries=0)
        model, settings = getattr(agents, kind)(MODEL, client), agents.ModelSettings(temperature=0.5)
        agent = agents.Agent(name="weather", model=model, model_settings=settings, tools=[get_temperature])
        whole = await agents.Runner.run(agent, QUESTION["content"])
        streamed = agents.Runner.run_streamed(agent, QUESTION["content"])
        async for _ in streamed.stream_events():
            pass
        return whole.final_output, streamed.final_output

    whole, streamed = asyncio.run(run_twice())
    assert cities == ["Lisbon"] * 2 and "37" in whole
    assert streamed == whole  # it sends no seed


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_the_example_repeats_its_run_under_load(granite, api):
    command = [sys.executable, ROOT / "examples/agent.py", "--url", granite.url, "--api", api]
    run = subprocess.run(command, env=os.environ | {"VLLM_API_KEY": KEY}, capture_output=True, text=True)
    print(run.stdout)
    *transcript, load, verdict = run.stdout.splitlines() or [run.stderr]
    assert (run.returncode, verdict) == (0, "The transcripts are equal."), run.stderr
    assert "get_weather" in transcript[1] and "23" in transcript[-1] and int(load.split()[3]) > 20
