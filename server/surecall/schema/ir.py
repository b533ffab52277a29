"""The intermediate representation of a schema: for each position in a value, its possible types."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from surecall.core.request import Json
from surecall.schema.regex import Pattern, matches_regex

MAX_ROW_ITEMS = 1_400
"""llguidance's parser allows 2,000 items in one Earley row."""
_MAX_NODE_SETS = 5_000


@dataclass(eq=False, slots=True)
class Node:
    types: list["ValueType"] = field(default_factory=list)
    """Structure only: a mask that enforced more would change a value without the model's knowledge."""
    repair_types: list["ValueType"] = field(default_factory=list)
    """With `enum` and `format`, for a model whose prompt reports that its value here failed."""


class EnumType(NamedTuple):
    """Scalars of one kind."""

    kind: str
    values: tuple[Json, ...]


@dataclass(frozen=True, slots=True)
class StringType:
    pattern: Pattern | None = None
    kind = "string"


@dataclass(frozen=True, slots=True)
class NumberType:
    integer: bool
    kind = "number"


@dataclass(eq=False, slots=True)
class ArrayType:
    prefix: list[Node]
    rest: Node
    kind = "array"


@dataclass(frozen=True, slots=True)
class AdditionalProperties:
    """Members under keys that are not among an object's fields."""

    keys: EnumType | StringType
    value: Node
    source: str = ""
    """A pattern that the keys match, whether or not `keys` expresses it."""
    cache_salt: str | None = None

    def allows_key(self, key: str) -> bool:
        if isinstance(self.keys, EnumType):
            return key in self.keys.values
        return not self.source or matches_regex(self.source, key, self.cache_salt)


@dataclass(eq=False, slots=True)
class ObjectType:
    fields: dict[str, Node]
    required: list[str]
    additional_properties: list[AdditionalProperties]
    kind = "object"


ValueType = EnumType | StringType | NumberType | ArrayType | ObjectType


def get_json_type(value: Json) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def get_required_nodes(value_type: ValueType) -> list[Node]:
    """The nodes that every value of `value_type` contains."""
    return (
        [value_type.fields[key] for key in value_type.required] if isinstance(value_type, ObjectType) else []
    )


def prune_nodes(nodes: list[Node]) -> None:
    """Drop the types that have no finite value, which a generation could never complete."""
    waiting: dict[Node, list[tuple[Node, set[Node]]]] = {}
    ready = []
    for node in nodes:
        for value_type in node.types:
            missing = set(get_required_nodes(value_type))
            for child in missing:
                waiting.setdefault(child, []).append((node, missing))
            if not missing:
                ready.append(node)
    for node in ready:
        for parent, missing in waiting.pop(node, []):
            missing.remove(node)
            if not missing:
                ready.append(parent)
    satisfiable = set(ready)
    for node in nodes:
        node.types = [
            value_type for value_type in node.types if satisfiable.issuperset(get_required_nodes(value_type))
        ]
        node.repair_types = [
            value_type
            for value_type in node.repair_types
            if satisfiable.issuperset(get_required_nodes(value_type))
        ]


def get_object_types(nodes: set[Node]) -> Iterator[ObjectType]:
    return (value_type for node in nodes for value_type in node.types if isinstance(value_type, ObjectType))


def get_property_nodes(nodes: set[Node], key: str) -> set[Node]:
    """The nodes that may describe the member `key`. Empty if `key` is undeclared."""
    found = set()
    for object_type in get_object_types(nodes):
        if key in object_type.fields:
            found.add(object_type.fields[key])
        else:
            found |= {
                additional.value
                for additional in object_type.additional_properties
                if additional.allows_key(key)
            }
    return found


def get_item_nodes(nodes: set[Node], index: int) -> set[Node]:
    arrays = (value_type for node in nodes for value_type in node.types if isinstance(value_type, ArrayType))
    return {array.prefix[index] if index < len(array.prefix) else array.rest for array in arrays}


def find_nodes(root: Node, segments: list[str]) -> set[Node]:
    """The nodes that may describe the value at a path of keys and indexes."""
    nodes = {root}
    for segment in segments:
        is_index = segment.isascii() and segment.isdigit() and len(segment) < 10
        nodes = get_property_nodes(nodes, segment) | (
            get_item_nodes(nodes, int(segment)) if is_index else set()
        )
    return nodes


def exceeds_parser_item_limit(root: Node) -> bool:
    """Whether some value keeps more branches open at once than llguidance's parser allows."""
    queue, seen = [{root}], set()
    for nodes in queue:
        if (node_set := frozenset(nodes)) in seen:
            continue
        value_types = [value_type for node in nodes for value_type in node.types]
        if 3 * len(value_types) > MAX_ROW_ITEMS:
            return True
        if not any(map(get_type_weight, value_types)):
            continue
        seen.add(node_set)
        successors: dict[str | int, set[Node]] = {}
        additional_nodes = {
            additional.value
            for object_type in get_object_types(nodes)
            for additional in object_type.additional_properties
        }
        item_count = 3 * len(value_types)
        for value_type in value_types:
            if isinstance(value_type, ObjectType):
                item_count += 4 * len(value_type.additional_properties)
                for key, child in value_type.fields.items():
                    successors.setdefault(key, set(additional_nodes)).add(child)
                    # A tag has one opening for each kind of value.
                    item_count += 1 + min(len(child.types), 6) if root in nodes else 2
            elif isinstance(value_type, ArrayType):
                successors |= {
                    index: get_item_nodes(nodes, index) for index in range(len(value_type.prefix) + 1)
                }
        if len(seen) > _MAX_NODE_SETS or (
            item_count > MAX_ROW_ITEMS and sum(value_type.kind == "object" for value_type in value_types) > 1
        ):
            return True
        queue += [additional_nodes, *successors.values()]
    return False


def get_type_weight(value_type: ValueType) -> int:
    """The share of llguidance's stack that one step through `value_type` takes."""
    return (
        1 + len(value_type.prefix) // 3
        if isinstance(value_type, ArrayType)
        else int(isinstance(value_type, ObjectType))
    )


def get_max_path_length(nodes: list[Node]) -> int:
    """An upper bound on the weight of a path that visits no node twice."""
    children = {
        node: {child for value_type in node.types for child in _get_child_nodes(value_type)} - {node}
        for node in nodes
    }
    weights = {node: max(map(get_type_weight, node.types), default=0) for node in nodes}
    order = TopologicalSorter(children)
    with suppress(CycleError):
        order.prepare()
    lengths: dict[Node, int] = {}
    while ready := order.get_ready():
        for node in ready:
            lengths[node] = weights[node] + max((lengths[child] for child in children[node]), default=0)
        order.done(*ready)
    return max(lengths.values(), default=0) + sum(weights[node] for node in nodes if node not in lengths)


def _get_child_nodes(value_type: ValueType) -> list[Node]:
    if isinstance(value_type, ObjectType):
        return [
            *value_type.fields.values(),
            *(additional.value for additional in value_type.additional_properties),
        ]
    return [*value_type.prefix, value_type.rest] if isinstance(value_type, ArrayType) else []
