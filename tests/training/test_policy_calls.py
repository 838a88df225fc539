"""What the policy takes, and what it refuses."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from jaxinfer.llm import instance_of
from jaxinfer.models.shapes import tensor_shapes
from jaxinfer.runtime.sampling.sampler import Stage
from jaxinfer.training.model import PackedModel
from jaxinfer.training.packing import Packer
from pallas_kernels.hopper import Hopper
from tests.pallas_kernels.harness import kernels_lowered
from tests.support.helpers import params, random_ids, small_llm
from tests.support.tiny import SHAPE


@pytest.fixture(scope="module")
def policy(sampling_llm):
    return sampling_llm.policy()


def sequences_in(batch):
    """Reads each continuation, and the tokens that its last row attends to, back out of a batch."""
    parts = jax.tree.map(lambda x: x.reshape(batch.shards, -1, *x.shape[1:]), batch)
    contexts = []
    for shard in range(batch.shards):
        (tokens, _, tree), source = jax.tree.map(
            lambda x, at=shard: x[at], (parts.inputs, parts.scored.source)
        )
        size, sees = len(tokens) // len(tree.end), np.asarray(tree.sees)
        for row in source:
            pages = np.flatnonzero(sees[row // size])
            assert tree.depth[pages].tolist() == list(range(len(pages)))
            contexts.append(
                tokens.reshape(-1, size)[pages].ravel()[: (len(pages) - 1) * size + row % size + 1].tolist()
            )
    chosen = batch.unpack(np.arange(len(batch.mask)))
    return [
        [(contexts[row], batch.scored.token[row], batch.sequence[row]) for row in rows] for rows in chosen
    ]


@pytest.mark.parametrize(("max_tokens", "shards"), [(256, 1), (512, 3), (10**9, 2)])
def test_every_token_is_predicted_from_its_own_past_and_order_is_kept(policy, max_tokens, shards):
    rng = np.random.default_rng(max_tokens)
    stems = [random_ids(i % 2, 64) + random_ids(i, 70) for i in range(4)]
    prompts = [stems[rng.integers(4)][: rng.choice([1, 16, 64, 65, 130])] for _ in range(60)]
    continuations = [random_ids(i % 3, rng.choice([0, 1, 15, 17, 100])) for i in range(60)]
    batches = policy.micro_batches(prompts, continuations, max_tokens=max_tokens, shards=shards)

    assert len({str(jax.tree.map(np.shape, batch)) for batch in batches}) == 1
    assert len(batches[0].mask) <= shards * min(max_tokens, 4096)
    assert list(itertools.chain(*map(sequences_in, batches))) == [
        [(prompt + own[:i], token, place) for i, token in enumerate(own)]
        for place, (prompt, own) in enumerate(zip(prompts, continuations, strict=True))
    ]


def test_batches_come_in_few_shapes(policy):
    sizes = {len(policy.pack([[1]], [random_ids(0, length)]).mask) for length in range(1, 1200, 37)}
    assert sizes == {256, 384, 512, 768, 1024, 1536}


def test_texts_one_prompt_for_all_and_nothing_at_all(policy):
    batch = policy.pack("Hi", ["a", "", "bcd"])
    assert batch.unpack(batch.sequence) == [[0], [], [2, 2, 2]]
    assert policy.micro_batches([], [], max_tokens=256) == []
    empty = policy.pack([], [])
    assert not empty.mask.any() and empty.unpack(empty.mask) == []


def test_the_weights_are_the_trainers_own(float32_llm):
    policy = float32_llm.policy()
    before = jax.tree.map(np.array, weights := policy.weights())
    assert {name: x.shape for name, x in weights.items()} == tensor_shapes(
        instance_of(float32_llm).description.config
    )
    jax.tree.map(lambda x: x.delete(), weights)  # as donation does
    assert all(np.array_equal(x, before[name]) for name, x in policy.weights().items())


def shapes_in(jaxpr):
    for equation in jaxpr.eqns:
        yield from (getattr(value.aval, "shape", ()) for value in equation.outvars)
    for inner in subjaxprs(jaxpr):
        yield from shapes_in(inner)


def test_no_array_holds_all_rows_logits_or_all_layers_activations(policy):
    batch = policy.pack([random_ids(i, 100) for i in range(30)], [random_ids(0, 80)] * 30)
    gradient = jax.grad(lambda weights: policy.logprobs(weights, batch).sum())
    shapes, rows = set(shapes_in(jax.make_jaxpr(gradient)(policy.weights()).jaxpr)), len(batch.mask)
    assert max(shape[0] for shape in shapes if shape[1:] == (SHAPE["vocab_size"],)) <= 1024 < rows
    layers = SHAPE["num_hidden_layers"]
    assert {shape for shape in shapes if shape[:2] == (layers, rows)} == {
        (layers, rows, SHAPE["hidden_size"])
    }


def test_it_lowers_with_the_hopper_kernels(sampling_llm, policy):
    instance, backend, dtype = instance_of(sampling_llm), Hopper(132), np.dtype("bfloat16")
    config, job = instance.description.config, instance.intake.scoring([1, 2], [3], params())
    model = PackedModel(config, dtype, backend, normalise=True, platform="gpu")
    (batch,) = Packer(config, dtype, backend.tree_page).batches(job.samples, Stage.TOP_P, 1, None)
    score = jax.checkpoint(lambda weights, batch: model.score(model.held(weights), batch, True).sum())
    gradient = jax.grad(
        lambda weights, batch: jax.lax.map(lambda _: score(weights, batch), batch.mask[:2]).sum()
    )
    assert kernels_lowered(gradient, policy.weights(), batch) > 10


def test_bad_arguments_are_refused_by_name(policy):
    weights, batch = policy.weights(), policy.pack([1], [2])
    norm, micro = "model.norm.weight", partial(policy.micro_batches, [[1], [1] * 300], [[2], [2]])
    for message, call in {
        r"Request 1 needs 300 rows, more than max_tokens=299": lambda: micro(max_tokens=299),
        "max_tokens must be at least 1": lambda: micro(max_tokens=0),
        "shards must be an integer": lambda: micro(max_tokens=512, shards=1.5),
        "2 prompts and 1 continuations": lambda: policy.pack([[1], [2]], [[3]]),
        "token id 301, which is outside": lambda: policy.pack([1], [301]),
        f"1 missing .{norm}": lambda: policy.logprobs({k: x for k, x in weights.items() if k != norm}, batch),
        "1 unexpected .value_head": lambda: policy.logprobs(weights | {"value_head": weights[norm]}, batch),
        f"wrong shape .{norm}": lambda: policy.logprobs(weights | {norm: weights[norm][1:]}, batch),
        "weights must be a mapping": lambda: policy.logprobs(batch, weights),
        "batch must be one batch": lambda: policy.logprobs(weights, [batch]),
        r"256 rows, but the values' shape is \(3,\)": lambda: batch.unpack([1, 2, 3]),
        "need xla_allow_excess_precision=False": lambda: policy.jit(
            abs, compiler_options={"xla_allow_excess_precision": True}
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_quantised_engine_refuses(tiny_model):
    with pytest.raises(ValueError, match=r"policy\(\) does not work with quantization"):
        small_llm(tiny_model, quantization="int8").policy()
