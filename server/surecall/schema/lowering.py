"""Lowers a normalized schema to the intermediate representation.

A node represents the *required* schemas at one position of a value. `anyOf` and `oneOf` split it
into branches. The *optional* schemas there, in other branches or under `if`, still declare keys.
Types describe only keys, JSON types and a single `const`. Other keywords are listed as unenforced.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from surecall.core.request import Json
from surecall.schema.constraint import UnenforcedKeyword
from surecall.schema.formats import KNOWN_FORMATS, get_format_pattern
from surecall.schema.ir import (
    AdditionalProperties,
    ArrayType,
    EnumType,
    Node,
    NumberType,
    ObjectType,
    StringType,
    ValueType,
    get_json_type,
    get_type_weight,
    prune_nodes,
)
from surecall.schema.normalizer import TYPES, NormalizedSchema, get_index_schemas
from surecall.schema.object_grammar import MAX_TRACKED_PROPERTIES
from surecall.schema.references import Schema

MAX_WORK = 150_000
"""Visits to subschemas. Nodes that are not reached by then take any value in the grammar."""
LOWERING_TIMEOUT_SECONDS = 0.75
"""Likewise. Only thousands of distinct patterns take this long."""
MAX_PREFIX_ITEMS = 64
MAX_REQUIRED_KEYS = 400
MAX_ENUM_BYTES = 100_000
NEVER: Schema = {"not": {}}
SchemaRole = Literal["arguments", "structured_output"]

_VALIDATED_KEYWORDS = {
    "any": ("not", "if"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    "array": ("minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
        *("patternProperties", "propertyNames", "unevaluatedProperties"),
    ),
}
_NO_OP_VALUES: dict[str, tuple[Json, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": ({}, {"type": ["string"]}),
    **dict.fromkeys(["minLength", "minItems", "minProperties"], (0,)),
}


def _deduplicate_schemas(schemas: Iterable[Schema]) -> list[Schema]:
    return list({id(schema): schema for schema in schemas if schema}.values())


def _get_values(schema: Schema) -> list[Json] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _get_type(value: Json) -> str:
    kind = get_json_type(value)
    return "integer" if kind == "number" and value == int(value) else kind


def _apply_values(value_type: ValueType, values: list[Json]) -> ValueType:
    """`value_type` narrowed to those of `values` that have its kind. Containers are left to validation."""
    if isinstance(value_type, ArrayType | ObjectType):
        return value_type
    return EnumType(
        value_type.kind, tuple(value for value in values if get_json_type(value) == value_type.kind)
    )


def _get_declared_keys(schemas: list[Schema]) -> dict[str, None]:
    names: list[str] = []
    for schema in schemas:
        names += [*schema.get("properties", ()), *schema.get("required", ())]
        names += schema.get("dependentSchemas", ())
        names += (key for value in _get_values(schema) or () if isinstance(value, dict) for key in value)
        for name, dependencies in schema.get("dependentRequired", {}).items():
            names += [name, *dependencies]
    return dict.fromkeys(names)


def _allows_additional_properties(schema: Schema, declared_count: int) -> bool:
    subschemas = (schema.get(keyword, NEVER) for keyword in ("additionalProperties", "unevaluatedProperties"))
    return (
        any(value != NEVER for value in subschemas)
        or schema.get("minProperties", 0) > declared_count
        or ("propertyNames" in schema and not declared_count)
    )


class Lowering:
    def __init__(
        self,
        normalized: NormalizedSchema,
        role: SchemaRole,
        max_branches: int,
        max_containers: int,
    ) -> None:
        self.normalized = normalized
        self.unenforced_keywords: dict[UnenforcedKeyword, None] = {}
        self._max_branches, self._max_containers = max_branches, max_containers
        self._work = self.container_count = 0
        self._merged_options: dict[int, Schema] = {}
        self._nodes_by_key: dict[tuple[frozenset[int], frozenset[int]], Node] = {}
        self._queue: list[tuple[Node, list[Schema], list[Schema]]] = []
        self._one_of_nodes: list[tuple[Node, Schema]] = []
        self._arrays: list[tuple[ArrayType, list[Schema]]] = []
        self.any_node = self._get_node([], [])
        root_schemas = [normalized.root, {"type": ["object"]} if role == "arguments" else {}]
        self.root = self._get_node(root_schemas, root_schemas)
        self._arguments_node = self.root if role == "arguments" else None
        for node, required_schemas, optional_schemas in self._queue:
            self._populate_node(node, required_schemas, optional_schemas)
        self.nodes = list(self._nodes_by_key.values())
        prune_nodes(self.nodes)
        for node, schema in self._one_of_nodes:
            if len({value_type.kind for value_type in node.repair_types}) < len(node.repair_types):
                self._mark_unenforced(schema, "oneOf")
        for array, schemas in self._arrays:
            if not all(item.types for item in [*array.prefix, array.rest]):
                self._mark_unenforced(schemas[0], "items")
        for node in self.nodes:
            node.types = list(dict.fromkeys(node.types))

    def _mark_unenforced(self, schema: Schema, keyword: str) -> None:
        self.unenforced_keywords[UnenforcedKeyword(self.normalized.get_path(schema), keyword)] = None

    def _mark_all_unenforced(self, schemas: list[Schema], kind: str) -> None:
        for schema in schemas:
            for keyword in _VALIDATED_KEYWORDS[kind]:
                if keyword not in schema or schema[keyword] in _NO_OP_VALUES.get(keyword, ()):
                    continue
                if keyword != "format" or schema[keyword] in KNOWN_FORMATS:
                    self._mark_unenforced(schema, keyword)

    def _get_node(self, required_schemas: Iterable[Schema], optional_schemas: Iterable[Schema]) -> Node:
        required_schemas = _deduplicate_schemas(required_schemas)
        optional_schemas = (
            _deduplicate_schemas([*required_schemas, *optional_schemas]) if required_schemas else []
        )
        self._work += 1 + len(optional_schemas)
        key = frozenset(map(id, required_schemas)), frozenset(map(id, optional_schemas))
        if key not in self._nodes_by_key:
            self._nodes_by_key[key] = Node()
            self._queue.append((self._nodes_by_key[key], required_schemas, optional_schemas))
        return self._nodes_by_key[key]

    def _expand_applicators(self, schemas: Iterable[Schema], *, optional: bool = False) -> list[Schema]:
        """`schemas` and those that apply to the same value: always, or also those that are `optional`."""
        found: dict[int, Schema] = {}
        queue = list(schemas)
        for schema in queue:
            if id(schema) in found:
                continue
            found[id(schema)] = schema
            queue += self.normalized.get_applicators(schema, optional=optional)
        self._work += len(queue)
        return list(found.values())

    @property
    def _is_budget_exhausted(self) -> bool:
        return self._work > MAX_WORK or self.normalized.elapsed_seconds > LOWERING_TIMEOUT_SECONDS

    def _populate_node(
        self, node: Node, required_schemas: list[Schema], optional_schemas: list[Schema]
    ) -> None:
        is_over_limit = self._is_budget_exhausted or self.container_count > self._max_containers
        if not is_over_limit or node in (self.any_node, self.root):
            optional_schemas = self._expand_applicators(optional_schemas, optional=True)
            for branch in self._split_branches(node, required_schemas):
                if node.types and self._is_budget_exhausted:
                    break
                self._add_types(node, branch, optional_schemas)
            else:
                self.container_count += max(map(get_type_weight, node.types), default=0)
                return
        self._mark_unenforced(required_schemas[0], "schema")
        node.types = node.repair_types = self.any_node.types

    def _split_branches(self, node: Node, required_schemas: list[Schema]) -> list[list[Schema]]:
        finished: list[list[Schema]] = []
        stack: list[tuple[list[Schema], frozenset[tuple[int, str]]]] = [
            (self._expand_applicators(required_schemas), frozenset())
        ]
        while stack:
            schemas, decided = stack.pop()
            self._work += len(schemas)
            choices = [
                (schema, keyword)
                for schema in schemas
                for keyword in ("anyOf", "oneOf")
                if keyword in schema and (id(schema), keyword) not in decided
            ]
            remaining_branches = (
                self._max_branches - len(finished) - len(stack) if not self._is_budget_exhausted else 0
            )
            for schema, keyword in choices:
                decided |= {(id(schema), keyword)}
                options = self._merge_constants(schema[keyword])
                if len(options) <= remaining_branches:
                    stack += [
                        (self._expand_applicators([*schemas, option]), decided)
                        for option in reversed(options)
                    ]
                    if keyword == "oneOf":
                        self._one_of_nodes.append((node, schema))
                    if options is not schema[keyword] and keyword == "oneOf":
                        self._mark_unenforced(schema, keyword)
                    break
                self._mark_unenforced(schema, keyword)
            else:
                finished.append(schemas)
        return finished

    def _merge_constants(self, options: list[Schema]) -> list[Schema]:
        """A long list of titled constants is one enum."""
        if len(options) > self._max_branches and all(
            option.keys() - {"type"} == {"const"} for option in options
        ):
            merged = {"enum": [option["const"] for option in options]}
            return [self._merged_options.setdefault(id(options), merged)]
        return options

    def _add_types(self, node: Node, schemas: list[Schema], optional_schemas: list[Schema]) -> None:
        if any(schema.get("not") == {} for schema in schemas):
            return
        self._mark_all_unenforced(schemas, "any")
        types = set(TYPES)
        for schema in schemas:
            if declared_types := schema.get("type"):
                types &= {*declared_types, "integer"} if "number" in declared_types else set(declared_types)
        enum_schemas = [schema for schema in schemas if _get_values(schema) is not None]
        if not enum_schemas:
            value_types = self._build_types(node, schemas, optional_schemas, types)
            pattern = next(
                (get_format_pattern(schema["format"]) for schema in schemas if "format" in schema), None
            )
            node.types += value_types
            node.repair_types += [
                StringType(pattern) if isinstance(value_type, StringType) else value_type
                for value_type in value_types
            ]
            return
        values = [value for value in _get_values(enum_schemas[0]) or () if _get_type(value) in types]
        size = len(msgspec.json.encode(values))
        self._work += size // 8
        value_types = self._build_types(node, schemas, optional_schemas, set(map(_get_type, values)))
        narrowed = (
            [_apply_values(value_type, values) for value_type in value_types]
            if size <= MAX_ENUM_BYTES
            else value_types
        )
        # A `const` among alternatives is one value of an enum, whichever way the schema writes that.
        is_single_const = (
            "const" in enum_schemas[0]
            and len(_deduplicate_schemas(optional_schemas)) == len(_deduplicate_schemas(schemas))
            and not node.types
        )
        node.types += narrowed if is_single_const else value_types
        node.repair_types += narrowed
        is_enforced = (
            is_single_const and size <= MAX_ENUM_BYTES and not any(map(get_type_weight, value_types))
        )
        for schema in enum_schemas:
            for keyword in schema.keys() & {"enum", "const"}:
                if not (is_enforced and keyword == "const" and schema is enum_schemas[0]):
                    self._mark_unenforced(schema, keyword)

    def _build_types(
        self, node: Node, schemas: list[Schema], optional_schemas: list[Schema], types: set[str]
    ) -> list[ValueType]:
        value_types: list[ValueType] = []
        if "string" in types:
            self._mark_all_unenforced(schemas, "string")
            value_types.append(StringType())
        if types & {"integer", "number"}:
            self._mark_all_unenforced(schemas, "number")
            value_types.append(NumberType(integer="number" not in types))
        if "boolean" in types:
            value_types.append(EnumType("boolean", (True, False)))
        if "null" in types:
            value_types.append(EnumType("null", (None,)))
        if "array" in types:
            value_types.append(self._build_array(schemas, optional_schemas))
        if "object" in types:
            value_types.append(
                self._build_object(
                    schemas,
                    optional_schemas,
                    closed=node is self._arguments_node and self._is_closed(optional_schemas),
                )
            )
        return value_types

    def _is_closed(self, optional_schemas: list[Schema]) -> bool:
        """With no schema or empty `properties`, a tool takes no arguments. A bare object takes any."""
        return (
            any("properties" in schema for schema in optional_schemas) or "type" not in self.normalized.root
        )

    def _build_array(self, schemas: list[Schema], optional_schemas: list[Schema]) -> ArrayType:
        self._mark_all_unenforced(schemas, "array")
        length = max((len(schema.get("prefixItems", ())) for schema in schemas), default=0)
        contained = [schema["contains"] for schema in optional_schemas if "contains" in schema]
        item_nodes = [
            self._get_node(
                get_index_schemas(schemas, index), [*get_index_schemas(optional_schemas, index), *contained]
            )
            for index in range(min(length, MAX_PREFIX_ITEMS) + 1)
        ]
        if length > MAX_PREFIX_ITEMS:
            self._mark_unenforced(schemas[0], "prefixItems")
            item_nodes[-1] = self.any_node
        self._arrays.append((array := ArrayType(item_nodes[:-1], item_nodes[-1]), schemas))
        return array

    def _build_object(
        self, schemas: list[Schema], optional_schemas: list[Schema], *, closed: bool
    ) -> ObjectType:
        self._mark_all_unenforced(schemas, "object")
        own_keys, declared_keys = _get_declared_keys(schemas), _get_declared_keys(optional_schemas)
        self._work += len(declared_keys) // 8 + len(own_keys) * len(optional_schemas) // 4
        fields = {key: self._build_field(key, schemas, optional_schemas) for key in own_keys}
        required = list(dict.fromkeys(key for schema in schemas for key in schema.get("required", ())))
        has_optional_keys = len(fields) > min(len(required), MAX_REQUIRED_KEYS)
        if has_optional_keys and len(fields) > MAX_TRACKED_PROPERTIES:
            self._mark_unenforced(
                next(schema for schema in schemas if _get_declared_keys([schema])), "properties"
            )
        patterns = [item for schema in schemas for item in schema.get("patternProperties", {}).items()]
        rest = [schema["additionalProperties"] for schema in schemas if "additionalProperties" in schema]
        additional = [
            AdditionalProperties(
                StringType(), self._get_node([value], []), pattern, self.normalized.cache_salt
            )
            for pattern, value in patterns
        ]
        if NEVER not in rest:
            value = self._get_node(
                rest, (schema.get("additionalProperties", {}) for schema in optional_schemas)
            )
            is_open = not (closed or own_keys or patterns) or any(
                _allows_additional_properties(schema, len(declared_keys)) for schema in optional_schemas
            )
            if is_open:
                additional.append(AdditionalProperties(StringType(), value))
            else:
                sibling_keys = [key for key in declared_keys if key not in own_keys]
                additional += self._get_sibling_properties(schemas, optional_schemas, sibling_keys)
        return ObjectType(fields, required[:MAX_REQUIRED_KEYS], additional)

    def _build_field(self, key: str, schemas: list[Schema], optional_schemas: list[Schema]) -> Node:
        if any("patternProperties" in schema for schema in optional_schemas):
            self.normalized.check_time(self.normalized.get_path(schemas[0]))
        return self._get_node(
            self.normalized.get_key_schemas(schemas, key),
            self.normalized.get_key_schemas(optional_schemas, key),
        )

    def _get_sibling_properties(
        self, schemas: list[Schema], optional_schemas: list[Schema], keys: list[str]
    ) -> list[AdditionalProperties]:
        own_ids = set(map(id, schemas))
        patterns = [
            pattern
            for schema in optional_schemas
            if id(schema) not in own_ids
            for pattern in schema.get("patternProperties", ())
        ]
        additional = [
            AdditionalProperties(StringType(), self.any_node, pattern, self.normalized.cache_salt)
            for pattern in patterns
        ]
        if keys:
            additional.append(AdditionalProperties(EnumType("string", tuple(keys)), self.any_node))
        return additional
