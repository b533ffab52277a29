"""Histories that real clients send are served, and the model sees what they contain."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surecall.api.http.body import MAX_SURROGATE_ESCAPES, decode_body

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
LEAD, TRAIL = chr(0xD83C), chr(0xDF89)


def test_trimmed_history_is_served(client):
    history = [
        client.build_tool_result("trimmed", "3 rows"),
        client.build_tool_call("c1"),
        client.build_user_message("Stop."),
    ]
    assert re.search(r'"trimmed".*"3 rows".*has no result.*Stop\.', client.render_prompt(history), re.DOTALL)


def test_lone_surrogates_are_replaced_everywhere(api):
    history = [
        api.build_user_message(f"question{TRAIL}"),
        api.build_tool_call("c1"),
        api.build_tool_result("c1", f"result{LEAD}"),
    ]
    api.engine.queue_response(text="Done.")
    response = api.post(
        history, [api.build_tool("peek", {"description": f"schema{LEAD}"})], unknown_field=LEAD
    )
    assert response.status_code == 200
    for text in ("question", "result", "schema"):
        assert text + REPLACEMENT in api.engine.prompts[-1]


def test_lone_surrogate_escape_inside_past_arguments_is_replaced(chat):
    call = chat.build_tool_call("c1", arguments=json.dumps({"path": f"name{LEAD}"}))
    assert f"name{REPLACEMENT}" in chat.render_prompt(
        [chat.build_user_message("Go"), call, chat.build_tool_result("c1", "ok")]
    )


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([LEAD, TRAIL, "\\", "ud83c", "udf89", '"', "é"]), max_size=8).map("".join))
def test_surrogate_replacement_matches_the_utf16_codec(text):
    expected = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    assert decode_body(json.dumps(text).encode(), str) == expected


def test_too_many_lone_surrogates_are_rejected(chat):
    assert "surrogate" in chat.parse_error(chat.post(LEAD * (MAX_SURROGATE_ESCAPES + 1)))["message"]


@pytest.mark.parametrize("content", ["disk full", ""])
def test_failed_call_status_is_in_prompt(chat, responses, messages, content):
    def get_prompt(api, **fields):
        result = api.build_tool_result("c1", content)
        (result["content"][0] if api is messages else result).update(fields)
        return api.render_prompt([api.build_user_message("Go"), api.build_tool_call("c1"), result])

    prompts = {get_prompt(api, status="failed") for api in (chat, responses, messages)}
    prompts |= {get_prompt(api, is_error=True) for api in (chat, messages)}
    assert [f"[The tool call failed.]\n{content}" in prompt for prompt in prompts] == [True]
    assert (
        get_prompt(messages, is_error=False) == get_prompt(responses, status="completed") == get_prompt(chat)
    )


@pytest.mark.parametrize("thinking", ["Small numbers.", [{"type": "text", "text": "Small numbers."}]])
def test_chat_thinking_part_is_reasoning(chat, thinking):
    def get_prompt(**fields):
        return chat.render_prompt(
            [
                chat.build_user_message("Add."),
                {"role": "assistant", **fields},
                chat.build_user_message("Double it."),
            ]
        )

    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "7"}]
    assert get_prompt(content=parts) == get_prompt(content="7", reasoning_content="Small numbers.")
    assert get_prompt(content=parts) != get_prompt(content="7")


def test_responses_items_from_another_server_keep_their_text(responses):
    items = [
        {"type": "compaction", "encrypted_content": "OPAQUE"},
        responses.build_user_message("Look up the tide."),
        {"type": "mcp_list_tools", "server_label": "s", "tools": [{"name": "t", "input_schema": {}}]},
        responses.build_tool_call("c1"),
        {
            "type": "web_search_call",
            "status": "completed",
            "action": {"type": "search", "query": "tide table"},
        },
        {"type": "file_search_call", "queries": ["tide"], "results": [{"file_id": "f", "text": "at six"}]},
        {"type": "image_generation_call", "result": "OPAQUE"},
        {"type": "mcp_call", "name": "t", "arguments": "{}", "output": "two metres"},
        {"role": "assistant", "content": "Checking."},
        responses.build_tool_result("c1", "the result"),
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "low at noon", "stderr": ""}]},
    ]
    responses.engine.queue_response(text="Done.")
    response_id = responses.send_request(items).sdk_response.id
    for prompt in (responses.engine.prompts[-1], responses.render_prompt(previous_response_id=response_id)):
        expected = "compacted.*tide table.*at six.*two metres.*Checking.*the result.*low at noon"
        assert re.search(expected, prompt, re.DOTALL)
        assert not re.search("OPAQUE|has no result", prompt)


def test_messages_blocks_from_another_server_keep_their_text(messages):
    page = {"type": "web_search_result", "title": "Tides", "url": "u", "encrypted_content": "OPAQUE"}
    pdf = {"type": "document", "source": {"type": "base64", "data": "OPAQUE"}}
    turn = messages.build_tool_call("c1")
    turn["content"] += [
        {"type": "compaction", "content": "The user sails.", "signature": "OPAQUE"},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tide table"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [page]},
        {"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result", "content": pdf}},
        {"type": "fallback", "to": {"model": "other"}},
        {"type": "text", "text": "High tide is at six."},
    ]
    prompt = messages.render_prompt(
        [messages.build_user_message("Go"), turn, messages.build_tool_result("c1", "the result")]
    )
    assert re.search("user sails.*tide table.*Tides.*at six.*the result", prompt, re.DOTALL)
    assert not re.search("OPAQUE|has no result", prompt)


def test_configuration_update_sets_the_effort_and_the_format(responses):
    settings = {"reasoning": {"effort": "low"}, **responses.build_format_fields({"type": "object"})}
    history = [responses.build_user_message("Go"), {"type": "configuration_update", **settings}]
    assert responses.render_prompt(history, limit=1) == responses.render_prompt("Go", limit=1, **settings)


def test_configuration_update_changes_the_callable_tools(responses, can_generate):
    peek = {"type": "function", "name": "peek"}
    for updates, expected in [
        ([{"add": [responses.build_tool("poke")]}], ["peek", "poke"]),
        ([{"replace": [responses.build_tool("poke")]}], ["poke"]),
        ([{"remove": [peek]}], []),
        ([{"replace": []}, {"add": [{"reference": peek}]}], ["peek"]),
    ]:
        history = [
            responses.build_user_message("Go"),
            *({"type": "configuration_update", "tools": tools} for tools in updates),
        ]
        names = [
            name
            for name in ("peek", "poke")
            if can_generate(responses, {"calls": [(name, {"path": "a"})]}, history)
        ]
        assert names == expected


def test_work_of_tool_updates_is_bounded(responses):
    updates = [{"type": "configuration_update", "tools": {"replace": []}}] * 500
    response = responses.post(
        [responses.build_user_message("Go"), *updates], [f"tool_{index}" for index in range(500)]
    )
    assert "tool updates" in responses.parse_error(response)["message"]
