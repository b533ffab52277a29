"""The OpenAPI document, built from the structs that decode requests and encode responses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute

from surecall.api.http.errors import MESSAGES_PATH, AnthropicError, OpenAIError

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

_REFERENCE_TEMPLATE = "#/components/schemas/{name}"
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@dataclass(frozen=True, slots=True, kw_only=True)
class _BodyTypes:
    request: type | None
    response: type
    can_stream: bool


def declare_bodies(
    *, request: type | None = None, response: type, can_stream: bool = False
) -> Callable[[Endpoint], Endpoint]:
    """Annotates an authenticated endpoint with its msgspec body types, which FastAPI cannot infer."""

    def annotate_endpoint(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["body_types"] = _BodyTypes(request=request, response=response, can_stream=can_stream)
        return endpoint

    return annotate_endpoint


def build_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    struct_types: list[type] = [OpenAIError, AnthropicError]
    for route in app.routes:
        if isinstance(route, APIRoute) and (body_types := getattr(route.endpoint, "body_types", None)):
            struct_types += filter(None, [body_types.request, body_types.response])
            for method in route.methods:
                document["paths"][route.path_format][method.lower()] |= _describe_operation(
                    route.path, body_types
                )
    _, schemas = msgspec.json.schema_components(struct_types, ref_template=_REFERENCE_TEMPLATE)
    document["components"] = {"schemas": schemas, "securitySchemes": _SECURITY_SCHEMES}
    return document


def _describe_operation(path: str, body_types: _BodyTypes) -> dict[str, Any]:
    response_content = _describe_content(body_types.response)
    if body_types.can_stream:
        response_content["text/event-stream"] = {"schema": {"type": "string"}}
    error_type = AnthropicError if path.startswith(MESSAGES_PATH) else OpenAIError
    operation: dict[str, Any] = {
        "security": [{name: []} for name in _SECURITY_SCHEMES],
        "responses": {
            "200": {"description": "Successful Response", "content": response_content},
            "default": {"description": "An error", "content": _describe_content(error_type)},
        },
    }
    if body_types.request:
        operation["requestBody"] = {"required": True, "content": _describe_content(body_types.request)}
    return operation


def _describe_content(struct_type: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE_TEMPLATE.format(name=struct_type.__name__)}}}
