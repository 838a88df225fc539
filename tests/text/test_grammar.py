"""What each constraint allows and refuses, with no model."""

import json
import random
import socket

import jsonschema
import pydantic
import pytest
from llguidance import LLParserLimits

from jaxinfer.options import structured
from jaxinfer.sampling_params import SamplingParams, StructuredOutputsParams
from jaxinfer.text import grammar as grammar_module
from jaxinfer.text.grammar import Grammars
from jaxinfer.text.guide import Guide, Walk, fill_masks
from jaxinfer.text.vocabulary import allows, open_masks
from tests.support.tiny import byte_tokenizer

SIZE = 301


class Bench:
    def __init__(self, tokenizer):
        self.tokenizer, self.eos = tokenizer, tokenizer.eos_token_id
        self.grammars = Grammars(tokenizer, SIZE, frozenset([self.eos]), 1)

    def guide(self, **constraint):
        grammar = self.grammars.start_compiling(StructuredOutputsParams(**constraint))
        grammar.check()
        return Guide(grammar)

    def allowed(self, guide, tokens=()):
        """After these tokens."""
        masks = open_masks(len(tokens) + 1, SIZE)
        fill_masks(masks, [Walk(guide, range(len(masks)), tokens)])
        return [token for token in range(SIZE) if allows(masks[-1], token)]

    def accepts(self, output, **constraint):
        ids = [*(self.tokenizer.encode(output, False) if isinstance(output, str) else output), self.eos]
        masks = open_masks(len(ids), SIZE)
        fill_masks(masks, [Walk(self.guide(**constraint), range(len(ids)), ids)])
        return all(map(allows, masks, ids))


@pytest.fixture(scope="module")
def bench(load):
    """<call> and </think> are added tokens that are plain text, and <|end|> is a special one."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<call>", "</think>", "k>!"])
    return Bench(load(tokenizer))


class Owner(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=120)


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    owners: list[Owner] = pydantic.Field(max_length=2)


ONE = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
NUMBER = {"type": "json_schema", "json_schema": {"$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}}
TEXT, X = {"type": "any_text"}, {"type": "const_string", "value": "x"}


def tag(begin="<call>f", content=NUMBER, end=";"):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def formatted(kind, **fields):
    return {"structural_tag": {"type": "structural_tag", "format": {"type": kind, **fields}}}


CALLS = {"triggers": ["<call>", "<|end|>"], "tags": [tag(), tag("<call>g", X), tag("<|end|>h")]}
OLD_FORM = {"structures": [{"begin": "<f=a>", "schema": ONE, "end": "</f>"}], "triggers": ["<f="]}
# A constraint, outputs that it allows, and outputs that it does not.
LANGUAGES = [
    (
        {"json": ONE},
        ['{"a":1}', '{\n    "a": 1,\n    "b": []\n}'],
        ["{}", '{"a":' + " " * 21 + "1}", ' {"a":1}', '{"a":1} '],
    ),
    (
        {"json": "\ufeff" + json.dumps(ONE, indent=2), "disable_any_whitespace": True},
        ['{"a":1}'],
        ['{"a": 1}'],
    ),
    ({"json": ONE, "whitespace_pattern": r"\t?"}, ['{"a":\t1}'], ['{"a": 1}', '{"a":\t\t1}']),
    ({"json": {"items": ONE}, "disable_additional_properties": True}, ['[{"a":1}]'], ['[{"a":1,"b":2}]']),
    (
        {"json": {"const": {"properties": {}}}, "disable_additional_properties": True},
        ['{"properties":{}}'],
        ["{}"],
    ),
    ({"json": {"oneOf": [ONE, {}], "x-guidance": {"coerce_one_of": True}}}, ["1"], ["x"]),
    ({"json_object": True}, ["{}", '{"<call>": [null]}'], ["[]", "", '{"<|end|>": 1}']),
    ({"regex": r"\d+/é\n?"}, ["12/é", "1/é\n"], ["12/", "a1/é", "\u0663/é"]),
    ({"regex": "<call>.*</think>"}, ["<call>a</think>"], ["<call>a"]),
    ({"choice": ["a", "ab", "", '"\\😀']}, ["a", "ab", "", '"\\😀'], ["b", "aa"]),
    ({"choice": [f"c{i}" for i in range(5000)]}, ["c4999"], ["c5000"]),
    ({"grammar": 'root ::= "(" root? ")"'}, ["(())"], ["(()"]),
    (
        {"grammar": 'start: <call> "<call>" /<call>+/ <|end|> // <call>'},
        ["<call><call><call>><|end|>"],
        ["<call>"],
    ),
    (
        {"structural_tag": OLD_FORM},
        ["", 'so <f=a>{"a": 1}</f> and'],
        ["<f=b>", "<f=a>{}</f>", '<f=a>{"a":1}'],
    ),
    (
        formatted("triggered_tags", **CALLS),
        ["a</think><call>f1;b<call>gx;<|end|>h2;c"],
        ["<call>fx;", "<|end|>", "<call>"],
    ),
    (formatted("triggered_tags", **CALLS, at_least_one=True), ["<call>f1; a <call>gx;"], ["", "a<call>f1;"]),
    (formatted("triggered_tags", **CALLS, stop_after_first=True), ["a", "a<call>f1;"], ["<call>f1;a"]),
    (
        formatted("tags_with_separator", tags=[tag()], separator=","),
        ["", "<call>f1;,<call>f2;"],
        ["<call>f1;,"],
    ),
    (
        formatted(
            "tags_with_separator", tags=[tag()], separator="", at_least_one=True, stop_after_first=True
        ),
        ["<call>f1;"],
        ["", "<call>f1;" * 2],
    ),
    (formatted("sequence", elements=[tag("(", TEXT, "))"), X, TEXT]), ["(a)b))x", "())xy"], ["(a))b))x"]),
    (
        formatted("plus", content={"type": "or", "elements": [X, tag("", TEXT, "<|end|>")]}),
        ["a<|end|>b<|end|>"],
        [""],
    ),
    (formatted("optional", content={"type": "regex", "pattern": "a|b"}), ["", "b"], ["ab"]),
    (
        {"regex": "[0-9]", "start_after": "</think>"},
        ["a<|end|></think>1", "it never began"],
        ["</think>a", "</think>"],
    ),
    ({"regex": "[0-9]", "start_after": "aab"}, ["aaab1", "aa"], ["aaabb"]),
]


@pytest.mark.parametrize(("constraint", "good", "bad"), LANGUAGES)
def test_a_constraint_allows_just_its_language(bench, constraint, good, bad):
    assert [text for text in good + bad if bench.accepts(text, **constraint)] == good


def test_a_token_counts_as_its_text_however_that_is_spelt(bench):
    def spelt(text):
        return [token for letter in text for token in bench.tokenizer.encode(letter, False)]

    assert bench.accepts(spelt("<call>f1;"), **formatted("triggered_tags", **CALLS))
    assert not bench.accepts(spelt("<call>fx;"), **formatted("triggered_tags", **CALLS))
    # EOS must not stand in for its spelling, or the output would end there.
    assert bench.allowed(bench.guide(choice=["a</s>"]), spelt("a")) == spelt("<")
    # A token may not run past the marker, since what follows that is the grammar's.
    waiting, (overshoot,) = (
        {"regex": "[0-9]", "start_after": "</think>"},
        bench.tokenizer.encode("k>!", False),
    )
    assert bench.accepts([overshoot, *spelt("</think>1")], **waiting)
    assert set(range(SIZE)) - set(bench.allowed(bench.guide(**waiting), spelt("</thin"))) == {overshoot}


def test_the_masks_of_every_kind_of_tokenizer_follow_its_text(any_tokenizer):
    bench, texts = Bench(any_tokenizer), [any_tokenizer.token_bytes(token) for token in range(SIZE)]
    starts = [token for token, text in enumerate(texts) if text and b" ab".startswith(text)]
    assert starts and bench.allowed(bench.guide(choice=[" ab"])) == starts


@pytest.mark.parametrize("seed", range(8))
def test_any_walk_gives_a_valid_document_whatever_drafts_were_tried(bench, seed):
    rng, tokens = random.Random(seed), []
    constraint = {"json": Pet, "disable_additional_properties": True, "whitespace_pattern": " "}
    calm, drafting = bench.guide(**constraint), bench.guide(**constraint)
    while bench.eos not in tokens:
        fork = drafting.fork()
        for _ in range(3):
            fork.follow(rng.choice(bench.allowed(fork)))
        allowed = bench.allowed(calm)
        assert allowed == bench.allowed(drafting)
        tokens.append(rng.choice(allowed))
        calm.follow(tokens[-1])
        drafting.follow(tokens[-1])
    text = bench.tokenizer.decode(tokens[:-1])
    jsonschema.validate(json.loads(text), Pet.model_json_schema())


def test_a_rejected_draft_leaves_no_mask_behind(bench):
    """After llguidance's rollback, the mask that follows "a1" comes again after "b1"."""
    guide, encode = bench.guide(grammar='start: "a" /[0-9]+/ "x" | "b" /[0-9]+/ "y"'), bench.tokenizer.encode
    bench.allowed(guide.fork(), encode("a1", False))
    for token in encode("b1", False):
        guide.follow(token)
    assert bench.allowed(guide) == encode("0123456789y", False)


def test_a_limit_empties_the_mask_unless_only_a_draft_reached_it(bench, monkeypatch):
    monkeypatch.setattr(
        grammar_module, "_LIMITS", LLParserLimits(max_lexer_states=60, precompute_large_lexemes=False)
    )
    guide, (x, a, b) = bench.guide(regex="x(a{200}|b)"), bench.tokenizer.encode("xab", False)
    guide.follow(x)
    fork = guide.fork()
    assert bench.allowed(fork, [a] * 150) == []
    guide.recover_from(fork)
    assert bench.allowed(guide) == [a, b]
    assert bench.allowed(guide, [b]) == [bench.eos]


@pytest.mark.parametrize("drafts", [0, 8])
def test_rejected_drafts_that_fill_the_matchers_cache_change_no_mask(bench, monkeypatch, drafts):
    """Nearly every new run of letters is a new state, and the text alone needs only a few."""
    monkeypatch.setattr(grammar_module, "_LIMITS", LLParserLimits(max_lexer_states=100))
    guide, letters = bench.guide(regex="[ab]*a[ab]{12}"), bench.tokenizer.encode("ab", False)
    for step in range(40):
        fork, masks = guide.fork(), open_masks(drafts + 1, SIZE)
        fill_masks(masks, [Walk(fork, range(len(masks)), random.Random(step).choices(letters, k=drafts))])
        guide.recover_from(fork)
        assert all(allows(mask, letter) for mask in masks for letter in letters)
        guide.follow(letters[1])


def nested(depth):
    return '{"items":' * (depth - 1) + "{}" + "}" * (depth - 1)


REFUSED = [
    *(
        ({"json": {name: value}}, name)
        for name, value in {
            "uniqueItems": True,
            "not": {},
            "contains": {},
            "if": {},
            "propertyNames": {},
            "dependentRequired": {"a": ["b"]},
            "dependencies": {"a": ["b"]},
            "unevaluatedProperties": False,
            "$dynamicRef": "#a",
            "minProperties": 2,
            "format": "colour",
            "pattern": "(?=a)",
            "oneOf": [{}, {}],
            "patternProperties": {"a": {}, "b": {}},
            "$ref": "#/nowhere",
            "type": "strin",
            "x-guidance": 1,
        }.items()
    ),
    ({"json": {"$ref": "#"}}, "no output can match"),
    ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
    ({"json": "{'type': 'object'}"}, "json is not JSON"),
    ({"json": "[]"}, "json must be a JSON object"),
    ({"json": nested(structured.MAX_DEPTH + 1)}, "nested over 100"),
    ({"json": nested(10**4)}, "nested over 100"),
    ({"json": {"title": "a" * structured.MAX_CHARS}}, "Shorten it to 1048576"),
    ({"regex": "a" * (structured.MAX_REGEX_CHARS + 1)}, "Shorten it to 32768"),
    ({"regex": "a(?=b)"}, "look-around"),
    ({"regex": "a\\"}, "lone backslash"),
    ({"json": {"type": "integer", "multipleOf": 999999937, "minimum": 5}}, "too complex"),
    ({"regex": ""}, "regex is empty"),
    ({"choice": "yes"}, "choice must be a list"),
    ({"choice": []}, "choice must be a list"),
    ({"grammar": "hello"}, "neither Lark"),
    ({"grammar": "start: missing"}, "missing"),
    ({"grammar": "start: a\na[temperature=0.5]: /a/"}, "temperature"),
    ({"structural_tag": OLD_FORM | {"triggers": ["<g"]}}, "none of triggers"),
    ({"structural_tag": {"formats": X}}, "'formats'"),
    (formatted("qwen_xml_parameter"), "qwen_xml_parameter"),
    (formatted("any_text", excludes=["a"]), "excludes in any_text"),
    (formatted("sequence", elements=[TEXT, X]), "mid-sequence"),
    (formatted("tag", begin="a", content=X), "tag needs end"),
    (formatted("json_schema", json_schema={"not": {}}), "not"),
    ({}, "no constraint"),
    ({"regex": "a", "json_object": True}, "json_object and regex"),
    ({"regex": "a", "whitespace_pattern": " "}, "whitespace_pattern is for JSON"),
    ({"json": ONE, "whitespace_pattern": " ", "disable_any_whitespace": True}, "contradicts"),
    ({"regex": "a", "_backend": "xgrammar"}, "does not support structured_outputs._backend"),
    ({"regexp": "a"}, "Did you mean 'regex'"),
]


@pytest.mark.parametrize(("constraint", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_what_cannot_be_enforced_is_refused_by_name(bench, constraint, words):
    with pytest.raises(ValueError) as caught:
        bench.guide(**constraint)
    assert words in str(caught.value).replace("cannot", "") and len(str(caught.value)) < 500


def test_a_ref_is_never_fetched(bench, tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(ONE))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (
            f"http://127.0.0.1:{server.getsockname()[1]}/one.json",
            (tmp_path / "one.json").as_uri(),
        ):
            with pytest.raises(ValueError, match=r"\$ref, which must point into the schema itself"):
                bench.guide(json={"$ref": address})
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_deepest_input_within_the_limits_does_not_overflow_the_compilers_stack(bench):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(31000)} | {"31000": {"const": 1}}
    assert bench.accepts("1", json={"$ref": "#/$defs/0", "$defs": chain})
    assert bench.accepts("[[]]", json=nested(structured.MAX_DEPTH))
    rules = "".join(f"r{i}:{'(' * 27}r{i + 1}{')' * 27}\n" for i in range(3900))
    assert bench.accepts("a", grammar=f'start: r0\n{rules}r3900: "a"')


@pytest.mark.parametrize(("start", "piece"), [('start: "', '\\"'), ("start: /", "\\/"), ("", " \n")])
def test_the_longest_broken_grammar_is_read_in_one_pass(bench, start, piece):
    """In quadratic time it would take minutes, with every thread stopped."""
    with pytest.raises(ValueError, match="cannot be enforced"):
        bench.guide(grammar=start + piece * (structured.MAX_GRAMMAR_CHARS // 2 - 5) + "x")


def test_a_regex_has_its_limit_wherever_it_stands(bench):
    long = "a" * (structured.MAX_REGEX_CHARS + 1)
    for constraint in (
        {"json": {"items": {"pattern": long}}},
        {"json": {"patternProperties": {long: {}}}},
        {"json": {"x-guidance": {"whitespace_pattern": long}}},
        {"structural_tag": {"format": {"type": "regex", "pattern": long}}},
        {"grammar": f"start: /{long}/"},
    ):
        with pytest.raises(ValueError, match=f"has {len(long)} characters"):
            bench.guide(**constraint)


def test_every_spelling_of_a_schema_is_one_value_that_later_edits_leave_alone():
    schema = Pet.model_json_schema()
    made = [
        SamplingParams(structured_outputs={"json": given})
        for given in (Pet, schema, json.dumps(schema, indent=1))
    ]
    schema.clear()
    assert made[0].clone() == made[1].checked() == made[2]
    assert len({params.structured_outputs for params in made}) == 1
