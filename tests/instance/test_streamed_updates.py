"""`update_weights` from an iterable or in parts, and sleep, as RL frameworks call them."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jax
import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from jaxinfer import AsyncLLM
from jaxinfer.checkpoint import open_checkpoint
from tests.support.helpers import bits, generate, params, random_ids, small_llm
from tests.support.tiny import save_model

pytestmark = pytest.mark.gpu_rl

PROMPTS = [random_ids(0, 40)]
NORM, HEAD = "model.norm.weight", "lm_head.weight"


def tensors(folder):
    return dict(open_checkpoint(folder).tensors())


def identity(llm):
    return llm.fingerprint, bits(generate(llm, PROMPTS))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="module")
def engine(trained):
    return small_llm(trained)


@pytest.fixture(scope="module")
def new(engine):
    """What an engine that was loaded with the trained weights gives."""
    return identity(engine)


@pytest.fixture
def learner(engine, new, tiny_model):
    """Awake, with the untrained weights, and their pages in the prefix cache."""
    engine.update_weights(tiny_model)
    engine.wake_up()
    assert identity(engine) != new
    return engine


def test_named_parameters(learner, trained, new):
    learner.update_weights(AutoModelForCausalLM.from_pretrained(trained).named_parameters())
    assert identity(learner) == new


def test_one_tensor_is_held_at_a_time_and_made_on_the_callers_thread(learner, trained, new):
    def pairs():
        for name, value in tensors(trained).items():
            assert threading.current_thread() is caller
            copy = value.copy()
            alive = weakref.ref(copy)
            yield name, copy
            copy[...] = 0  # trainers reuse their buffers
            del copy
            jax.device_put(0)  # JAX lets go of what it has read at its next transfer
            assert alive() is None

    caller = threading.current_thread()
    learner.update_weights(pairs())
    assert identity(learner) == new


@pytest.mark.parametrize("form", [dict, iter])
def test_parts_add_up_to_the_whole(learner, trained, tiny_model, new, form):
    first, *rest = tensors(trained).items()
    learner.update_weights(form([first]), partial=True)
    mixture = identity(learner)
    for pair in rest:
        learner.update_weights(form([pair]), partial=True)
    assert identity(learner) == new
    learner.update_weights(tensors(tiny_model) | dict([first]))
    assert identity(learner) == mixture


def test_a_request_that_arrives_in_mid_update_waits_for_the_new_weights(learner, trained, new):
    def pairs():
        for index, pair in enumerate(tensors(trained).items()):
            if index == 5:
                waiting.append(thread.submit(generate, learner, PROMPTS))
                while learner._instance.worker._calls.empty():
                    assert not waiting[0].done()
            yield pair

    waiting = []
    with ThreadPoolExecutor(1) as thread:
        learner.update_weights(pairs())
    assert (waiting[0].result()[0].fingerprint, bits(waiting[0].result())) == new


def raising(pairs, error):
    yield from pairs[:-1]
    raise error


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda pairs: raising(pairs, OSError("the trainer died")), OSError, "the trainer died"),
        (lambda pairs: raising(pairs, KeyboardInterrupt("Ctrl-C")), KeyboardInterrupt, "Ctrl-C"),
        (lambda pairs: pairs[:-1], ValueError, "1 missing"),
        (lambda pairs: [*pairs[:3], (NORM, np.full(192, np.nan))], ValueError, "norm.weight is not finite"),
        (lambda pairs: [*pairs[:3], (NORM, np.ones(3))], ValueError, "misshapen"),
        (lambda pairs: [*pairs, ("value_head.weight", np.ones(3))], ValueError, "unknown .value_head"),
        (lambda pairs: [*pairs, (NORM, np.ones(192))], ValueError, "came twice"),
    ],
)
def test_after_a_failure_requests_wait_for_every_tensor(learner, trained, new, spoil, error, message):
    pairs = list(tensors(trained).items())
    with pytest.raises(error, match=f"(?s){message}.*refused until"):
        learner.update_weights(spoil(pairs))
    for some in pairs[1:], pairs[:1]:
        assert learner.fingerprint == learner.fingerprint_parts["weights"] == ""
        with pytest.raises(ValueError, match="Give every tensor again"):
            generate(learner, PROMPTS)
        learner.update_weights(some, partial=True)
    assert identity(learner) == new


def test_what_fails_before_its_first_tensor_is_in_changes_nothing(learner):
    def calling_back():
        yield learner.fingerprint

    before, bad = identity(learner), {HEAD: np.zeros((301, 192)), NORM: np.full(192, np.inf)}
    for source, error, message in [
        (bad, ValueError, "not finite"),  # a mapping is checked first, even in part
        ([("norm", np.ones(192))], ValueError, "unknown"),
        ([np.ones(192)], ValueError, r"\(name, array\) pairs"),
        (calling_back(), RuntimeError, "cannot use the LLM"),
    ]:
        with pytest.raises(error, match=message):
            learner.update_weights(source, partial=True)
        assert identity(learner) == before


def test_a_refused_update_does_not_keep_a_deleted_llm_alive(tiny_model):
    llm = small_llm(tiny_model)
    alive = weakref.ref(llm._instance.runner)
    gc.disable()
    try:
        with suppress(ValueError):
            llm.update_weights([(NORM, np.full(192, np.nan))])
        del llm
        assert alive() is None
    finally:
        gc.enable()


def test_a_tied_head_may_come_too_unless_it_differs(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, tie_word_embeddings=True))
    llm, state = small_llm(tmp_path), model.state_dict()
    fingerprint = llm.fingerprint
    with pytest.raises(ValueError, match="tied"):
        llm.update_weights((state | {HEAD: 2 * state[HEAD]}).items())
    for pairs in model.named_parameters(), state.items():
        llm.update_weights(pairs)
        assert llm.fingerprint == fingerprint


def test_an_8_bit_model_quantises_what_is_streamed(tiny_model, trained):
    llm, expected = (small_llm(folder, quantization="int8") for folder in (tiny_model, trained))
    llm.update_weights(tensors(trained).items())
    assert llm.fingerprint == expected.fingerprint


@pytest.mark.parametrize("tags", [[None], [["kv_cache"]], [["weights"], ["kv_cache"]]], ids=str)
def test_waking_up(learner, tags):
    before = identity(learner)
    learner.sleep(1)
    assert not learner._instance.runner.weights.arrays
    for some in tags:
        assert learner.is_sleeping()
        with pytest.raises(ValueError, match="asleep"):
            generate(learner, [])  # on several hosts, the same check finds calls that disagree
        learner.wake_up(some)
    assert not learner.is_sleeping() and identity(learner) == before


def test_level_2_cannot_keep_the_weights(learner):
    with pytest.raises(ValueError, match="Use level 1"):
        learner.sleep(2, keep_weights=True)
    assert not learner.is_sleeping()


def test_the_awaitable_forms_let_a_running_request_finish(learner, trained, new):
    async def last(stream):
        return [output async for output in stream][-1:]

    async def main():
        engine = AsyncLLM.from_llm(learner)
        running = engine.generate(PROMPTS[0], params(max_tokens=100))
        outputs = [await anext(running)]
        await engine.sleep()
        outputs = await last(running) or outputs
        assert await engine.is_sleeping()
        await engine.update_weights(tensors(trained).items())
        await engine.wake_up()
        assert await engine.reset_prefix_cache()
        return bits(outputs), bits(await last(engine.generate(PROMPTS[0], params())))

    old = bits(generate(learner, PROMPTS, params(max_tokens=100)))
    assert asyncio.run(main()) == (old, new[1])
