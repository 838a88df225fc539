import random
import time

import pytest
import tokenizers
from tokenizers import decoders, models

from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.detokenizer import Detokenizer


def stable_text(detokenizer):
    return "".join(detokenizer.stable_parts)


def whole_text(detokenizer):
    return stable_text(detokenizer) + detokenizer.held_text


def run(tokenizer, output, prompt=(), **options):
    """The text, the stop string and the number of tokens read. Checks that streamed text stays."""
    ids = tokenizer.encode(output, add_special_tokens=False) if isinstance(output, str) else output
    detokenizer = Detokenizer(tokenizer, prompt, SamplingParams(max_tokens=None, **options).checked())
    streamed, stop, count = "", None, 0
    while stop is None and count < len(ids):
        stop = detokenizer.add(ids[count])
        count += 1
        assert stable_text(detokenizer).startswith(streamed)
        streamed = stable_text(detokenizer)
    assert whole_text(detokenizer).startswith(streamed)
    return whole_text(detokenizer), stop, count


@pytest.mark.parametrize("skip", [True, False])
def test_text_continues_the_prompt_wherever_it_is_cut(any_tokenizer, skip):
    ids = any_tokenizer.encode("<s>ab é😀 a  éééé.é\n한</s></s></s></s></s> b ab 😀 a")

    def decode(ids):
        return any_tokenizer.hf.decode(ids, skip_special_tokens=skip)

    whole = decode(ids)
    for cut in range(len(ids)):
        # The prompt owns the characters that it finishes.
        starts = [decode(ids[:end]) for end in range(cut + 1)]
        owned = max((s for start in starts for s in (start, start[:-1]) if whole.startswith(s)), key=len)
        assert run(any_tokenizer, ids[cut:], ids[:cut], skip_special_tokens=skip)[0] == whole[len(owned) :]


def test_random_ids(any_tokenizer, sentencepiece):
    rng = random.Random(0)
    last = any_tokenizer.encode("a", add_special_tokens=False)
    for _ in range(100):
        ids = rng.choices(range(len(any_tokenizer.hf) + 20), k=40) + last
        text, expected = run(any_tokenizer, ids)[0], any_tokenizer.hf.decode(ids, skip_special_tokens=True)
        if any_tokenizer is sentencepiece:
            # Its decoder gives up on a whole run of bytes if one is invalid. We keep the valid ones.
            remaining = iter(text)
            assert all(char in remaining for char in expected.replace("\ufffd", ""))
        else:
            assert text == expected


def test_a_replacement_character_that_the_model_wrote_is_kept(byte_level, sentencepiece):
    for tokenizer in (byte_level, sentencepiece):
        assert run(tokenizer, "a \ufffd b\ufffd")[0] == "a \ufffd b\ufffd"


def test_a_space_survives_after_a_text_that_began_with_bytes(sentencepiece):
    ids = sentencepiece.hf.convert_tokens_to_ids(["<0xC3>", "<0xA9>", "▁a"])
    assert run(sentencepiece, ids, [sentencepiece.hf.bos_token_id])[0] == "é a"


def test_a_decoder_that_rewrites_earlier_text(load):
    backend = tokenizers.Tokenizer(models.WordLevel({"x": 0, "a": 1, "b": 2}, "x"))
    backend.decoder = decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "???")])
    assert run(load(backend), [0, 1, 2, 0])[0] == "xabx"


@pytest.mark.parametrize("token", ["©", "Ã", "©Ã", "</s>", "a", None])
def test_long_runs_take_linear_time(merged_bytes, token):
    token_id = merged_bytes.hf.convert_tokens_to_ids(token) if token else 10**6
    ids = [token_id] * 20_000 + merged_bytes.encode("a")
    detokenizer = Detokenizer(merged_bytes, [], SamplingParams(stop="never"))
    start = time.process_time()
    assert not any(map(detokenizer.add, ids))
    assert time.process_time() - start < 2  # a quadratic decoder needs a minute
    assert whole_text(detokenizer) == merged_bytes.hf.decode(ids, skip_special_tokens=True)


def test_special_token_options(word_level):
    output = "a <s> </s> b"
    assert run(word_level, output, spaces_between_special_tokens=False)[0] == "a b"
    assert run(word_level, output, skip_special_tokens=False)[0] == output
    unspaced = run(word_level, output, skip_special_tokens=False, spaces_between_special_tokens=False)
    assert unspaced[0] == "a <s></s> b"


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("xabcdy", {"stop": ["abcd", "bc"]}, ("xa", "bc", 2)),
        ("xabcdy", {"stop": ["abcd", "bc"], "include_stop_str_in_output": True}, ("xabc", "bc", 2)),
        ("xabcdy", {"stop": ["cd", "abcd"]}, ("xab", "cd", 2)),
        ("xabcdy", {"stop": ["abcd", "cd"]}, ("x", "abcd", 2)),
        ("xxxxyz", {"stop": "xxy"}, ("xx", "xxy", 5)),
        ("xyz", {"stop": "xyzz"}, ("xyz", None, 3)),
        ("x😀y", {"stop": "😀"}, ("x", "😀", 5)),
        ("x.éy", {"stop": "."}, ("x", ".", 2)),  # the token with the stop ends in mid-character
        ("xyxy", {"stop": "y", "min_tokens": 1}, ("x", "y", 2)),
        ("xyxy", {"stop": "y", "min_tokens": 2}, ("xyx", "y", 4)),
        ("xyzw", {"stop": "xyz", "min_tokens": 2}, ("", "xyz", 3)),
        ("x</s>y", {"stop": "</s>"}, ("x", "</s>", 2)),
        ("x</s>y", {"stop": "</s>", "include_stop_str_in_output": True}, ("x", "</s>", 2)),
        ("x</s>y</s>z", {"stop": "</s>", "min_tokens": 2}, ("xy", "</s>", 4)),
        ("xy<s></s>abcd", {"stop": "y<s></s>ab"}, ("x", "y<s></s>ab", 5)),
        ("xy<s>abcd", {"stop": "y<s>ab", "include_stop_str_in_output": True}, ("xyab", "y<s>ab", 4)),
        ("x<s>yzx<s>z", {"stop": "<s>z"}, ("xyzx", "<s>z", 7)),
        ("x</s>y", {"stop": "xy"}, ("", "xy", 3)),  # the text never holds a stop string
        ("x</s>y", {"stop": ["s", ">", "s>y", "x</"]}, ("xy", None, 3)),  # no part of a skipped token counts
        ("x></s>y", {"stop": ">", "min_tokens": 2}, ("x>y", None, 4)),
        ("x</s>y", {"stop": "</s>", "skip_special_tokens": False}, ("x", "</s>", 2)),
    ],
)
def test_stop_strings(merged_bytes, output, options, expected):
    assert run(merged_bytes, output, **options) == expected


def test_a_stop_string_cannot_begin_in_the_prompt(byte_level):
    assert run(byte_level, "yz", byte_level.encode("x"), stop="xy") == ("yz", None, 2)


def test_random_stop_strings_against_a_search_of_the_whole_text(merged_bytes):
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["a", "b", "abcd", "é", "."], k=12))
        stops = ["".join(rng.choices("abcé.", k=rng.randint(1, 4))) for _ in range(4)]
        first = min((s for s in stops if s in text), key=lambda s: text.find(s) + len(s), default=None)
        assert run(merged_bytes, text, stop=stops)[:2] == (text.partition(first)[0] if first else text, first)


def test_skipping_special_tokens_does_not_move_a_stop_that_spells_them(byte_level):
    rng, units, stopped = random.Random(0), ["a", "b", "<s>", "</s>"], 0
    for _ in range(300):
        text = "".join(rng.choices(units, k=20))
        stop = "".join(
            [rng.choice(units[2:]), *rng.choices(units, k=rng.randint(0, 2)), rng.choice(units[2:])]
        )
        shown, *ending = run(byte_level, text, stop=stop, skip_special_tokens=False)
        assert run(byte_level, text, stop=stop) == (shown.replace("<s>", "").replace("</s>", ""), *ending)
        stopped += ending[0] is not None
    assert stopped > 50


@pytest.mark.parametrize(("include", "stable"), [(False, "hel"), (True, "hello")])
def test_stable_text_holds_back_what_a_stop_could_cut(byte_level, include, stable):
    detokenizer = Detokenizer(byte_level, [], SamplingParams(stop="lo!", include_stop_str_in_output=include))
    for token_id in byte_level.encode("hello"):
        detokenizer.add(token_id)
    assert (whole_text(detokenizer), stable_text(detokenizer)) == ("hello", stable)
