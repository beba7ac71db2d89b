"""GBNF against Python's re and a plain recognizer, and JSON Schema against jsonschema."""

import itertools
import json
import random
import re
from fractions import Fraction

import pytest
from conftest import FULL, need_module
from grammar_probe import Probe

ROUNDS = 20 if FULL else 1


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    with Probe(tmp_path_factory.mktemp("vocab")) as running:
        yield running


def all_texts(alphabet, longest):
    return ["".join(t) for n in range(longest + 1) for t in itertools.product(alphabet, repeat=n)]


def random_regular(rng, depth):
    """One language, as GBNF and as a regular expression."""
    if depth == 0:
        sets = [(s, s) for s in ["[ab]", "[^a]", "[b-€]", "[^€]"]]
        return rng.choice([('"a"', "a"), ('"€"', "€"), ('"ab"', "ab"), ('""', ""), *sets])
    (a, x), (b, y) = (random_regular(rng, rng.randrange(depth)) for _ in range(2))
    times = rng.choice(["*", "+", "?", "{2}", "{0,2}", "{1,3}", "{2,}", "{0}"])
    forms = [(f"{a} {b}", x + y), (f"({a} | {b})", f"({x}|{y})")]
    return rng.choice([*forms, (f"({a}){times} {b}", f"({x}){times}{y}")])


def test_regular_grammars_agree_with_re(probe):
    rng, texts = random.Random(1), all_texts("ab€", 4)
    for _ in range(100 * ROUNDS):
        body, pattern = random_regular(rng, 4)
        gbnf = f"root ::= {body}"
        assert probe.accepted(texts, gbnf=gbnf) == [t for t in texts if re.fullmatch(pattern, t)]
        reply = probe.ask(gbnf=gbnf, walks=3, check=True)
        assert "error" not in reply, gbnf
        for text in probe.texts(reply):  # re would take too long over long ones
            assert len(text) > 16 or re.fullmatch(pattern, text), gbnf


def language(rules, longest):
    """Each rule's short sentences, as a least fixed point."""
    found, before = {name: set() for name in rules} | {'"a"': {"a"}, '"b"': {"b"}}, None
    while found != before:
        before = {name: set(texts) for name, texts in found.items()}
        for name, alternatives in rules.items():
            for parts in alternatives:
                texts = {""}
                for part in parts:
                    texts = {x + y for x in texts for y in found[part] if len(x + y) <= longest}
                found[name] |= texts
    return found["root"]


def test_any_context_free_grammar_works(probe):
    """Most of these are ambiguous, left-recursive or partly useless."""
    rng, texts, names = random.Random(2), all_texts("ab", 6), ["root", "x", "y"]
    for _ in range(200 * ROUNDS):
        symbols = [*names, '"a"', '"b"']
        rules = {
            name: [rng.choices(symbols, k=rng.randrange(4)) for _ in range(rng.randint(1, 3))]
            for name in names
        }
        gbnf = "\n".join(
            f"{name} ::= " + " | ".join(" ".join(parts) or '""' for parts in alternatives)
            for name, alternatives in rules.items()
        )
        reply = probe.ask(gbnf=gbnf, texts=texts)
        assert reply.get("error") in (None, "no text can satisfy it")
        taken = {t for t, yes in zip(texts, reply["accepted"], strict=False) if yes}
        assert taken == language(rules, 6), gbnf


def test_words_that_share_their_start(probe):
    texts = [start + t for start in ["", "c" * 63] for t in all_texts("aé€", 3)]
    words = random.Random(7).sample(texts, 40)
    gbnf = "root ::= " + " | ".join(f'"{word}" "z"?' for word in words + words[:5])
    assert set(probe.accepted(texts, gbnf=gbnf)) == set(words)


def test_classes_of_any_width_are_exact(probe):
    rng = random.Random(3)
    edges = [0x7F, 0xBF, 0x7FF, 0xFFF, 0xD7FF, 0xDFFF, 0xFFFF, 0x3FFFF, 0x10FFFD]
    for _ in range(100):
        low, high = sorted(
            min(rng.choice(edges) + rng.choice([0, 1, -70, 4100]) % 5000, 0x10FFFF) for _ in "12"
        )
        near = [c + d for c in [low, high, *edges] for d in (-64, -1, 0, 1, 64)]
        texts = [chr(c) for c in near if c <= 0x10FFFF and not 0xD800 <= c <= 0xDFFF]
        gbnf = f"root ::= [^\\U{low:08x}-\\U{high:08x}]"
        assert probe.accepted(texts, gbnf=gbnf) == [t for t in texts if not low <= ord(t) <= high]


@pytest.mark.parametrize(
    ("least", "most"), [(0, 257), (0, 512), (257, 257), (300, 900), (513, None), (3, 10**9)]
)
def test_long_repetitions_are_counted_exactly(probe, least, most):
    texts = ["c" * n for n in [0, 2, 3, 255, 256, 257, 258, 299, 300, 511, 512, 513, 900, 901]]
    wanted = [t for t in texts if least <= len(t) <= (most or 1000)]
    assert probe.accepted(texts, gbnf=f"root ::= [a-z]{{{least},{most or ''}}}") == wanted


@pytest.mark.parametrize(
    "body",
    [
        "[a-z ]{15}",
        "[a-z ]{16} [0-9]",
        "[a-zA-Z ]{0,17}",
        '[^"]{18} "\\""',
        "[ -~]*",
        "[^€]+",
        "[^b]{40}",
        "[a€]{20,40} [b]",
        ".*",
    ],
)
def test_masks_that_take_whole_alphabets_are_exact(probe, body):
    assert len(probe.walks(10, gbnf=f"root ::= {body}", check=True)) == 10


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_dialect(probe, ending, mark):
    gbnf = r"""# a comment
        root ::=
            ( # inside a group, lines go on
              "\x41\u00e9\U0001F600" [\]\[\\"+-] "\t\r\n\"#"
            ){ 1 , 2 } Tail-2 |
            "z"
          | "y"
        Tail-2 ::= "replaced"
        Tail-2 ::= | . # the empty text, or anything"""
    good = ['Aé😀-\t\r\n"#', 'Aé😀]\t\r\n"#Aé😀\\\t\r\n"#\n', "z", "y"]
    bad = ["", 'Aé😀,\t\r\n"#', good[0] + "replaced", good[0] * 3]
    assert probe.accepted(good + bad, gbnf=mark + gbnf.replace("\n", ending)) == good


def test_control_tokens_come_only_by_name(probe):
    think = probe.pieces.index(b"<think>")
    texts = ["<think>é<call></think>a", "<think></think>a", "<think><think></think>a", "a"]
    for opening in ["<think>", f"<[{think}]>"]:
        gbnf = f'root ::= {opening} !</think>* </think> "a"'
        assert probe.accepted(texts, gbnf=gbnf) == texts[:2]
    for text in probe.walks(10, gbnf='root ::= !<call>{3} (!<[2]> | !<[3]>) "a"', check=True):
        assert "think>" not in text and not text.startswith("<call>")
    assert probe.accepted(["<think>", "<call>"], gbnf="root ::= .*") == ["<call>"]
    assert probe.accepted(["<think>"], gbnf='root ::= "<think>"') == []


def test_the_text_ends_only_where_the_grammar_does(probe):
    texts = ["a<|im_end|>", "ab<|im_end|>", "ab<|endoftext|>", "ab<|im_end|>c"]
    assert probe.accepted(texts, gbnf='root ::= "ab" "c"?') == texts[1:3]
    assert probe.accepted(texts, gbnf='root ::= "ab" <|im_end|>') == texts[1:2]


@pytest.mark.parametrize(
    ("gbnf", "message"),
    [
        ("", "line 1, column 1: the rule root is not defined"),
        ('root ::= a\r\na ::= "é" b', "line 2, column 11: the rule b is not defined"),
        ('root = "a"', "line 1, column 6: expected ::="),
        ('root ::= "a\n', 'line 1, column 10: this " is never closed'),
        ("root ::= [a-", "line 1, column 10: this [ is never closed"),
        ('root ::= ("a"\n', "line 1, column 10: this ( is never closed"),
        ('root ::= "a")', "line 1, column 13: this ) closes nothing"),
        ("root ::= [\\d]", "line 1, column 11: unknown escape"),
        ('root ::= "\\x4"', "column 11: \\x needs 2 hexadecimal digits"),
        ('root ::= "\\ud800"', "column 11: U+D800 is not a character"),
        ("root ::= [z-a]", "column 11: the range runs backwards"),
        ('root ::= "a"{3,2}', "column 13: the bounds run backwards"),
        ('root ::= "a"{,2}', "column 13: expected {m}, {m,} or {m,n}"),
        ("root ::= *", "column 10: expected a literal"),
        ("root ::= \0", "column 10: expected a literal"),
        ('root ::= a a ::= "a"', "column 14: a rule starts before the last one has ended"),
        ("root ::= <nope>", "column 10: <nope> is not one token of this model"),
        ("root ::= <[9999]>", "column 10: the id is outside the vocabulary"),
        ('root ::= "a" root', "no text can satisfy it"),
        ('root ::= "a"{99999999999999999999}', "more than 1000000000 repeats"),
        pytest.param("root ::= " + "(" * 10**5, "nested more than 256 deep", id="deep"),
        pytest.param("root ::= " + ".{256}" * 20000, "more than 4194304 nodes", id="wide"),
        pytest.param("#" * (2**24 + 1), "the limit is 16777216", id="long"),
    ],
)
def test_bad_grammars_are_explained(probe, gbnf, message):
    assert message in probe.error(gbnf=gbnf)


def test_ambiguity_and_depth_cost_little_or_are_refused(probe):
    for body in ['("c" | "cc" | "c"*)* "d"', '"c"?' * 200 + '"d"', 'x "d"\nx ::= x x | "c"']:
        assert probe.accepted(["c" * 100 + "d"], gbnf=f"root ::= {body}")
    assert probe.accepted(["c"], gbnf='root ::= "c"' + "?" * 10**5)
    assert probe.accepted(["(" * 10**5 + ")" * 10**5], gbnf='root ::= ("(" root ")")?')
    assert "too ambiguous" in probe.error(gbnf='root ::= root root | "c"', texts=["c" * 5000])


def test_a_long_text_outlives_the_cache(probe):
    """Each count is a state, and 60,000 of them are more than a matcher remembers."""
    texts = [json.dumps("c" * n) for n in (60000, 60001)]
    assert probe.accepted(texts, schema={"maxLength": 60000}) == texts[:1]


# JSON Schema


def validator(schema):
    """Its multipleOf is exact, as the specification's is; the package divides floats."""
    jsonschema = need_module("jsonschema")

    def multiple(_, step, value, __):
        if type(value) in (int, float) and Fraction(repr(value)) % Fraction(repr(step)):
            yield jsonschema.ValidationError("no multiple")

    base = jsonschema.validators.validator_for(schema)
    exact = jsonschema.validators.extend(base, {"multipleOf": multiple})
    return exact(schema, format_checker=base.FORMAT_CHECKER)


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


INT, TEXT = {"type": "integer"}, {"type": "string"}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
TREE = record("v", v=INT, kids={"type": "array", "items": {"$ref": "#/$defs/a~1b%20c"}})
PETS = [record(kind={"const": k}, age=INT) for k in ("cat", "dog")]

# A schema, and values: those that it finds valid must be accepted, and the others not.
CASES = [
    (True, [None, True, -1.5e-7, 1e22, 'é😀\0\x7f"\\/\n', [[], {}], {"a": {"": [1]}}]),
    ({"type": ["integer", "null"]}, [None, 0, -(10**18) + 1, 1.5, "1", True]),
    (
        {"enum": ["é", '\n"@', 1, 2.5, None, [1, {"a": []}], {}]},
        ['\n"@', 2.5, 2, [1, {"a": []}], {}],
    ),
    ({"enum": ["a", "bb", 3, 4.5], "type": ["string", "integer"], "minLength": 2}, ["a", "bb", 3]),
    ({"enum": [[1], [2], [1, 1]], "items": {"maximum": 1}, "maxItems": 1}, [[1], [2], [1, 1]]),
    ({"const": 2**63 - 1}, [2**63 - 1, 2**63 - 2]),
    ({"type": "integer", "minimum": 10**18, "maximum": 2**63 - 1}, [10**17, 2 * 10**18, 2**63]),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0, 0.001, 0.999, 1, 1.0]),
    ({**DRAFT4, "minimum": 1, "exclusiveMinimum": True, "maximum": 2}, [1, 1.5, 2]),
    ({"type": "number", "multipleOf": 0.25, "maximum": 9}, [0.25, 0.3, -7.75, 3, 9.25]),
    ({"type": "integer", "multipleOf": 1000}, [0, 12000, 1200, -1000]),
    ({"minLength": 2, "maxLength": 3}, ["é", "é😀", "\n\n\n", "abcd"]),
    ({"pattern": "^[a-c]+\\d?$", "maxLength": 3}, ["a", "ab1", "abc1", "1"]),
    ({"pattern": 'x"|\\\\$'}, ['ax"b', "a\\", "\\a", ""]),
    ({"pattern": "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$"}, ["1.5", "-.5", "-", "", "."]),
    ({"pattern": "^(?=.*\\d)(?=.*[A-Z])[\\w-]{3,5}$"}, ["aB-1", "ab1", "B1", "BBB"]),
    ({"pattern": "a.{20}z", "maxLength": 30}, ["a" * 25 + "z", "az"]),
    ({"format": "date"}, ["2024-02-29", "2100-02-29", "2000-02-29", "2023-04-31", "0000-01-01"]),
    ({"format": "date-time"}, ["2024-12-31T23:59:59.5+01:00", "2024-12-31T24:00:00Z"]),
    ({"format": "time"}, ["08:00:00Z", "8:00"]),
    ({"format": "duration"}, ["P1Y2M3DT4H5M6S", "PT1M", "P2W", "P", "1D"]),
    ({"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000", "123e4567"]),
    ({"format": "ipv4"}, ["192.0.2.255", "192.0.2.256", "192.0.2"]),
    ({"format": "ipv6"}, ["::", "2001:db8::1", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1", "1::2::3"]),
    ({"format": "hostname"}, ["a-b.example.org", "-a.example.org"]),
    ({"format": "email", "maxLength": 254}, ["a.b+c@example.org", "example.org"]),
    ({"format": "uri", "maxLength": 2083}, ["https://u@example.org:8/a%20b?c#d", "urn:a:b", "a b"]),
    ({"format": "uri-reference"}, ["../a?b", "#c", "a", "a b"]),
    ({"items": INT, "minItems": 2, "maxItems": 3}, [[1], [1, 2], [1, 2, 3], [1] * 4, [1, "a"]]),
    ({"prefixItems": [INT, TEXT], "items": False}, [[], [1], [1, "a"], ["a"], [1, "a", 1]]),
    ({**DRAFT4, "items": [INT], "additionalItems": TEXT, "minItems": 3}, [[1, "", ""], [1, ""]]),
    (record("b", a=INT, b=TEXT, c=False), [{"b": ""}, {"a": 1, "b": ""}, {"b": "", "c": 1}, {}]),
    (
        record("z", a=INT, ab=INT) | {"additionalProperties": TEXT},
        [{"z": ""}, {"a": 1, "z": "", "abc": "", "": ""}, {"z": "", "ab": ""}, {"z": 1}],
    ),
    (
        record(a=INT, b=INT, c=INT) | {"minProperties": 1, "maxProperties": 2},
        [{}, {"c": 1}, {"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    ({"propertyNames": {"enum": ["a", "b"]}, "minProperties": 1}, [{}, {"b": 1}, {"c": 1}]),
    (
        {"properties": {"ab": {"maximum": 5}}, "patternProperties": {"^a": INT, "z$": TEXT}},
        [{"ab": 5, "ac": 9, "z": ""}, {"ab": 6}, {"ab": 0.5}, {"az": 1}],
    ),
    (
        {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": TREE}},
        [{"v": 1, "kids": [{"v": 2, "kids": []}]}, {"v": 1, "kids": [{}]}],
    ),
    ({"anyOf": [INT, {"items": {"$ref": "#"}, "type": "array"}]}, [1, [[1], []], [[""]]]),
    (
        {"allOf": [record("a", a=INT), record("b", a={"minimum": 3}, b=TEXT)]},
        [{"a": 3, "b": ""}, {"a": 2, "b": ""}, {"a": 3}],
    ),
    (record(a=INT, b=INT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{}, {"b": 1}]),
    ({"oneOf": [TEXT, record("a", a=INT), record("b", b=INT)]}, ["", {"a": 1}, {"b": 1}, {}]),
    ({"oneOf": PETS, "discriminator": {"propertyName": "kind"}}, [{"kind": "dog"}, {"age": 1}]),
    ({"enum": [True, [False]]}, [True, False, [False], [True], 1]),
    (
        {"oneOf": [{"type": "array", "prefixItems": [x], "minItems": 1} for x in (INT, TEXT)]},
        [[1], [""], [None], []],
    ),
]


@pytest.mark.parametrize(("schema", "values"), CASES, ids=[json.dumps(s)[:50] for s, _ in CASES])
def test_schemas_agree_with_jsonschema(probe, schema, values):
    judge = validator(schema)
    for text in probe.walks(20 * ROUNDS, schema=schema):
        judge.validate(json.loads(text))
    for style in [{}, {"indent": 4, "ensure_ascii": False}, {"separators": ",:"}]:
        texts = [json.dumps(value, **style) for value in values]
        valid = [text for text in texts if judge.is_valid(json.loads(text))]
        assert valid and probe.accepted(texts, schema=schema) == valid


def test_bounds_are_exact(probe):
    rng = random.Random(4)
    marks = [0, 1, 9, 10, 99, 100, 105, 1234, 0.5, 0.05, 9.99, 10.01, 123.456]
    marks += [-x for x in marks[1:]]
    values = sorted({round(x + d, 3) for x in marks for d in (-1, -0.001, 0, 0.001, 1)} - {0})
    for _ in range(60 * ROUNDS):
        low, high = sorted(rng.sample(marks, 2))
        bounds = [(rng.choice(["minimum", "exclusiveMinimum"]), low - rng.randrange(2) * 2)]
        bounds += [(rng.choice(["maximum", "exclusiveMaximum"]), high + 2)]
        schema = {"type": rng.choice(["integer", "number"])} | dict(bounds[rng.randrange(2) :])
        texts = [str(int(x) if x == int(x) else x) for x in [0, *values]]
        judge = validator(schema)
        valid = [t for t in texts if judge.is_valid(json.loads(t))]
        assert probe.accepted(texts, schema=schema) == valid, schema


def test_patterns_agree_with_re(probe):
    rng, texts = random.Random(5), all_texts("ab€", 4)
    quoted = [f'"{t}"' for t in texts]
    for _ in range(100 * ROUNDS):
        a, b = (random_regular(rng, 3)[1] for _ in "12")
        pattern = rng.choice([a, f"^{a}$", f"^{a}|{b}$", f"(^|{a}){b}", f"^(?!{a}$){b}|^b$"])
        valid = [f'"{t}"' for t in texts if re.search(pattern, t) and len(t) <= 3]
        if valid:
            assert probe.accepted(quoted, schema={"pattern": pattern, "maxLength": 3}) == valid
    schema = {"pattern": "^\\p{Lu}[^\\P{L}a]\\u{1F600}\\ud83d\\ude00$"}
    assert probe.accepted(['"Éж😀😀"', '"éж😀😀"', '"Éa😀😀"'], schema=schema) == ['"Éж😀😀"']
    assert probe.accepted(['"aa"', '"xa"'], schema={"pattern": "^(?<x>a)+$"}) == ['"aa"']


def test_int32_bounds_an_integer(probe):
    texts = [str(n) for n in (-(2**31), 2**31 - 1, -(2**31) - 1, 2**31)]
    assert probe.accepted(texts, schema=INT | {"format": "int32"}) == texts[:2]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(items):
        return rng.sample(items, rng.randint(1, 2))

    makers = {
        "type": lambda: some(["null", "integer", "number", "string", "array", "object"]),
        "enum": lambda: rng.sample([1, 2.5, "a", "ab", None, [1], {"a": 1}, {}], 3),
        "required": lambda: some("abc"),
        "pattern": lambda: rng.choice(["^a", "b"]),
    }
    for key in "minimum maximum minLength maxLength minItems maxItems maxProperties".split():
        makers[key] = lambda: rng.randrange(3)
    if depth:
        makers |= dict.fromkeys(["items", "additionalProperties"], inner)
        makers |= dict.fromkeys(
            ["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [inner(), inner()]
        )
        makers["properties"] = lambda: {key: inner() for key in some("abc")}
        makers["patternProperties"] = lambda: {key: inner() for key in some("ab")}
    if rng.random() < 0.1:
        return rng.random() < 0.5
    return {key: makers[key]() for key in rng.sample(list(makers), rng.randint(1, 4))}


def test_no_mix_of_keywords_lets_an_invalid_value_through(probe):
    rng, n_checked = random.Random(6), 0
    for _ in range(400 * ROUNDS):
        schema = random_schema(rng, 2)
        reply, judge = probe.ask(schema=schema, walks=5), validator(schema)
        assert re.search("^$|might both match|no text can", reply.get("error", "")), schema
        for text in probe.texts(reply):
            assert judge.is_valid(json.loads(text)), (schema, text)
            n_checked += 1
    assert n_checked > 1000


def test_what_pydantic_writes(probe):
    pydantic = need_module("pydantic")
    import datetime
    import enum
    import uuid
    from typing import Literal

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"
        weight: float = pydantic.Field(gt=0, le=20)

    class Dog(pydantic.BaseModel, extra="forbid"):
        kind: Literal["dog"]
        tricks: dict[Literal["sit", "beg"], bool]

    class Owner(pydantic.BaseModel):
        id: uuid.UUID
        name: str = pydantic.Field(min_length=1, max_length=9, pattern="^[A-Z]")
        born: datetime.date | None
        size: enum.Enum("Size", {"S": 1, "L": 2})
        place: tuple[int, float]
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        heir: "Owner | None" = None

    schema = Owner.model_json_schema()
    for text in probe.walks(20, schema=schema, check=True):
        owner = Owner.model_validate_json(text)
        assert probe.accepted([owner.model_dump_json(indent=2)], schema=schema)


def test_any_object_and_text_around_a_value(probe):
    assert {type(json.loads(text)) for text in probe.walks(20, check=True)} == {dict}
    assert probe.walks(1, schema={"const": "é😀"}) == ['"é😀"']
    texts = ['<call>\n"7\\', "7"]
    assert probe.accepted(texts, schema=INT, before='<call>\n"', after="\\") == texts[:1]


def test_white_space_and_numbers_cannot_go_on_for_ever(probe):
    texts = ["[\n" + " " * 40 + "1]", "[\n" + " " * 41 + "1]", "[  1]", "[1] ", "9" * 19, "1e999"]
    assert probe.accepted([*texts, '"\\ud800"', '"\n"'], schema={}) == texts[:1]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a={"uniqueItems": True}), "#/properties/a/uniqueItems: not supported"),
        ({"anyOf": [INT, {"not": INT}]}, "#/anyOf/1/not: not supported"),
        ({"if": INT, "then": INT}, "#/if: not supported"),
        ({"contains": INT}, "#/contains: not supported"),
        ({"dependentRequired": {"a": ["b"]}}, "#/dependentRequired: not supported"),
        ({"unevaluatedProperties": False}, "#/unevaluatedProperties: not supported"),
        ({"format": "regex"}, "#/format: regex is not supported"),
        ({"minProperties": 2}, "#/minProperties: cannot be kept"),
        ({"multipleOf": 10007}, "#/multipleOf: its digits"),
        ({"multipleOf": 0}, "#/multipleOf: must be above 0"),
        ({"oneOf": [INT, {"type": "number"}]}, "#/oneOf: alternatives 0 and 1 might both match"),
        ({"oneOf": PETS}, "might both match"),
        ({"$ref": "other.json#/a"}, "#/$ref: other.json#/a: only pointers into this schema"),
        ({"$ref": "#/$defs/a"}, "#/$ref: #/$defs/a is not in the schema"),
        ({"$ref": "#"}, "go round in a circle"),
        ({"items": {"$id": "a", "items": {"$ref": "#"}}}, "an inner $id"),
        ({"pattern": "(a)\\1"}, "#/pattern: \\1 is not supported"),
        ({"pattern": "\\bx"}, "\\b is not supported"),
        ({"pattern": "(?<=a)b"}, "a lookbehind is not supported"),
        ({"pattern": "(?i)a"}, "flags is not supported"),
        ({"pattern": "((?=a).)*"}, "a lookahead inside a group"),
        ({"pattern": "(a"}, "a ( is never closed"),
        ({"pattern": "(" * 9999}, "nested more than 256 deep"),
        ({"pattern": "(?=a)" * 9999}, "nested more than 256 deep"),
        ({"pattern": "^(?!.*a.{40}$)", "minLength": 1}, "too intricate"),
        ({"const": 1e30}, "too large to be read exactly"),
        ({"type": "str"}, "#/type: must be null, boolean"),
        ({"required": "a"}, "#/required: cannot have such a value"),
        ({"maxItems": -1}, "#/maxItems: cannot have such a value"),
        (record(a="string"), "#/properties/a: a schema is an object, true or false"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no text can satisfy it"),
        (False, "no text can satisfy it"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused_by_name(probe, schema, message):
    assert message in probe.error(schema=schema)


def test_each_allocation_may_fail(probe):
    inner = record("b", a={"enum": ["x", [1]]}, b={"pattern": "^a+$", "maxLength": 3}, c={})
    schema = {"oneOf": [inner | {"patternProperties": {"z": {"$ref": "#"}}}, {"maximum": 5} | INT]}
    for request in [{"schema": schema}, {"gbnf": 'root ::= root "a" | x{300}\nx ::= !<[5]> | .'}]:
        whole = probe.ask(walks=2, **request)
        assert whole["walks"]
        for n in itertools.count(1):
            reply = probe.ask(walks=2, fail=n, **request)
            if "spared" in reply:
                break
            assert reply == whole or reply["error"].endswith("out of memory"), n
        assert n > 30
