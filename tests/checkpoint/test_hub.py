import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from jaxinfer.checkpoint import find_tokenizer, open_checkpoint
from tests.support.tiny import CHAT_TEMPLATE, END_OF_TURN, EOS

NAME = "owner/tiny"


class Mirror(BaseHTTPRequestHandler):
    """Serves one model's files by name, and no listings."""

    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        file = hub.folder / Path(self.path).name
        found = self.path.startswith(f"/{NAME}/resolve/") and file.exists()
        status = hub.outage or hub.failures.get(file.name, 200 if found else 404)
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status == 404 and hub.explains_404:
            self.send_header("X-Error-Code", "EntryNotFound")
        if status == 401:
            self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder = Path(shutil.copytree(tiny_model, tmp_path / "served"))
        server.requests, server.failures, server.commit, server.explains_404 = [], {}, "a" * 40, False
        server.outage = None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_fetches_by_name_and_weights_only_on_demand(hub):
    checkpoint = open_checkpoint(NAME, revision="v2")
    assert AutoTokenizer.from_pretrained(find_tokenizer(NAME, "v2")).chat_template == CHAT_TEMPLATE
    assert not any("safetensors" in request for request in hub.requests)
    assert len(checkpoint.tensors()) == 21
    assert all(request.startswith(f"/{NAME}/resolve/v2/") for request in hub.requests)


def test_a_cached_model_works_offline(hub, monkeypatch):
    open_checkpoint(NAME).tensors()
    tokenizer = find_tokenizer(NAME)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(NAME).eos_token_ids == (EOS, END_OF_TURN)
    assert len(open_checkpoint(NAME).tensors()) == 21
    assert find_tokenizer(NAME) == tokenizer
    with pytest.raises(ValueError, match="unset HF_HUB_OFFLINE"):
        open_checkpoint("owner/other")
    assert hub.requests == []


@pytest.mark.parametrize("explains_404", [False, True])
def test_an_optional_file_may_be_absent(hub, explains_404):
    hub.explains_404 = explains_404
    (hub.folder / "generation_config.json").unlink()
    assert open_checkpoint(NAME).generation_config == {}


@pytest.mark.parametrize(
    ("filename", "load"),
    [("generation_config.json", open_checkpoint), ("chat_template.jinja", find_tokenizer)],
)
def test_a_failure_is_not_taken_for_absence(hub, filename, load):
    hub.failures[filename] = 403
    with pytest.raises(ValueError, match=f"cannot fetch {filename}"):
        load(NAME)


def test_an_absence_on_record_outlasts_a_failure(hub):
    hub.explains_404 = True
    tokenizer = find_tokenizer(NAME)
    hub.failures = dict.fromkeys(["tokenizer.json", "vocab.json"], 403)
    assert find_tokenizer(NAME) == tokenizer


@pytest.mark.parametrize("status", [503, 429, 401])
def test_a_cached_model_opens_at_once_while_the_hub_is_down_or_wants_a_token(hub, status):
    hub.explains_404 = True
    (hub.folder / "generation_config.json").unlink()
    open_checkpoint(NAME).tensors()
    tokenizer = find_tokenizer(NAME)
    hub.outage, hub.requests = status, []
    assert len(open_checkpoint(NAME).tensors()) == 21
    assert find_tokenizer(NAME) == tokenizer
    assert len(hub.requests) == 2  # each asks which commit is the newest, and never tries again


def test_a_gated_model_that_is_cached_in_part_is_refused(hub):
    open_checkpoint(NAME)
    hub.outage = 401
    with pytest.raises(ValueError, match=r"refuses model\.safetensors.*hf auth login"):
        open_checkpoint(NAME).tensors()


def test_an_absence_on_record_ends_with_its_commit(hub):
    hub.explains_404, file = True, hub.folder / "generation_config.json"
    file.unlink()
    assert open_checkpoint(NAME).generation_config == {}
    file.write_text('{"top_k": 3}')
    hub.commit = "b" * 40
    assert open_checkpoint(NAME).generation_config == {"top_k": 3}


def test_never_mixes_two_commits(hub):
    checkpoint = open_checkpoint(NAME)
    hub.commit = "b" * 40
    with pytest.raises(ValueError, match="changed on the hub"):
        checkpoint.tensors()


@pytest.mark.parametrize("load", [open_checkpoint, find_tokenizer])
def test_names_an_unknown_model(hub, load):
    with pytest.raises(ValueError, match="owner/other is not a folder"):
        load("owner/other")


@pytest.mark.parametrize("path", ["./absent", "../absent", "/absent/model", "~/absent", "a/b/c", Path("a/b")])
def test_a_missing_folder_is_not_looked_up(hub, path):
    with pytest.raises(ValueError, match=r"folder .* does not exist"):
        open_checkpoint(path)
    assert hub.requests == []


@pytest.mark.hub
def test_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = open_checkpoint(name)
    assert (checkpoint.config.num_heads, checkpoint.config.num_kv_heads) == (9, 3)
    assert sum(tensor.size for tensor in checkpoint.tensors().values()) == 134_515_008
    assert AutoTokenizer.from_pretrained(find_tokenizer(name)).eos_token_id in checkpoint.eos_token_ids
