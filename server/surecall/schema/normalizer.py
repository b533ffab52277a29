"""A schema of any draft, converted to draft 2020-12 with its references resolved.

Only well-formed assertions are kept. Every subschema becomes a dict, and is known by its identity.
"""

import time
from collections.abc import Callable, Iterable, Iterator

from surecall.core.json_utils import exceeds_depth
from surecall.core.request import Json
from surecall.core.schema_keywords import SCHEMA_LIST_KEYWORDS, SCHEMA_MAP_KEYWORDS, SINGLE_SCHEMA_KEYWORDS
from surecall.schema.constraint import SchemaCompileError, UnenforcedKeyword, join_pointer
from surecall.schema.references import MAX_DEPTH, MAX_SUBSCHEMAS, ReferenceResolver, Schema
from surecall.schema.regex import BACKTRACKS, compile_regex, matches_regex, normalize_regex

COMPILE_TIMEOUT_SECONDS = 1.5
"""Processor time for one schema. Only pathological patterns come near it."""
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")

_DYNAMIC_KEYWORDS = ("$dynamicRef", "$recursiveRef")
_CONTENT_KEYWORDS = ("contentEncoding", "contentMediaType")
_FIRST_DRAFT = (
    dict.fromkeys(["const", "contains", "propertyNames"], 6)
    | dict.fromkeys(["if", "then", "else"], 7)
    | dict.fromkeys(["dependentRequired", "dependentSchemas", "minContains", "maxContains"], 2019)
    | dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], 2019)
    | {"prefixItems": 2020}
)


def _is_number(value: Json) -> bool:
    return type(value) in (int, float)


def _is_count(value: Json) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_string_list(value: Json) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_KEYWORD_CHECKS: dict[str, Callable[[Json], bool]] = {
    "type": lambda value: value in TYPES or (_is_string_list(value) and value and set(value) <= set(TYPES)),
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
    "format": lambda value: isinstance(value, str),
    "pattern": lambda value: isinstance(value, str) and compile_regex(value) is not None,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _is_string_list,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_is_string_list, value.values())),
    "dependencies": lambda value: isinstance(value, dict),
    "$ref": lambda value: isinstance(value, str),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _is_number),
    **{
        bound + suffix: _is_count
        for bound in ("min", "max")
        for suffix in ("Length", "Items", "Properties", "Contains")
    },
    **dict.fromkeys(SINGLE_SCHEMA_KEYWORDS, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(SCHEMA_LIST_KEYWORDS, lambda value: isinstance(value, list) and bool(value)),
    **dict.fromkeys(SCHEMA_MAP_KEYWORDS, lambda value: isinstance(value, dict)),
}


def get_index_schemas(schemas: Iterable[Schema], index: int) -> Iterator[Schema]:
    for schema in schemas:
        prefix = schema.get("prefixItems", ())
        yield prefix[index] if index < len(prefix) else schema.get("items", {})


class NormalizedSchema:
    def __init__(self, raw_schema: Json, cache_salt: str | None) -> None:
        self.cache_salt = cache_salt
        self.raw_schema = raw_schema
        self.unenforced_keywords: list[UnenforcedKeyword] = []
        self.backtracking_pattern_count = 0
        """How many patterns may backtrack."""
        self._started_at = time.thread_time()
        self._references = ReferenceResolver(raw_schema)
        self.draft = self._references.draft
        self._paths: dict[int, tuple[str, Schema]] = {}
        self._target_indexes = {"#": 0}
        self._targets: list[Schema] = []
        self._queue = [(raw_schema, "#")]
        for target, path in self._queue:
            self._targets.append(self._normalize_schema(target, path, 0))
        self.root = self._targets[0]

    @property
    def normalized_schema(self) -> Schema:
        return {
            "$ref": "#/$defs/0",
            "$defs": {str(index): target for index, target in enumerate(self._targets)},
        }

    def get_applicators(self, schema: Schema, *, optional: bool) -> list[Schema]:
        """The subschemas that apply to the same value: always, or also those that are `optional`."""
        found = list(schema.get("allOf", ()))
        if "$ref" in schema:
            found.append(self._targets[int(schema["$ref"].removeprefix("#/$defs/"))])
        if optional:
            found += [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
            found += schema.get("dependentSchemas", {}).values()
            found += [schema[keyword] for keyword in ("if", "then", "else", "not") if keyword in schema]
        return found

    def get_key_schemas(self, schemas: Iterable[Schema], key: str) -> Iterator[Schema]:
        for schema in schemas:
            found = [schema["properties"][key]] if key in schema.get("properties", ()) else []
            found += [
                subschema
                for pattern, subschema in schema.get("patternProperties", {}).items()
                if matches_regex(pattern, key, self.cache_salt)
            ]
            yield from found or [schema.get("additionalProperties", {})]

    @property
    def elapsed_seconds(self) -> float:
        return time.thread_time() - self._started_at

    def check_time(self, path: str) -> None:
        if self.elapsed_seconds > COMPILE_TIMEOUT_SECONDS:
            raise SchemaCompileError(
                f"the schema takes more than {COMPILE_TIMEOUT_SECONDS:g} s to compile, at {path}"
            )

    def get_path(self, schema: Schema) -> str:
        return self._paths.get(id(schema), ("#",))[0]

    def _normalize_schema(self, raw_schema: Json, path: str, depth: int) -> Schema:
        if depth > MAX_DEPTH or len(self._paths) > 2 * MAX_SUBSCHEMAS:
            raise SchemaCompileError(f"{path} exceeds {MAX_DEPTH} levels or {MAX_SUBSCHEMAS:,} subschemas")
        schema: Schema = {"not": {}} if raw_schema is False else {}
        self._paths[id(schema)] = path, schema
        if not isinstance(raw_schema, dict):
            if not isinstance(raw_schema, bool):
                self.unenforced_keywords.append(UnenforcedKeyword(path, "schema", is_validated=False))
            return schema
        for keyword, value in self._upgrade_keywords(raw_schema).items():
            if not _KEYWORD_CHECKS[keyword](value):
                self.unenforced_keywords.append(UnenforcedKeyword(path, keyword, is_validated=False))
                continue
            unenforced_count = len(self.unenforced_keywords)
            schema[keyword] = self._normalize_value(keyword, value, path, depth + 1)
            if not all(unenforced.is_validated for unenforced in self.unenforced_keywords[unenforced_count:]):
                self._relax_keyword(schema, keyword)
        for keyword in raw_schema.keys() & _DYNAMIC_KEYWORDS:
            self.unenforced_keywords.append(UnenforcedKeyword(path, keyword))
            schema.setdefault("unevaluatedProperties", {})
        if self.draft in (6, 7):
            self.unenforced_keywords += (
                UnenforcedKeyword(path, keyword) for keyword in _CONTENT_KEYWORDS if keyword in raw_schema
            )
        patterns = [schema.get("pattern", ""), *schema.get("patternProperties", ())]
        self.backtracking_pattern_count += sum(bool(BACKTRACKS.search(pattern)) for pattern in patterns)
        return schema

    def _normalize_value(self, keyword: str, value: Json, path: str, depth: int) -> Json:
        if keyword in SINGLE_SCHEMA_KEYWORDS:
            return self._normalize_schema(value, f"{path}/{keyword}", depth)
        if keyword in SCHEMA_LIST_KEYWORDS:
            return [
                self._normalize_schema(subschema, f"{path}/{keyword}/{index}", depth)
                for index, subschema in enumerate(value)
            ]
        if keyword == "patternProperties":
            value = self._filter_patterns(value, path)
        if keyword in SCHEMA_MAP_KEYWORDS:
            return {
                name: self._normalize_schema(subschema, join_pointer(path, keyword, name), depth)
                for name, subschema in value.items()
            }
        if keyword == "pattern":
            self.check_time(path)
        if keyword in ("const", "enum") and exceeds_depth(value, MAX_DEPTH):
            raise SchemaCompileError(f"{keyword} at {path} is nested more than {MAX_DEPTH} levels deep")
        if keyword == "$ref":
            return self._register_reference(value, path)
        if keyword in ("type", "required"):
            return [value] if isinstance(value, str) else list(dict.fromkeys(value))
        return int(value) if _KEYWORD_CHECKS[keyword] is _is_count else value

    def _filter_patterns(self, patterns: Schema, path: str) -> Schema:
        valid_patterns = {}
        for pattern, value in patterns.items():
            self.check_time(path)
            if compile_regex(pattern):
                valid_patterns[pattern] = value
            else:
                self.unenforced_keywords.append(
                    UnenforcedKeyword(path, "patternProperties", is_validated=False)
                )
                valid_patterns.setdefault("", True)
        return valid_patterns

    def _register_reference(self, reference: str, path: str) -> str:
        found = self._references.resolve_reference(reference, path)
        if found is None:
            self.unenforced_keywords.append(UnenforcedKeyword(path, "$ref", is_validated=False))
            found = {"additionalProperties": True}, "#/$ref"
        _, target_path = found
        if target_path not in self._target_indexes:
            self._target_indexes[target_path] = len(self._queue)
            self._queue.append(found)
        return f"#/$defs/{self._target_indexes[target_path]}"

    @staticmethod
    def _relax_keyword(schema: Schema, keyword: str) -> None:
        """A part that is not enforced matches too much, which must not make these keywords reject more."""
        if keyword == "oneOf":
            schema["anyOf"] = schema.get("anyOf", []) + schema.pop("oneOf")
        elif keyword in ("not", "if"):
            del schema[keyword]

    def _upgrade_keywords(self, raw_schema: Schema) -> Schema:
        """The assertions that the schema's draft defines, in their draft 2020-12 form."""
        if self.draft <= 7 and "$ref" in raw_schema:
            return {"$ref": raw_schema["$ref"]}
        schema = {
            keyword: value
            for keyword, value in raw_schema.items()
            if keyword in _KEYWORD_CHECKS and _FIRST_DRAFT.get(keyword, 0) <= self.draft
        }
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = normalize_regex(schema["pattern"])
        rest = schema.pop("additionalItems", True)
        if isinstance(schema.get("items"), list):
            schema |= {"prefixItems": schema["items"] or [rest], "items": rest}
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
        if isinstance(schema.get("dependencies"), dict):
            for name, dependency in schema.pop("dependencies").items():
                keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
                if isinstance(dependencies := schema.setdefault(keyword, {}), dict):
                    schema[keyword] = dependencies | {name: dependency}
        return schema
