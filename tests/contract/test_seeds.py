"""What the manual warns of."""

from tests.support.helpers import generate, params, small_llm

PROMPT = [5, 6, 7]


def test_neighbouring_seeds_share_samples(llm):
    zero, one, four = (
        [tuple(sample.token_ids) for sample in output.outputs]
        for output in generate(llm, [PROMPT] * 3, [params(temperature=1, n=4, seed=s) for s in (0, 1, 4)])
    )
    assert zero[1:] == one[:3] and len({*zero, *one}) == 5
    assert len({*zero, *four}) == 8


def test_every_request_moves_the_count_behind_the_seeds_of_unseeded_ones(tiny_model):
    seeds = [output.seed for output in generate(small_llm(tiny_model), [PROMPT] * 5)]
    assert len(set(seeds)) == 5
    llm = small_llm(tiny_model)
    llm.score(PROMPT, [[8], [9]], use_tqdm=False)
    llm.export_kv(PROMPT)
    generate(llm, [PROMPT], params(temperature=1, n=2, seed=3))
    assert generate(llm, [PROMPT])[0].seed == seeds[4]
