"""Repairs as the official SDKs see them, on every API, streamed or not."""

import json

REFUND = {"type": "object", "properties": {"amount": {"type": "integer", "maximum": 1000}}}
MESSAGE = "2500 is greater than the maximum of 1000"


def get_repairs(client, *args, **options):
    """From the body, or from the last event of a stream that has the field."""
    bodies = client.read_events(*args, **options) if client.stream else [client.post(*args, **options).json()]
    candidates = [
        candidate
        for body in bodies
        if isinstance(body, dict)
        for candidate in [body, *body.get("choices", ()), body.get("response"), body.get("delta")]
        if isinstance(candidate, dict)
    ]
    return [repair for candidate in candidates for repair in candidate.get("repairs", ())]


def queue_repair(client, build_output):
    for amount in (2500, 1000):
        client.engine.queue_response(**build_output({"amount": amount}))


def test_repaired_call_is_reported(client):
    tools = [client.build_tool("refund", REFUND)]
    for _ in range(2):
        queue_repair(client, lambda arguments: {"calls": [("refund", arguments)]})
    assert client.send_request(tools=tools).calls == [("refund", {"amount": 1000})]
    expected = {"tool": "refund", "path": "#/amount", "keyword": "maximum", "message": MESSAGE}
    assert get_repairs(client, tools=tools) == [expected]
    assert "repairs" not in client.post(tools=tools).text


def test_repaired_structured_output_is_reported(client):
    queue_repair(client, lambda result: {"text": json.dumps(result)})
    expected = {"tool": None, "path": "#/amount", "keyword": "maximum", "message": MESSAGE}
    assert get_repairs(client, tools=(), **client.build_format_fields(REFUND)) == [expected]
