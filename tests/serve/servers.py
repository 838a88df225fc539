"""Server processes on loopback, and ways to talk to them."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aiohttp
import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.helpers import chosen_logprobs

KEY = "test-key"
HEADERS = {"Authorization": f"Bearer {KEY}"}
ROOT = Path(__file__).parents[2]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# What tests.support.helpers.params asks for.
PLAIN = {"temperature": 0, "max_tokens": 12, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


class Endpoint:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, headers=HEADERS, timeout=120, trust_env=False)

    def post(self, path=COMPLETIONS, /, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path=COMPLETIONS, /, **body):
        response = self.http.post(path, json=body)
        assert response.status_code != 200
        error = response.json()["error"]
        assert error["code"] == response.status_code
        return error

    def chunks(self, path=COMPLETIONS, /, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return parse_events(response.text)

    def send_raw(self, path=COMPLETIONS, /, **body):
        """A connection that has sent its request and reads nothing."""
        content, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        return connection

    def session(self):
        return aiohttp.ClientSession(self.url, headers=HEADERS, connector=aiohttp.TCPConnector(limit=0))

    def metrics(self):
        """By name, or by name and the value of a label beyond the usual ones."""
        found = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                extra = [
                    value for name, value in sample.labels.items() if name not in ("model_name", "engine")
                ]
                found[":".join([sample.name.removeprefix("vllm:"), *extra])] = sample.value
        return found

    def growth_since(self, before):
        return Counter({name: value - before[name] for name, value in self.metrics().items()})

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metrics().__getitem__, gauges)))


class Server(Endpoint):
    def __init__(self, log, *arguments):
        self._log, self._arguments, self.port = log, arguments, 0
        self._start()

    def _start(self):
        command = [sys.executable, "-m", *map(str, self._arguments), "--port", str(self.port)]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at http://127.0.0.1:(\d+)\n", self.log)

        try:
            super().__init__(int(wait_until(address, 900)[1]))
        except BaseException:
            self.kill()
            raise

    @property
    def log(self):
        return self._log.read_text()

    def revived(self):
        """Some tests end a server that others share."""
        if self.process.poll() is not None:
            self._start()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class FakePeer(ThreadingHTTPServer):
    """Records the paths that it is asked for, and answers with what `reply` makes of each."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _FakeHandler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.paths, self.reply = [], lambda path: (404, {}, b"")


class _FakeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status, headers, content = self.server.reply(self.path)
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def parse_events(text):
    *events, last, rest = text.split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


async def ask(session, body, path=COMPLETIONS):
    """The whole reply, or the chunks of a streamed one."""
    async with session.post(path, json=body) as response:
        text = await response.text()
        assert response.status == 200, text
    return parse_events(text) if body.get("stream") else json.loads(text)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 1800))


def joined(chunks):
    """The choices that streamed chunks add up to."""
    choices = {}
    for piece in (piece for chunk in chunks for piece in chunk["choices"]):
        choice = choices.setdefault(piece["index"], {})
        assert not choice.get("finish_reason")
        _add(choice, {"message" if name == "delta" else name: value for name, value in piece.items()})
    return [choices[index] for index in sorted(choices)]


def _add(whole, piece):
    for name, value in piece.items():
        if isinstance(value, dict):
            whole[name] = _add(whole.get(name) or {}, value)
        elif isinstance(value, str | list) and whole.get(name):
            whole[name] = whole[name] + value
        else:
            whole[name] = value
    return whole


def served_bits(choices):
    return [
        (c["token_ids"], c["text"], c["finish_reason"], [x.hex() for x in c["logprobs"]["token_logprobs"]])
        for c in choices
    ]


def offline_bits(outputs):
    return [
        (c.token_ids, c.text, c.finish_reason, [x.hex() for x in chosen_logprobs(c)])
        for output in outputs
        for c in output.outputs
    ]
