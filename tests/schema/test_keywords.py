"""Each keyword, at the stage that must enforce it."""

import json

import pytest

from dialects.helpers import CALL_FORMATS, build_tool, get_outcome, get_small_tokenizer, wrap_schema
from surecall.core.errors import InvalidRequestError
from surecall.schema.constraint import UnenforcedKeyword, ValidationFailure

pytestmark = pytest.mark.parametrize("family", ["hermes", "k3", "gemma"])
DRAFT4 = "http://json-schema.org/draft-04/schema#"
DRAFT7 = "http://json-schema.org/draft-07/schema#"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PETS = [
    {"properties": {"kind": {"const": "cat"}, "lives": INTEGER}, "required": ["kind", "lives"]},
    {"properties": {"kind": {"const": "dog"}, "name": STRING}, "required": ["kind"]},
]

# A schema, values that pass, and values that must not.
BY_GRAMMAR = [
    ({"type": ["integer", "null"]}, [0, -7, None, 10**30], ["1", True]),
    ({"const": "a"}, ["a"], ["ab", 1]),
    ({**STRING, "format": "made-up"}, ["anything"], [1]),
    ({"type": "array", "items": INTEGER}, [[], [1, 2]], [["a"]]),
    ({"type": "array", "items": [STRING], "additionalItems": INTEGER}, [["a", 1, 2]], [["a", "b"]]),
    (
        {"properties": {"n": INTEGER}, "additionalProperties": STRING},
        [{"x": "y", "n": 1}],
        [{"n": "x"}, {"x": []}],
    ),
    ({"type": "object"}, [{}, {"any": [{"thing": None}]}], [[]]),
    (
        {"type": "object", "properties": {"a": {}}, "required": ["b"]},
        [{"b": 1, "a": 2}],
        [{"a": 1}, {"b": 1, "c": 1}],
    ),
    (
        {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": STRING}}]},
        [{"b": "", "a": 1}],
        [{"a": ""}],
    ),
    (
        {
            "properties": {"never": False, "loop": {"$ref": "#/properties/v/$defs/a"}},
            "$defs": {
                "a": {
                    "type": "object",
                    "required": ["a"],
                    "properties": {"a": {"$ref": "#/properties/v/$defs/a"}},
                }
            },
        },
        [{}],
        [{"never": 1}, {"loop": {"a": {}}}],
    ),
]
BY_VALIDATION = [
    ("exclusiveMaximum", {**INTEGER, "exclusiveMaximum": 10}, 9, 10),
    ("minimum", {"type": "number", "minimum": 0}, 9.109e-31, -1e-06),
    ("enum", {"enum": ["admin", 1, None]}, "admin", "advisor"),
    ("enum", {"enum": ["admin"]}, "admin", "advisor"),
    ("enum", {"enum": [1, 2]}, 1, 12),
    ("const", {"const": {"a": [1, {"b": 2}], "c": "d"}}, {"c": "d", "a": [1, {"b": 2}]}, {"c": "d"}),
    ("pattern", {**STRING, "pattern": r"[\w-.]@x\Z"}, "é-@x", "a@xy"),
    ("minLength", {**STRING, "minLength": 2}, "😀😀", "😀"),
    ("format", {**STRING, "format": "date"}, "2024-02-29", "2023-02-29"),
    ("minItems", {"type": "array", "minItems": 1}, [1], []),
    ("maxItems", {"type": "array", "maxItems": 2}, [4, 5], [4, 5, 6]),
    ("items", {"type": "array", "prefixItems": [STRING, INTEGER], "items": False}, ["a", 1], ["a", 1, 2]),
    ("patternProperties", {"patternProperties": {"^[a-z]+$": INTEGER}}, {"v": 1}, {"v2": 1}),
    ("maxLength", {**STRING, "maxLength": 2}, "12", "1234"),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [7, 8], [7, 7]),
    ("contains", {"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
    ("multipleOf", {"type": "number", "multipleOf": 0.01}, -0.07, 0.005),
    ("maximum", {**INTEGER, "maximum": 2**64}, 2**64, 2**64 + 1),
    ("pattern", {**STRING, "pattern": "^(?!x)[a-z]+$"}, "ab", "xb"),
    ("pattern", {**STRING, "pattern": "(a|b)*a(a|b){30}"}, "a" * 31, "b" * 40),
    ("format", {**STRING, "format": "json-pointer"}, "/a", "a"),
    ("not", {**STRING, "not": {"const": "x"}}, "y", "x"),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1.5, 5),
    ("minProperties", {"type": "object", "minProperties": 1}, {"a": 1}, {}),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    ("if", {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    ("propertyNames", {"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
]


def compile_tool(family, tool):
    return CALL_FORMATS[family].compile_tool(tool, get_small_tokenizer())


@pytest.mark.parametrize(("schema", "valid", "invalid"), BY_GRAMMAR)
def test_the_grammar_enforces_structure(family, schema, valid, invalid):
    tool = build_tool(wrap_schema(schema))
    assert not compile_tool(family, tool).unenforced_keywords
    assert [get_outcome(family, tool, {"v": value}) for value in valid] == [{"v": value} for value in valid]
    assert [get_outcome(family, tool, {"v": value}) for value in invalid] == ["grammar"] * len(invalid)


@pytest.mark.parametrize(("keyword", "schema", "valid", "invalid"), BY_VALIDATION)
def test_validation_enforces_what_the_grammar_reports(family, keyword, schema, valid, invalid):
    tool = build_tool(wrap_schema(schema))
    assert compile_tool(family, tool).unenforced_keywords == (UnenforcedKeyword("#/properties/v", keyword),)
    assert get_outcome(family, tool, {"v": valid}) == {"v": valid}
    assert get_outcome(family, tool, {"v": invalid}) == "validation"


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": ["a", "abc", 1, None]}, ["a", "abc", 1, None], ["b", 2]),
        ({"anyOf": [{"const": "a"}, {"const": "b"}]}, ["a", "b"], ["c"]),
        ({**STRING, "format": "date"}, ["2024-02-29", "2000-02-29"], ["1900-02-29", "2024-04-31"]),
        ({**STRING, "format": "date-time"}, ["2024-01-02T03:04:05.6+01:00"], ["2024-01-02T24:00:00Z"]),
        ({**STRING, "format": "email"}, ["a.b@example.com"], ["a.b"]),
        ({**STRING, "format": "uri"}, ["https://example.com/a?b=%20"], ["a b"]),
    ],
)
def test_a_repair_enforces_enum_and_format_only_at_the_reported_path(family, schema, valid, invalid):
    tool = build_tool(json.loads(json.dumps({"properties": {"v": schema, "other": schema}})))
    failures = [ValidationFailure("#/v", "enum", "")]
    for value in valid:
        assert get_outcome(family, tool, {"v": value}, failures=failures) == {"v": value}
    for value in invalid:
        assert get_outcome(family, tool, {"v": value}) == "validation"
        assert get_outcome(family, tool, {"v": value}, failures=failures) == "grammar"
        assert get_outcome(family, tool, {"other": value}, failures=failures) == "validation"


def test_a_discriminator_is_validated_and_its_failure_lists_every_branch(family):
    tool = build_tool(wrap_schema({"type": "object", "oneOf": PETS}))
    assert get_outcome(family, tool, {"v": {"lives": 9, "kind": "cat"}}) == {"v": {"lives": 9, "kind": "cat"}}
    assert get_outcome(family, tool, {"v": {"kind": "cattle", "lives": 9}}) == "validation"
    failure = compile_tool(family, tool).validate_value('{"v":{"kind":"cattle","lives":9}}')
    assert failure == ValidationFailure("#/v/kind", "const", '"cattle" is not one of "cat", "dog"')


def test_a_bare_object_schema_takes_any_keys(family):
    assert get_outcome(family, build_tool({"type": "object"}), {"team": "storage"}) == {"team": "storage"}


@pytest.mark.parametrize(
    ("draft", "schema", "valid", "invalid"),
    [
        (DRAFT4, {**INTEGER, "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (None, {**INTEGER, "maximum": 1, "exclusiveMaximum": True}, 0, 1),
        (DRAFT7, {"$ref": "#/definitions/text", "maxLength": 1}, "long", 1),
        (None, {"$ref": "#/definitions/text", "maxLength": 1}, "a", "long"),
        (DRAFT7, {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        (DRAFT7, {"format": "duration"}, "P1D", "P1D1D"),
        (None, {"$ref": "#word"}, "a", 1),
    ],
)
def test_keywords_follow_the_declared_draft(family, draft, schema, valid, invalid):
    draft_keyword = {"$schema": draft} if draft else {}
    tool = build_tool(
        {**draft_keyword, **wrap_schema(schema), "definitions": {"text": {**STRING, "$anchor": "word"}}}
    )
    assert get_outcome(family, tool, {"v": valid}) == {"v": valid}
    assert get_outcome(family, tool, {"v": invalid}) in ("grammar", "validation")


def test_the_grammar_follows_a_reference_to_the_root(family):
    tool = build_tool({"properties": {"n": INTEGER, "kids": {"items": {"$ref": "#"}}}, "required": ["n"]})
    tree = {"kids": [{"n": 2}, {"kids": [{"n": 4}], "n": 3}], "n": 1}
    assert get_outcome(family, tool, tree) == tree
    assert get_outcome(family, tool, {"n": 1, "kids": [{"kids": []}]}) == "grammar"


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}])
def test_a_tool_that_declares_no_argument_gets_none(family, parameters):
    assert get_outcome(family, build_tool(parameters), {}) == {}
    assert get_outcome(family, build_tool(parameters), {"a": 1}) == "grammar"


def test_keys_of_other_branches_count_as_declared(family):
    tool = build_tool({"anyOf": PETS})
    arguments = {"kind": "dog", "lives": 1}
    assert get_outcome(family, tool, arguments) == arguments
    assert get_outcome(family, tool, {"kind": "dog", "owner": "me"}) == "grammar"
    failure = compile_tool(family, tool).validate_value('{"kind":"dog","owner":"me"}')
    assert (failure.keyword, failure.message) == ("additionalProperties", '"owner" is not a declared key')


def test_a_failure_names_the_keyword_inside_a_union(family):
    tool = build_tool(
        wrap_schema({"anyOf": [{"type": "null"}, {"items": {"maxLength": 3}, "type": "array"}]})
    )
    failure = compile_tool(family, tool).validate_value(json.dumps({"v": ["ok", "x" * 5000]}))
    assert (failure.path, failure.keyword) == ("#/v/1", "maxLength")
    assert failure.message.endswith("longer than 3 characters")
    assert len(failure.message) < 400


def test_a_duplicate_key_fails_validation(family):
    constraint = compile_tool(family, build_tool(wrap_schema({"type": "object", "minProperties": 1})))
    assert constraint.validate_value('{"v":{"a":1,"\\u0061":1}}').keyword == "duplicate key"


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "float"}, "type"),
        ({"required": True}, "required"),
        ({"pattern": "("}, "pattern"),
        ({"minimum": "3"}, "minimum"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"$ref": "https://schemas.invalid/a.json"}, "$ref"),
        ("string", "schema"),
    ],
)
def test_a_malformed_keyword_is_unenforced_unless_strict(family, schema, keyword):
    parameters = {"properties": {"v": schema, "n": INTEGER}}
    tool = build_tool(parameters)
    assert compile_tool(family, tool).unenforced_keywords == (
        UnenforcedKeyword("#/properties/v", keyword, is_validated=False),
    )
    assert get_outcome(family, tool, {"v": {"a": 1}, "n": 1}) == {"v": {"a": 1}, "n": 1}
    assert compile_tool(family, tool).validate_value('{"n":"x"}').keyword == "type"
    with pytest.raises(InvalidRequestError, match=r"'peek'.* at #/properties/v "):
        compile_tool(family, build_tool(parameters, strict=True))


def test_unenforced_branches_do_not_exclude_each_other(family):
    tool = build_tool(
        wrap_schema({"oneOf": [{"$ref": "a.json"}, {"$ref": "b.json"}], "not": {"type": "float"}})
    )
    assert get_outcome(family, tool, {"v": 1}) == {"v": 1}


def test_a_malformed_id_or_annotation_changes_nothing(family):
    tool = build_tool({"$id": "a b#c", "$schema": "mine", "title": 5, **wrap_schema(INTEGER)}, strict=True)
    assert get_outcome(family, tool, {"v": 1}) == {"v": 1}
    assert compile_tool(family, tool).validate_value('{"v":"x"}').keyword == "type"
