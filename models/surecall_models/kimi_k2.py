"""Kimi K2, with the TypeScript-like tool declaration that K2.5 and K2.6 were trained on."""

import json
from dataclasses import replace
from types import UnionType

from surecall.core.request import Json
from surecall.dialects.call_formats import JsonCallFormat
from surecall.dialects.dialect import Dialect, build_default_transitions
from surecall.prompts.jinja_renderer import JinjaRendererConfig
from surecall.prompts.transforms import TemplateInput, dump_json

INDENT = "  "
TYPESCRIPT_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}
BOUND_KEYWORDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
TYPE_NAMES = {"string", "number", "integer", "boolean", "null", "object", "array"}
ENUM_VALUE_TYPES: dict[str, type | UnionType] = {
    "string": str,
    "number": int | float,
    "integer": int,
    "boolean": bool,
}


class UnsupportedSchemaError(Exception):
    """Moonshot's encoder has no TypeScript for this schema, and then declares all tools in JSON."""


def add_typescript_tools(template_input: TemplateInput) -> TemplateInput:
    if not template_input.tools:
        return template_input
    sorted_json = json.dumps(template_input.tools, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    try:
        functions = "\n".join(_render_function(tool["function"]) for tool in json.loads(sorted_json))
        declaration = f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"
    except UnsupportedSchemaError:
        declaration = sorted_json
    return replace(template_input, variables=template_input.variables | {"tools_ts_str": declaration})


def _render_function(function: Json) -> str:
    parameters = function.get("parameters") or {}
    definitions = _get_mapping(parameters, "$defs")
    references: set[str] = set()
    lines = []
    signature = _render_object(parameters, "", references)
    if "#" in references:
        lines.append(f"interface parameters {signature}")
        signature = "parameters"
    for name, definition in definitions.items():
        comment = _render_comment(_get_description(definition), "")
        lines.append(f"{comment}interface {name} {_render_type(definition, '', references)}")
    if not references <= {"#", *(f"#/$defs/{name}" for name in definitions)}:
        raise UnsupportedSchemaError
    lines.append(
        f"{_render_comment(_get_description(function), '')}type {function['name']} = (_: {signature}) => any;"
    )
    return "\n".join(lines)


def _get_mapping(schema: Json, keyword: str) -> dict[str, Json]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _get_description(schema: Json) -> str:
    return str(schema.get("description") or "") if isinstance(schema, dict) else ""


def _render_comment(text: str, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _render_annotations(schema: Json, indent: str) -> str:
    """The description and the bounds, as comment lines."""
    if not isinstance(schema, dict):
        return ""
    type_name = "" if schema.keys() & {"$ref", "anyOf", "enum"} else str(schema.get("type"))
    bounds = ", ".join(
        f"{keyword}: {schema[keyword]}" for keyword in BOUND_KEYWORDS.get(type_name, ()) if keyword in schema
    )
    return _render_comment(_get_description(schema), indent) + (f"{indent}// {bounds}\n" if bounds else "")


def _render_type(schema: Json, indent: str, references: set[str]) -> str:
    """Adds each `$ref` that it prints to `references`."""
    match schema:
        case False:
            return "null"
        case {"$ref": str(reference)}:
            references.add(reference)
            return "parameters" if reference == "#" else reference.rpartition("/")[2]
        case {"anyOf": list(branches)}:
            return " | ".join(_render_type(branch, indent, references) for branch in branches)
        case {"enum": list(values)}:
            _check_enum_type(values, schema.get("type"))
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
        case {"type": list(type_names)} if TYPE_NAMES.issuperset(map(str, type_names)):
            return " | ".join(
                TYPESCRIPT_TYPES.get(type_name, type_name) for type_name in map(str, type_names)
            )
        case {"type": "object"}:
            return _render_object(schema, indent, references)
        case {"type": "array", "items": items} if annotations := _render_annotations(items, indent + INDENT):
            item_type = _render_type(items, indent + INDENT, references)
            return f"Array<\n{annotations}{indent}{INDENT}{item_type}\n{indent}>"
        case {"type": "array", "items": items} if items:
            return f"Array<{_render_type(items, indent, references)}>"
        case {"type": str(type_name)}:
            return TYPESCRIPT_TYPES.get(type_name, type_name)
    if schema is True or schema == {}:
        return "any"
    raise UnsupportedSchemaError


def _check_enum_type(values: list[Json], declared_type: Json) -> None:
    if isinstance(declared_type, list):
        names = [name for name in declared_type if name != "null"] or ["null"]
        if len(names) > 1:
            raise UnsupportedSchemaError
        declared_type = names[0]
    value_type = ENUM_VALUE_TYPES.get(str(declared_type), object)
    if not all(value is None or isinstance(value, value_type) for value in values):
        raise UnsupportedSchemaError


def _render_object(schema: Json, indent: str, references: set[str]) -> str:
    field_indent = indent + INDENT
    if not isinstance(required := schema.get("required", []), list):
        raise UnsupportedSchemaError
    required = set(map(str, required))
    properties = sorted(_get_mapping(schema, "properties").items(), key=lambda item: item[0] not in required)
    fields = [
        _render_field(key + "?" * (key not in required), value, field_indent, references)
        for key, value in properties
    ]
    if (additional_schema := schema.get("additionalProperties")) is not None:
        value_type = (
            "never"
            if additional_schema is False
            else _render_type(additional_schema, field_indent, references)
        )
        fields.append(f"{field_indent}[k: string]: {value_type}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _render_field(label: str, schema: Json, indent: str, references: set[str]) -> str:
    annotations = _render_annotations(schema, indent)
    if isinstance(schema, dict) and (default := schema.get("default")) is not None:
        annotations += (
            f"{indent}// Default: {default if isinstance(default, int | float) else dump_json(default)}\n"
        )
    return f"{annotations}{indent}{label}: {_render_type(schema, indent, references)}"


KIMI_K2 = Dialect(
    "kimi-k2",
    JinjaRendererConfig(
        ("<|tool_calls_section_begin|>",), (add_typescript_tools,), call_id="functions.{name}:{number}"
    ),
    build_default_transitions(
        "<|tool_calls_section_begin|><|tool_call_begin|>", "<|tool_call_begin|>", "<|tool_calls_section_end|>"
    ),
    JsonCallFormat("functions.{name}:{number}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"),
    stops=("<|im_end|>",),
)
