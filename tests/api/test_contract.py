"""Behavior that all three APIs share, streaming and non-streaming."""

import json
import re

import pytest

from support.server import start_server
from surecall.config.catalog import ModelProfile

PEEK_A, PEEK_B = ("peek", {"path": "a"}), ("peek", {"path": "b"})
LINES_SCHEMA = {"type": "object", "properties": {"lines": {"type": "integer"}}, "required": ["lines"]}


def test_tool_loop_sends_the_turn_back_as_received(client):
    client.engine.queue_response(reasoning="Look first.", text="Checking.", calls=[PEEK_A, PEEK_B])
    history = [client.build_user_message("Compare a and b")]
    first = client.send_request(history)
    assert (first.reasoning, first.text, first.calls) == ("Look first.", "Checking.", [PEEK_A, PEEK_B])
    assert first.finish_reason == "calls"
    assert len(set(first.ids)) == 2
    assert all(re.fullmatch(client.id_pattern, id) for id in first.ids)

    client.engine.queue_response(text="They differ.")
    results = [
        client.build_tool_result(first.ids[1], "Error: no b"),
        client.build_tool_result(first.ids[0], "text of a"),
    ]
    second = client.send_request([*history, *first.history_items, *results])
    assert (second.text, second.calls, second.finish_reason) == ("They differ.", [], "stop")
    before, after = client.engine.prompts[-2:]
    assert after.startswith(before)
    assert first.usage[1] == 0
    assert first.usage[0] + first.usage[2] <= second.usage[1] < second.usage[0]
    assert re.search("Look first.*Checking.*text of a.*Error: no b", after, re.DOTALL)


def test_usage_counts_prompt_and_completion_tokens(client):
    client.engine.queue_response(reasoning="Hm.", text="One two three four five six.")
    prompt, _, completion = client.send_request().usage
    assert (prompt, completion) == (len(client.engine.requests[-1].prompt), len(client.engine.outputs[-1]))
    truncated = client.send_request(limit=5)
    assert (truncated.finish_reason, truncated.usage[2]) == ("length", 5)


def test_only_a_name_is_required_of_a_tool(client):
    client.engine.queue_response(calls=[("ping", {})])
    assert client.send_request(tools=[client.build_tool("ping", None)]).calls == [("ping", {})]


def test_text_and_argument_values_are_preserved(client):
    arguments = {"path": ' 007 "é" \\ \n😀 %d', "size": 12345678901234567890123}
    schema = {"type": "object", "properties": {"path": {"type": "string"}, "size": {"type": "integer"}}}
    client.engine.queue_response(text="100%b ✓\n\n", calls=[("peek", arguments)])
    result = client.send_request(tools=[client.build_tool("peek", schema)])
    assert (result.text.strip(), result.calls) == ("100%b ✓", [("peek", arguments)])


def test_repeated_calls_are_all_delivered(client):
    schema = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}}
    client.engine.queue_response(calls=[("at", {"x": 1, "y": 2}), ("at", {"y": 2, "x": 1})])
    assert (
        client.send_request(tools=[client.build_tool("at", schema)]).calls == [("at", {"x": 1, "y": 2})] * 2
    )


def test_truncated_call_is_dropped_and_complete_calls_are_delivered(client):
    calls = [PEEK_A, ("peek", {"path": "build/cache/old " * 30})]
    client.engine.queue_response(calls=calls)
    full_token_count = client.send_request().usage[2]
    client.engine.queue_response(calls=calls)
    truncated = client.send_request(limit=full_token_count - 50)
    assert (truncated.calls, truncated.finish_reason) == ([PEEK_A], "length")


def test_token_limit_is_clamped_to_remaining_tokens(api):
    api.engine.queue_response(text="Hi.")
    assert api.post(limit=128_000).status_code == 200
    engine_request = api.engine.requests[-1]
    assert len(engine_request.prompt) + engine_request.max_tokens == 8192


@pytest.mark.parametrize("is_thinking", [True, False])
@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("auto", {"text", "peek", "poke"}),
        ("required", {"peek", "poke"}),
        ("poke", {"poke"}),
        ("none", {"text"}),
    ],
)
def test_tool_choice_restricts_model_output(api, can_generate, choice, allowed, is_thinking):
    outputs = {"text": {"text": "Hello."}} | {
        name: {"calls": [(name, {"path": "a"})]} for name in ("peek", "poke")
    }
    options = {"tools": ["peek", "poke"], "choice": choice} | (
        {} if is_thinking else api.build_no_thinking_fields()
    )
    assert {name for name, output in outputs.items() if can_generate(api, output, **options)} == allowed


def test_parallel_calls_can_be_turned_off(api, can_generate):
    assert can_generate(api, {"calls": [PEEK_A]}, **api.build_single_call_fields())
    assert not can_generate(api, {"calls": [PEEK_A, PEEK_B]}, **api.build_single_call_fields())


@pytest.mark.parametrize("choice", ["auto", "required", "peek"])
def test_tool_choice_is_read_only_with_tools(api, choice):
    api.engine.queue_response(text="Hello.")
    assert api.send_request(tools=[], choice=choice).text == "Hello."


def test_named_function_must_be_declared(api):
    assert "draw" in api.parse_error(api.post(choice="draw"))["message"]


def test_format_with_tools_allows_call_or_conforming_output(api, can_generate):
    assert can_generate(api, {"calls": [PEEK_A]}, **api.build_format_fields(LINES_SCHEMA))
    assert can_generate(api, {"text": '{"lines": 3}'}, **api.build_format_fields(LINES_SCHEMA))
    assert not can_generate(api, {"text": '{"lines": "three"}'}, **api.build_format_fields(LINES_SCHEMA))
    assert not can_generate(api, {"text": "Three."}, **api.build_format_fields(LINES_SCHEMA))


def test_sampling_values_reach_the_engine(api):
    values = {
        "temperature": 0.3,
        "top_p": 0.9,
        "top_k": 7,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "seed": 5,
    }
    api.render_prompt(**values)
    assert api.engine.requests[-1].sampling.to_dict().items() >= values.items()


@pytest.mark.parametrize("top_p", [0, 1e-60])
def test_sampling_values_that_vllm_rejects_are_clamped(api, top_p):
    api.render_prompt(top_p=top_p, top_k=-1)
    assert api.engine.requests[-1].sampling.to_dict() == {"top_p": 1e-6, "top_k": 0}


def test_unknown_fields_and_hints_change_nothing(api):
    hints = {
        "prompt_cache_key": "k",
        "client_metadata": {"a": [1]},
        "logprobs": False,
        "safeguards": [{"x": 1}],
    }
    nulls = dict.fromkeys(["temperature", "tool_choice", "stop", "n", "reasoning", "thinking", "text"])
    assert api.render_prompt(**hints, **nulls, context_management={"edits": []}) == api.render_prompt()


def test_request_salt_separates_cached_prefixes(api):
    for salt in (None, "a", "a", "b"):
        api.render_prompt(cache_salt=salt)
    plain, first, again, other = (engine_request.cache_salt for engine_request in api.engine.requests[-4:])
    assert first == again
    assert len({plain, first, other}) == 3


def test_earlier_reasoning_gives_one_prompt_on_every_api(chat, responses, messages):
    question, reasoning = chat.build_user_message("Open a"), "A private thought."
    turn = messages.build_tool_call("c1")
    turn["content"][:0] = [
        {"type": "thinking", "thinking": reasoning, "signature": "x"},
        {"type": "text", "text": "Ok."},
    ]
    item = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
    assistant_item = {"role": "assistant", "content": [{"type": "output_text", "text": "Ok."}]}
    for client, replayed in [
        (chat, [chat.build_tool_call("c1") | {"content": "Ok.", "reasoning": reasoning}]),
        (
            chat,
            [
                chat.build_tool_call("c1", arguments='{ "path": "a" }')
                | {"content": "Ok.", "reasoning_content": reasoning}
            ],
        ),
        (responses, [item, assistant_item, responses.build_tool_call("c1")]),
        (messages, [turn]),
    ]:
        assert reasoning in client.render_prompt(
            [question, *replayed, client.build_tool_result("c1", "text")]
        )
    assert len({tuple(engine_request.prompt) for engine_request in chat.engine.requests[-4:]}) == 1


@pytest.mark.parametrize("arguments", ['{"path":', "", "[1]", '{"path":"\\ud800"}', "[" * 2000 + "]" * 2000])
def test_malformed_history_call_is_accepted(api, arguments):
    history = [
        api.build_user_message("Go"),
        api.build_tool_call("c1", "gone", arguments),
        api.build_tool_result("c1", "Error"),
        api.build_user_message("Try again."),
    ]
    assert api.render_prompt(history) == api.render_prompt(history)


def test_history_number_literals_are_preserved(api):
    arguments = '{"n":1.10,"big":123456789012345678901234567890,"far":1e400}'
    body = json.dumps(
        api.build_body(
            [
                api.build_user_message("Go"),
                api.build_tool_call("c1", arguments="ARGUMENTS"),
                api.build_tool_result("c1", "ok"),
            ]
        )
    )
    raw_arguments = arguments if api.path == "/v1/messages" else json.dumps(arguments)
    api.engine.queue_response(text="Done.")
    assert api.http.post(api.path, content=body.replace('"ARGUMENTS"', raw_arguments)).status_code == 200
    assert re.search(r"1\.10.*123456789012345678901234567890.*1e400", api.engine.prompts[-1])


def test_images_in_earlier_messages_become_placeholders(api):
    question, image_message = api.build_user_message("Go"), api.build_user_message([api.build_image_part()])
    for history in (
        [question, api.build_tool_call("c1"), api.build_tool_result("c1", [api.build_image_part()])],
        [question, api.build_tool_call("c1"), api.build_tool_result("c1", "see below"), image_message],
        [image_message, {"role": "assistant", "content": "A cat."}, question],
        [image_message, question],
    ):
        prompt = api.render_prompt(history)
        assert "The image here was left out" in prompt
        assert "UElYRUxT" not in prompt


def test_image_in_last_user_message_is_rejected(api):
    earlier = [
        api.build_user_message("Go"),
        api.build_tool_call("c1"),
        api.build_tool_result("c1", "ok"),
        {"role": "assistant", "content": "Done."},
    ]
    for history in (
        [api.build_user_message([api.build_image_part()])],
        [*earlier, api.build_user_message([api.build_image_part()])],
    ):
        assert "image input is not supported" in api.parse_error(api.post(history))["message"]


@pytest.fixture(scope="module")
def profiled_server():
    profile = ModelProfile(True, True, True, True, temperature_with_tools=0.2)
    with start_server(profile=profile) as server:
        yield server


def test_profile_applies_on_every_api(client_class, create_client, profiled_server):
    api = create_client(client_class, profiled_server, stream=True)
    api.engine.queue_response(text="Let me look.", calls=[PEEK_A])
    result = api.send_request(
        tools=[api.build_tool("peek", {"properties": {"path": {"type": "string", "title": "Hidden"}}})]
    )
    assert (result.text, result.calls) == ("", [PEEK_A])
    assert "Hidden" not in api.engine.prompts[-1]
    assert api.engine.requests[-1].sampling.temperature == 0.2

    api.engine.queue_response(text="Many words that arrive as one delta.")
    assert api.send_request(choice="required").finish_reason == "stop"
    deltas = [
        json.dumps(event["choices"] if "choices" in event else event["delta"])
        for event in api.read_events()
        if "choices" in event or "delta" in event
    ]
    assert sum("Many words that arrive as one delta." in delta for delta in deltas) == 1
