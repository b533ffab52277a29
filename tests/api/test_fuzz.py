"""Mutated requests never cause a 500 or a hang."""

import copy
import json
import random

REPLACEMENT_VALUES = [
    None,
    True,
    0,
    -1,
    2**64,
    1.5,
    "",
    '\x00\n<|sep|>"\\',
    "x" * 300,
    [],
    {},
    [[]],
    [{}],
    {"type": "?"},
]
ITERATION_COUNT = 300


def build_full_request(api):
    """A valid request that uses most fields of its API."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    history = [
        api.build_user_message("Go"),
        api.build_tool_call("c1"),
        api.build_tool_result("c1", [api.build_image_part()]),
    ]
    body = api.build_body(
        history,
        ["peek", "poke"],
        "peek",
        temperature=1,
        seed=1,
        stream=False,
        **api.build_format_fields(schema),
    )
    poke, grammar = api.build_tool("late"), {"syntax": "regex", "definition": "a+"}
    if api.path == "/v1/chat/completions":
        history.append({"role": "system", "content": [{"type": "text", "text": "Hi"}], "tools": [poke]})
        custom = {"name": "run", "format": {"type": "grammar", "grammar": grammar}}
        body["tools"].append({"type": "custom", "custom": custom})
        body |= {"stop": ["a"], "n": 1, "thinking": {"type": "enabled"}, "chat_template_kwargs": {"a": 1}}
        body["structured_outputs"] = {"choice": None, "json": None, "regex": None, "grammar": None}
    elif api.path == "/v1/responses":
        history += [
            {
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": "a"}],
                "encrypted_content": "a",
            },
            {"type": "tool_search_call", "call_id": "c2", "arguments": {}},
            {"type": "custom_tool_call", "call_id": "c3", "name": "run", "namespace": "fs", "input": "a"},
            {"type": "tool_search_output", "call_id": "c2", "tools": [poke]},
            {"type": "custom_tool_call_output", "call_id": "c3", "output": "ok"},
        ]
        custom = {"type": "custom", "name": "run", "format": {"type": "grammar", **grammar}}
        body["tools"] += [{"type": "namespace", "name": "fs", "description": "a", "tools": [custom]}]
        body |= {
            "instructions": "Hi",
            "reasoning": {"effort": "low"},
            "previous_response_id": None,
            "store": False,
        }
    else:
        document = {
            "type": "document",
            "source": {"type": "content", "content": [{"type": "text", "text": "a"}]},
        }
        history[1]["content"].insert(0, {"type": "thinking", "thinking": "", "signature": "surecall1:YQ=="})
        history[2]["content"][0]["content"] += [{"type": "tool_reference", "tool_name": "late"}, document]
        removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "poke"}}
        history.append({"role": "system", "content": [removal]})
        body["tools"].append(poke | {"defer_loading": True})
        body |= {"system": "Hi", "stop_sequences": ["a"], "thinking": {"type": "enabled", "budget_tokens": 5}}
    return json.loads(json.dumps(body))


def iterate_entries(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iterate_entries(node[key])


def mutate_body(body, rng):
    (node, key), (other, other_key) = rng.choices(list(iterate_entries(body)), k=2)
    match rng.randrange(4):
        case 0:
            del node[key]
        case 1:
            node[key] = copy.deepcopy(other[other_key])
        case _:
            node[key] = copy.deepcopy(rng.choice(REPLACEMENT_VALUES))


def test_mutated_requests_are_served_or_rejected(api):
    rng, statuses = random.Random(1), set()
    for iteration in range(ITERATION_COUNT):
        body = build_full_request(api)
        for _ in range(min(iteration, rng.randint(1, 2))):
            mutate_body(body, rng)
        api.engine.reset()
        response = api.http.post(api.path, json=body | {api.limit_field: 1})
        assert response.status_code in ((200, 400, 422) if iteration else (200,)), (body, response.text)
        if response.status_code != 200:
            api.parse_error(response, response.status_code)
        statuses.add(response.status_code)
    assert statuses == {200, 400, 422}
