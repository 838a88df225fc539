from collections import UserDict

import numpy as np
import pytest

from jaxinfer.inputs import TextPrompt, TokensPrompt, parse_prompts


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("hé", "hé"),
        (np.str_("a"), "a"),
        (TextPrompt(prompt="a"), "a"),
        ({"prompt": "a", "prompt_token_ids": None, "multi_modal_data": None}, "a"),
        (TokensPrompt(prompt_token_ids=[1, 2], prompt="a"), [1, 2]),
        (UserDict(prompt_token_ids=np.array([1, 2], np.uint16)), [1, 2]),
        ([1, 2], [1, 2]),
        ((np.int32(1), np.array(2)), [1, 2]),
        (np.array([1, 2]), [1, 2]),
        (range(1, 3), [1, 2]),
    ],
)
def test_each_form_alone_and_among_others(prompt, expected):
    # repr tells NumPy's scalars from Python's.
    assert repr(parse_prompts(prompt)) == repr([expected])
    assert repr(parse_prompts([prompt, "b"])) == repr([expected, "b"])
    assert repr(parse_prompts(iter(["b", prompt]))) == repr(["b", expected])


def test_arrays_of_prompts_and_no_prompts():
    assert parse_prompts(np.array([[1, 2], [3, 4]])) == [[1, 2], [3, 4]]
    assert parse_prompts(np.array(["a", "b"])) == ["a", "b"]
    assert parse_prompts([]) == []


def test_ids_are_copied():
    ids = [1, 2]
    parsed = parse_prompts(ids) + parse_prompts({"prompt_token_ids": ids})
    ids.clear()
    assert parsed == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    "prompt",
    [
        None,
        5,
        b"ab",
        "a\ud800",
        [1, 2.0],
        [1, True],
        [1, None],
        np.ones(2),
        np.ones(2, bool),
        {},
        {"prompt": 5},
        {"prompt_token_ids": "12"},
        {"prompt_token_ids": [[1, 2]]},
        {"prompt_token_ids": {1, 2}},
    ],
    ids=ascii,
)
def test_a_bad_prompt_is_named(prompt):
    with pytest.raises(ValueError, match="prompt 0"):
        parse_prompts(prompt)
    with pytest.raises(ValueError, match="prompt 1"):
        parse_prompts(["fine", prompt])


def test_an_unsupported_key_is_named():
    with pytest.raises(ValueError, match=r"prompt 0.*cache_salt"):
        parse_prompts({"prompt": "a", "cache_salt": "x"})
