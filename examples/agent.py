"""Runs an agent twice, the second time on a busy server, and checks that the transcripts are equal.

pip install openai anthropic
jaxinfer serve ibm-granite/granite-4.0-350m
python examples/agent.py --api chat          # or responses, or messages
"""

import argparse
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--api", choices=["chat", "responses", "messages"], default="chat")
parser.add_argument("--seed", type=int, default=1, help="-1 leaves it to the server's --seed-from-request")
args = parser.parse_args()

QUESTION = "What is the weather like in Lisbon right now?"
NAME, DESCRIPTION = "get_weather", "Get the current weather in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SAMPLING = {"temperature": 0.7, "seed": args.seed}
MAX_TOKENS, MAX_TURNS, OTHER_CLIENTS = 80, 4, 4

key = os.environ.get("VLLM_API_KEY", "unused")
client = openai.OpenAI(base_url=f"{args.url}/v1", api_key=key)
try:
    model = client.models.list().data[0].id
except openai.APIConnectionError:
    sys.exit(f"No server answers at {args.url}. Start one: jaxinfer serve ibm-granite/granite-4.0-350m")


def get_weather(arguments):
    return json.dumps({"city": arguments.get("city"), "celsius": 23, "sky": "clear"})


# Each takes one turn: it adds the model's reply to the history, and returns the results of its calls.


def chat_turn(history):
    tool = {"type": "function", "function": {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}}
    reply = client.chat.completions.create(
        model=model, messages=history, tools=[tool], max_tokens=MAX_TOKENS, extra_body=SAMPLING
    )
    history.append((message := reply.choices[0].message).to_dict())
    return [
        {"role": "tool", "tool_call_id": c.id, "content": get_weather(json.loads(c.function.arguments))}
        for c in message.tool_calls or []
    ]


def responses_turn(history):
    tool = {"type": "function", "name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}
    reply = client.responses.create(
        model=model, input=history, tools=[tool], max_output_tokens=MAX_TOKENS, extra_body=SAMPLING
    )
    history += [item.to_dict() for item in reply.output]
    return [
        {"type": "function_call_output", "call_id": c.call_id, "output": get_weather(json.loads(c.arguments))}
        for c in reply.output
        if c.type == "function_call"
    ]


def messages_turn(history):
    import anthropic

    tool = {"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}
    reply = anthropic.Anthropic(base_url=args.url, api_key=key).messages.create(
        model=model, messages=history, tools=[tool], max_tokens=MAX_TOKENS, extra_body=SAMPLING
    )
    history.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(block.input)}
        for block in reply.content
        if block.type == "tool_use"
    ]
    return [{"role": "user", "content": results}] if results else []


def run_agent():
    turn = {"chat": chat_turn, "responses": responses_turn, "messages": messages_turn}[args.api]
    history = [{"role": "user", "content": QUESTION}]
    for _ in range(MAX_TURNS):
        if not (results := turn(history)):
            break
        history += results
    return "\n".join(map(json.dumps, history))


def keep_busy(number, started, done):
    """Returns how many chunks of other text it got."""
    chunks, ask = 0, [{"role": "user", "content": f"Tell a story about {number + 2} cats."}]
    while not done.is_set():
        with client.chat.completions.create(model=model, messages=ask, max_tokens=100, stream=True) as stream:
            for _ in stream:
                chunks += 1
                started.set()
                if done.is_set():
                    break
    return chunks


print(alone := run_agent())
with ThreadPoolExecutor(OTHER_CLIENTS) as pool:
    started, done = threading.Event(), threading.Event()
    others = [pool.submit(keep_busy, number, started, done) for number in range(OTHER_CLIENTS)]
    try:
        started.wait(60)
        under_load = run_agent()
    finally:
        done.set()
print(f"Other clients got {sum(other.result() for other in others)} chunks during the second run.")
if under_load != alone:
    sys.exit(f"The transcripts differ. The second is:\n{under_load}")
print("The transcripts are equal.")
