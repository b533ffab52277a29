"""The model list, the probes and the OpenAPI document."""

import re

import jsonschema
import pytest
from anthropic.types import ModelInfo
from openai.types import Model

from support.server import create_scripted_model, start_server
from surecall.api.routers.models import build_model_card


def test_both_sdks_list_and_use_every_id(create_client, chat, messages):
    with start_server(aliases=("org/alias",), max_model_len=4096) as server:
        chat, messages = create_client(type(chat), server), create_client(type(messages), server)
        for client in (chat, messages):
            assert [model.id for model in client.sdk.models.list()] == [server.model, "org/alias"]
            assert client.sdk.models.retrieve("org/alias").max_input_tokens == 4096
            assert client.send_request(model="org/alias").sdk_response.model == "org/alias"
        listed = chat.http.get("/v1/models").json()
        chat.parse_error(chat.http.get("/v1/models/other"), 404)
    for card in listed["data"]:
        assert card["capabilities"]["tools"] is True
        capabilities = ModelInfo.model_validate(card).capabilities
        assert (capabilities.image_input.supported, capabilities.thinking.supported) == (False, True)
        assert Model.model_validate(card).id == ModelInfo.model_validate(card).id
    assert [(entry["slug"], entry["context_window"]) for entry in listed["models"]] == [
        (server.model, 4096),
        ("org/alias", 4096),
    ]


@pytest.mark.parametrize(("family", "expected"), [("gpt-oss", True), ("qwen-xml", True), ("llama-3", False)])
def test_thinking_capability_follows_the_model(family, expected):
    assert (
        build_model_card(family, create_scripted_model(family)).capabilities["thinking"]["supported"]
        is expected
    )


def test_ready_follows_the_model_and_health_does_not(chat):
    assert chat.http.get("/ready").status_code == 200
    chat.engine.is_ready = False
    assert (chat.http.get("/ready").status_code, chat.http.get("/health").status_code) == (503, 200)


def test_openapi_document_describes_the_real_bodies(api):
    document = api.http.get("/openapi.json").json()
    operation = document["paths"][api.path]["post"]

    def validate_body(body, description):
        schema = description["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(body)

    request = api.build_body(
        [api.build_user_message("Go"), api.build_tool_call("c1"), api.build_tool_result("c1", "ok")],
        choice="peek",
    )
    api.engine.queue_response(reasoning="Hm.", calls=[("peek", {"path": "b"})])
    validate_body(request, operation["requestBody"])
    validate_body(api.http.post(api.path, json=request).json(), operation["responses"]["200"])
    validate_body(api.post(model="other").json(), operation["responses"]["default"])
    for body, description in [
        (request | {"tools": 5}, operation["requestBody"]),
        ({}, operation["responses"]["200"]),
    ]:
        with pytest.raises(jsonschema.ValidationError):
            validate_body(body, description)


def test_every_reference_of_the_document_resolves_and_no_page_needs_a_cdn(chat):
    document = chat.http.get("/openapi.json")
    references = set(re.findall(r'"#/components/schemas/([^"]+)"', document.text))
    assert references <= document.json()["components"]["schemas"].keys()
    assert chat.http.get("/docs").status_code == chat.http.get("/redoc").status_code == 404
