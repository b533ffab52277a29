"""Large and pathological schemas. Without their limits, these would hang or end the process."""

import json
import random

import pytest

from dialects import helpers
from dialects.helpers import build_tool, get_outcome, wrap_schema
from surecall.core.errors import InvalidRequestError
from surecall.schema.lark import RuleSet

INTEGER = {"type": "integer"}
json_and_tag_formats = pytest.mark.parametrize("family", ["hermes", "k3"])


def compile_parameters(parameters):
    return helpers.CALL_FORMATS["hermes"].compile_tool(build_tool(parameters), helpers.get_small_tokenizer())


def build_reference(number):
    return {"$ref": f"#/$defs/d{number}"}


@json_and_tag_formats
def test_one_of_nested_25_deep_is_validated(family):
    schema = {"type": "string"}
    for number in range(25):
        schema = {"oneOf": [schema, {"const": number}]}
    assert get_outcome(family, build_tool(wrap_schema(schema)), {"v": 3}) == {"v": 3}
    assert get_outcome(family, build_tool(wrap_schema(schema)), {"v": 25}) == "validation"


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf", "allOf"])
def test_exponential_references_are_validated(keyword):
    levels = {
        f"d{index + 1}": {
            keyword: [build_reference(index), {**build_reference(index), "required": [f"k{index}"]}]
        }
        for index in range(40)
    }
    constraint = compile_parameters(
        {"$defs": {"d0": {"type": "object"}, **levels}, **wrap_schema(build_reference(40))}
    )
    assert constraint.validate_value('{"v":1}') is not None


def test_a_deep_value_in_an_ambiguous_recursive_schema_is_validated():
    branch = {"type": "object", "properties": {"a": {"$ref": "#"}}}
    constraint = compile_parameters({"anyOf": [branch, {**branch, "required": ["a"]}]})
    assert constraint.validate_value('{"a":' * 60 + "{}" + "}" * 60) is None
    assert constraint.validate_value('{"a":' * 60 + "1" + "}" * 60) is not None


def test_backtracking_is_shared_between_the_strings_of_a_value():
    constraint = compile_parameters(
        wrap_schema({"items": {"anyOf": [{"pattern": r"^(?=a)(a+)+\1$"}, {"minLength": 9}]}})
    )
    assert constraint.validate_value(json.dumps({"v": ["a" * 40 + "b"] * 5000})) is None


@json_and_tag_formats
def test_a_long_reference_chain_compiles(family):
    links = {
        f"d{index}": {"properties": {"next": build_reference(index + 1), "n": INTEGER}}
        for index in range(900)
    }
    tool = build_tool({"$defs": {**links, "d900": {}}, **build_reference(0)})
    assert get_outcome(family, tool, {"next": {"n": 1}}) == {"next": {"n": 1}}
    assert get_outcome(family, tool, {"next": {"n": "x"}}) == "grammar"


@json_and_tag_formats
def test_a_union_too_wide_for_the_parser_is_left_to_validation(family):
    branches = [
        {
            "properties": {
                "kind": {"const": index},
                **{f"f{index}_{field_index}": {} for field_index in range(30)},
            },
            "required": ["kind"],
        }
        for index in range(100)
    ]
    tool = build_tool({"oneOf": branches})
    assert get_outcome(family, tool, {"f3_1": 1, "kind": 3}) == {"f3_1": 1, "kind": 3}
    assert get_outcome(family, tool, {"kind": 100}) == "validation"


@json_and_tag_formats
def test_optional_keys_beyond_64_come_in_any_order(family):
    keys = [f"k{index}" for index in range(300)]
    tool = build_tool(
        {
            "properties": {key: {**INTEGER, "minimum": index} for index, key in enumerate(keys)},
            "required": keys[-2:],
        }
    )
    arguments = dict.fromkeys(random.Random(0).sample(keys, 300), 999)
    assert list(get_outcome(family, tool, arguments)) == list(arguments)
    assert get_outcome(family, tool, {"k299": 999}) == "grammar"
    assert get_outcome(family, tool, arguments | {"k297": 0}) in ("grammar", "validation")


@json_and_tag_formats
@pytest.mark.parametrize(("count", "stage"), [(64, "grammar"), (90, "grammar"), (1200, "validation")])
def test_a_missing_key_among_many_required_is_rejected(family, count, stage):
    arguments = {f"k{index}": index for index in range(count)}
    tool = build_tool({"properties": dict.fromkeys(arguments, INTEGER), "required": list(arguments)})
    assert get_outcome(family, tool, arguments) == arguments
    assert get_outcome(family, tool, dict(list(arguments.items())[:-1])) == stage


@json_and_tag_formats
def test_a_map_with_thousands_of_entries_is_accepted(family):
    arguments = {"v": {f"k{index}": index for index in range(2500)}}
    tool = build_tool(wrap_schema({"properties": {"k7": INTEGER}, "additionalProperties": INTEGER}))
    assert get_outcome(family, tool, arguments) == arguments


@pytest.mark.parametrize("family", ["harmony", "k3", "qwen"])
def test_a_thousand_tools_share_one_grammar(family):
    def build_parameters(index):
        fields = {f"path{index}": {"type": "string"}, "mode": {"const": f"m{index}"}, "count": INTEGER}
        return {"properties": {**fields, "more": {"items": {"properties": fields}}}, "required": ["mode"]}

    matcher = helpers.create_matcher(
        family, [build_tool(build_parameters(index), f"tool{index}") for index in range(1000)]
    )
    for mode, accepted in (("m99", True), ("m999", False)):
        text = helpers.render_call(family, {"count": 1, "mode": mode}, "tool99")
        assert (
            helpers.accepts_tokens(matcher, helpers.encode_call(family, text, helpers.get_small_tokenizer()))
            is accepted
        )


def test_more_symbols_than_llguidance_has_is_a_bad_request():
    rules = RuleSet()
    start = rules.add_rule(
        " ".join(rules.add_rule(f'"{"a" * 20}" "b" "c" | "{index}"') for index in range(35_000))
    )
    with pytest.raises(InvalidRequestError, match="too large"):
        rules.build_grammar(start)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (json.loads('{"items":' * 70 + "{}" + "}" * 70), "#/properties/v/items.* 64 schemas deep"),
        ({"const": json.loads("[" * 70 + "]" * 70)}, "const at #/properties/v .* 64 levels"),
        ({"anyOf": [{}] * 20_000}, "20,000 subschemas"),
    ],
)
def test_a_limit_error_names_the_tool(schema, message):
    with pytest.raises(InvalidRequestError, match=f"'peek'.*{message}"):
        compile_parameters(wrap_schema(schema))
