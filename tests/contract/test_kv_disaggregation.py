"""One process prefills and another decodes, on a W8A8 model, each among other traffic."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from jaxinfer import KVBundle
from tests.support.helpers import SIZES, bits, generate, params, random_ids, small_llm
from tests.support.stepping import finish, has_ended, step, submit

# Small steps cut the prompts into chunks, and leave few programs to compile.
MODEL_OPTIONS = {"quantization": "int8", "max_num_batched_tokens": 16, "max_num_seqs": 4}
PAGE, REPLAYS = SIZES["block_size"], 20
SHORT = random_ids(5, 5)
AROUND_AN_EDGE = [random_ids(length, length) for length in (4 * PAGE - 1, 4 * PAGE, 4 * PAGE + 1)]
PROMPTS = [SHORT, *AROUND_AN_EDGE]


@contextmanager
def traffic(llm, seed):
    """Other requests, which differ with the seed and are under way when the body starts."""
    prompts = [random_ids(1000 + 3 * seed + i, 2 + seed) for i in range(1 + seed % 3)]
    jobs = [llm._instance.intake.generation(prompt, params(max_tokens=6 + seed % 5)) for prompt in prompts]
    stream = submit(llm, jobs)
    step(llm, seed % 3)
    assert not any(map(has_ended, jobs))
    yield
    finish(llm, stream)


def prefill(model, folder):
    llm = small_llm(model, **MODEL_OPTIONS)
    for replay in range(REPLAYS):
        if replay % 2:
            llm.reset_prefix_cache()
        for prompt in PROMPTS:
            with traffic(llm, replay):
                llm.export_kv(prompt).save(Path(folder, f"{len(prompt)}-{replay}"))
    print(json.dumps({"cached_tokens": llm.stats.cached_tokens}))


@pytest.fixture(scope="module")
def single(tiny_model):
    """Each prompt's digest and answer, from one engine with nothing else to do."""
    llm, results = small_llm(tiny_model, **MODEL_OPTIONS), {}
    for prompt in PROMPTS:
        answer = bits(generate(llm, [prompt]))
        llm.reset_prefix_cache()
        results[len(prompt)] = llm.export_kv(prompt).digest, answer
    return results


@pytest.fixture(scope="module")
def exported(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    command = [sys.executable, "-m", "tests.contract.test_kv_disaggregation", tiny_model, folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["cached_tokens"], "some exports should come from the prefix cache"
    return lambda prompt, replay: KVBundle.load(folder / f"{len(prompt)}-{replay}")


@pytest.fixture(scope="module")
def decoder(tiny_model):
    return small_llm(tiny_model, **MODEL_OPTIONS)


@pytest.mark.parametrize(
    ("prompt", "warm_pages"),
    [(SHORT, 0), *((prompt, pages) for prompt in AROUND_AN_EDGE for pages in (0, 2))],
    ids=lambda value: str(len(value)) if isinstance(value, list) else f"{value} warm pages",
)
def test_replays_have_one_digest_and_one_answer(single, exported, decoder, prompt, warm_pages):
    for replay in range(REPLAYS):
        decoder.reset_prefix_cache()
        if warm_pages:
            generate(decoder, [prompt[: warm_pages * PAGE + 3]], params(max_tokens=1))
        bundle = exported(prompt, replay)
        with traffic(decoder, REPLAYS - replay):
            assert decoder.import_kv(bundle) == len(prompt) // PAGE * PAGE
            outputs = generate(decoder, [prompt])
        assert (bundle.digest, bits(outputs)) == single[len(prompt)]
        assert outputs[0].num_cached_tokens == (len(prompt) - 1) // PAGE * PAGE


@pytest.mark.parametrize("half", [0, 1], ids=["keys", "values"])
def test_kv_that_was_altered_behind_the_digests_changes_the_logprobs(single, exported, decoder, half):
    prompt = AROUND_AN_EDGE[-1]
    bundle = exported(prompt, 0)
    for page, is_used in (0, False), (1, True), (3, True):  # the first page is cached, and so is not taken
        kv = bundle.kv.copy()
        kv[0, -1, half, :, page * PAGE + 5] *= -1
        decoder.reset_prefix_cache()
        generate(decoder, [prompt[: PAGE + 3]], params(max_tokens=1))
        decoder.import_kv(KVBundle.seal(prompt, kv, bundle.fingerprint, bundle.fingerprint_parts))
        assert (bits(generate(decoder, [prompt])) != single[len(prompt)][1]) == is_used


if __name__ == "__main__":
    prefill(*sys.argv[1:])
