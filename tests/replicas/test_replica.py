"""Real replicas, in this process, under a mock of Ray."""

import os
import shutil
import weakref
from types import SimpleNamespace

import pytest
from safetensors.flax import load_file

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.request import Request
from jaxinfer.generate import main
from jaxinfer.instance import instance
from jaxinfer.options.engine import EngineOptions
from jaxinfer.replicas import Replicas, replica
from jaxinfer.replicas.pool import Pool
from tests.batch.test_run import write
from tests.replicas.conftest import SMALL
from tests.replicas.mock_ray import ray  # noqa: F401 (a fixture)
from tests.support.helpers import bits, params


@pytest.fixture(autouse=True)
def keeping_pytorch(ray, monkeypatch):  # noqa: F811
    """A replica hides it from its process."""
    monkeypatch.setattr(replica, "sys", SimpleNamespace(modules={}))


@pytest.fixture(scope="module")
def loaded(tiny_model):
    return instance.Instance(tiny_model, EngineOptions(**SMALL))


@pytest.fixture
def engine(loaded, tiny_model, monkeypatch):
    """Any replica gets it."""
    monkeypatch.setattr(instance, "Instance", lambda *_: loaded)
    before = loaded.fingerprint
    yield loaded
    if loaded.fingerprint != before:
        loaded.update_weights(tiny_model)


def scaled(tiny_model, factor):
    weights = load_file(os.path.join(tiny_model, "model.safetensors"))
    return {name: factor * weight for name, weight in weights.items()}


@pytest.mark.parametrize("flags", [[], ["-dp=1"]])
def test_one_long_sample_of_an_item_keeps_no_other_item_waiting(
    engine, command, tmp_path, monkeypatch, flags
):
    jobs, was_running = [], []

    def submit(stream, fresh, *args, submit=engine.submit):
        jobs.extend(fresh.values())
        was_running.extend(not jobs[0].samples[0].result.finish_reason for _ in fresh)
        return submit(stream, fresh, *args)

    def append(request, token_id, append=Request.append):
        append(request, token_id)
        if request is not jobs[0].samples[0] or len(jobs) > 1:
            request.result.finish_reason = "stop"

    monkeypatch.setattr(engine, "submit", submit)
    monkeypatch.setattr(Request, "append", append)
    monkeypatch.setattr(replica, "GATHER_SECONDS", 0.001)
    items = [{"prompt": "a", "n": 4, "max_tokens": 78, "ignore_eos": True}, {"prompt": "b"}]
    files = [tmp_path / "out.jsonl", "--input", write(tmp_path / "in.jsonl", items)]
    assert main([*command, *map(str, files), *flags]) == 0
    assert was_running == [True, True]


def test_an_update_that_fails_half_way_is_undone(engine, tiny_model, monkeypatch):
    def fail_half_way(tensors, load=engine.runner.model.load):
        monkeypatch.setattr(engine.runner.model, "load", load)
        yield next(load(tensors))
        raise ValueError("The checkpoint went away.")

    with Replicas(tiny_model, data_parallel_size=1) as replicas:
        replicas.update_weights(scaled(tiny_model, 2))
        before = replicas.generate("a", params(seed=0))
        monkeypatch.setattr(engine.runner.model, "load", fail_half_way)
        with pytest.raises(ValueError, match="went away"):
            replicas.update_weights(scaled(tiny_model, 4))
        assert bits(replicas.generate("a", params(seed=0))) == bits(before)


@pytest.mark.filterwarnings("error:This call repeats")
def test_a_repeated_seed_gets_an_llms_warning(engine, tiny_model):
    sampled = params(temperature=1.0, seed=0, max_tokens=1)
    with Replicas(tiny_model, data_parallel_size=1) as replicas:
        replicas.generate(["a", "b", [5], [6]], sampled)
        with pytest.warns(UserWarning, match="same seed") as caught:
            replicas.generate([[5], "b", [5]], sampled)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_update_means_what_it_does_to_an_llm(engine, tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "step")
    weights, given, before = scaled(tiny_model, 2), [], engine.fingerprint
    with Replicas(tiny_model, data_parallel_size=1) as replicas:
        with pytest.raises(ValueError, match=r"model\.norm\.weight came twice with different values"):
            replicas.update_weights(
                [*weights.items(), ("model.norm.weight", 2 * weights["model.norm.weight"])]
            )
        assert replicas.fingerprint == before
        monkeypatch.chdir(tmp_path)  # which a replica in another process does not
        monkeypatch.setattr(Pool, "update_weights", lambda _, source: given.append(source))
        replicas.update_weights("step")
        replicas.update_weights("a/hub-name")
    assert given == [str(tmp_path / "step"), "a/hub-name"]


@pytest.mark.exhaustive
def test_ctrl_c_in_the_first_update_brings_back_weights_that_no_checkpoint_has(ray, tiny_model, monkeypatch):  # noqa: F811
    options, sampling = SMALL | {"load_format": "dummy"}, SamplingParams(max_tokens=4, logprobs=1)
    expected = LLM(tiny_model, **options).generate("a", sampling, use_tqdm=False)

    def interrupt(call, get=ray.get):
        monkeypatch.setattr(ray, "get", get)
        raise KeyboardInterrupt

    def load(*args, load=instance.Instance):
        assert not old(), "A card has no room for two engines."
        return load(*args)

    with Replicas(tiny_model, data_parallel_size=1, **options) as replicas:
        monkeypatch.setattr(ray, "get", interrupt)
        with pytest.raises(KeyboardInterrupt):
            replicas.update_weights(scaled(tiny_model, 2))
        old = weakref.ref(ray.actors[0].state._instance.runner)
        monkeypatch.setattr(instance, "Instance", load)
        assert replicas.generate("a", sampling) == expected
