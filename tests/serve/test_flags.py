import socket

import pytest

from jaxinfer.serve.__main__ import main, make_parser
from jaxinfer.serve.options import ServerOptions


def options(*words):
    return ServerOptions.from_flags(make_parser().parse_args(["model", *words]), "model")


def test_defaults_are_private():
    assert make_parser().parse_args([]).host == "127.0.0.1"
    found = options()
    assert not (found.enable_log_requests or found.trust_request_chat_template or found.kv_producer)


def test_the_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "ambient")
    assert (options().api_key, options("--api_key", "given").api_key) == (["ambient"], ["given"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name one model"),
        (["a", "--model", "b"], "Name one model"),
        (["--api-key", "key", "a"], "Name one model"),
        (["a", "--api-key", ""], "not empty"),
        (["a", "--max-n", "0"], "--max-n"),
        (["a", "--kv-peers", "127.0.0.1"], "--kv-peers"),
        (["a", "--kv-transfer-config", "{}"], "--kv-producer"),
    ],
)
def test_bad_flags_are_refused_before_loading(words, message, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err


def test_a_busy_port_is_refused_before_loading(tmp_path):
    pytest.importorskip("fastapi")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="--port"):
        main([str(tmp_path), "--port", str(taken.getsockname()[1])])
