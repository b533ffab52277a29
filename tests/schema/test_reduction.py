import json

from surecall.schema.reduction import reduce_schema


def test_keywords_are_dropped_at_every_depth_but_properties_are_kept():
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "additionalProperties": False,
        "properties": {
            "title": {
                "title": "T",
                "type": "string",
                "format": "email",
                "maxLength": 9,
                "x-note": {"title": 1},
            },
            "default": {"type": "array", "uniqueItems": True, "items": {"format": "date", "default": ""}},
            "n": {
                "oneOf": [{"exclusiveMinimum": 0, "multipleOf": 2}, {"minimum": 1, "exclusiveMinimum": True}]
            },
        },
    }
    original = json.dumps(schema)
    assert reduce_schema(schema) == {
        "properties": {
            "title": {"type": "string", "maxLength": 9, "x-note": {"title": 1}},
            "default": {"type": "array", "items": {"format": "date"}},
            "n": {"anyOf": [{}, {"minimum": 1, "exclusiveMinimum": True}]},
        }
    }
    assert json.dumps(schema) == original


def test_references_are_inlined_as_far_as_recursion_allows():
    node = {"type": "object", "description": "A node", "properties": {"next": {"$ref": "#/$defs/node"}}}
    fields = {"head": {"$ref": "#/$defs/node", "description": "First"}, "far": {"$ref": "other.json"}}
    assert reduce_schema({"$defs": {"node": node}, "properties": fields}) == {
        "properties": {
            "head": {"type": "object", "description": "First", "properties": {"next": {}}},
            "far": {},
        }
    }


def test_sibling_one_of_and_any_of_are_both_kept():
    schema = {"anyOf": [{"minimum": 1}], "oneOf": [{"maximum": 2}]}
    assert reduce_schema(schema) == {"anyOf": [{"minimum": 1}], "allOf": [{"anyOf": [{"maximum": 2}]}]}


def test_inlining_is_bounded():
    levels = {f"d{index}": {"anyOf": [{"$ref": f"#/$defs/d{index + 1}"}] * 2} for index in range(30)}
    reduced = reduce_schema({"$defs": {**levels, "d30": {"type": "string"}}, "$ref": "#/$defs/d0"})
    assert '"string"' in json.dumps(reduced)
    assert len(json.dumps(reduced)) < 250_000
