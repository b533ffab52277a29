"""The subset of a schema that a model with the reduced profile is shown."""

from surecall.core.request import Json
from surecall.core.schema_keywords import SCHEMA_LIST_KEYWORDS, SINGLE_SCHEMA_KEYWORDS
from surecall.schema.constraint import SchemaCompileError, join_pointer
from surecall.schema.references import MAX_DEPTH, ReferenceResolver, Schema

MAX_INLINED_CHARACTERS = 200_000
"""Characters that inlining may add."""
_RETAINED_FORMATS = ("int32", "int64", "float", "double", "byte", "date", "date-time", "enum")
_DROPPED_KEYWORDS = frozenset(
    {"$schema", "$id", "$ref", "$defs", "$comment", "definitions", "examples", "default", "title", "const"}
    | {"additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"}
    | {"not", "if", "then", "else", "contains", "minContains", "maxContains", "multipleOf", "uniqueItems"}
    | {"dependentRequired", "dependentSchemas", "dependencies", "readOnly", "writeOnly", "deprecated"}
    | {"contentEncoding", "contentMediaType", "contentSchema"}
)


def reduce_schema(schema: Schema) -> Schema:
    try:
        reduced: Schema = _SchemaReducer(schema).reduce_subschema(schema, "#", ("#",))
    except SchemaCompileError:
        # Compiling the tool rejects it, with its name.
        return {}
    return reduced


def _is_retained(keyword: str, value: Json) -> bool:
    if keyword in ("exclusiveMinimum", "exclusiveMaximum"):
        return type(value) not in (int, float)
    return value in _RETAINED_FORMATS if keyword == "format" else keyword not in _DROPPED_KEYWORDS


def _merge_schemas(target: Schema, siblings: Schema) -> Schema:
    merged = target | siblings
    if all(isinstance(part.get("properties"), dict) for part in (target, siblings)):
        merged["properties"] = target["properties"] | siblings["properties"]
    if all(isinstance(part.get("required"), list) for part in (target, siblings)):
        merged["required"] = target["required"] + [
            key for key in siblings["required"] if key not in target["required"]
        ]
    return merged


class _SchemaReducer:
    def __init__(self, root: Schema) -> None:
        self._references = ReferenceResolver(root)
        self._remaining_characters = MAX_INLINED_CHARACTERS

    def reduce_subschema(self, schema: Json, path: str, enclosing: tuple[str, ...]) -> Json:
        """`enclosing` holds the paths of the schemas being reduced, this one last."""
        if not isinstance(schema, dict):
            return schema

        def reduce_child(child: Json, *segments: str | int) -> Json:
            child_path = join_pointer(path, *segments)
            return self.reduce_subschema(child, child_path, (*enclosing, child_path))

        reduced: Schema = {}
        for keyword, value in schema.items():
            if not _is_retained(keyword, value):
                continue
            if isinstance(value, list) and (keyword in SCHEMA_LIST_KEYWORDS or keyword == "items"):
                value = [reduce_child(child, keyword, index) for index, child in enumerate(value)]
            elif keyword in SINGLE_SCHEMA_KEYWORDS:
                value = reduce_child(value, keyword)
            elif keyword == "properties" and isinstance(value, dict):
                value = {name: reduce_child(child, keyword, name) for name, child in value.items()}
            keyword = "anyOf" if keyword == "oneOf" else keyword
            if keyword in reduced and isinstance(reduced.get("allOf", []), list):
                reduced["allOf"] = [*reduced.get("allOf", []), {keyword: value}]
            else:
                reduced[keyword] = value
        return _merge_schemas(self._inline_reference(schema.get("$ref"), path, enclosing), reduced)

    def _inline_reference(self, reference: Json, path: str, enclosing: tuple[str, ...]) -> Schema:
        if not isinstance(reference, str) or self._remaining_characters <= 0 or len(enclosing) > MAX_DEPTH:
            return {}
        target, target_path = self._references.resolve_reference(reference, path) or (None, "")
        if not isinstance(target, dict) or target_path in enclosing:
            return {}
        self._remaining_characters -= len(str(target))
        inlined: Schema = self.reduce_subschema(target, target_path, (*enclosing, target_path))
        return inlined
