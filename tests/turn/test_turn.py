"""What a turn does in any family."""

import asyncio
import json
import threading

import pytest
from prometheus_client import REGISTRY

from support.server import create_scripted_model
from support.turns import PEEK, TWO_CALLS, build_request, build_tool, get_prompt, run_turn
from surecall.config.catalog import ModelProfile
from surecall.core.errors import (
    InvalidModelOutputError,
    InvalidRequestError,
    PromptTooLongError,
    WorkerDisconnectedError,
)
from surecall.core.events import TextDelta, ToolCallEvent
from surecall.core.request import GrammarFormat, JsonFormat, SamplingParams, Tool, ToolChoice

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
TAG = build_tool("tag", ["ids"], ids=UNIQUE)
OPEN_A = ("peek", {"path": "a"})


def build_json_format(**properties):
    return JsonFormat(json.dumps({"type": "object", "properties": properties, "required": list(properties)}))


def get_repair_count(cause):
    labels = {"gen_ai_request_model": "kimi-k3", "cause": cause}
    return REGISTRY.get_sample_value("surecall_repairs_total", labels) or 0


@pytest.fixture
def model():
    return create_scripted_model()


def test_a_repair_changes_prompt_and_sampling_but_not_usage(model):
    model.engine.queue_response("Hm.", calls=[("tag", {"ids": [7, 8]})])
    clean = run_turn(model, tools=[TAG]).finish.usage
    model.engine.reset()
    model.engine.queue_response("Hm.", calls=[("tag", {"ids": [7, 7]})])
    model.engine.queue_response("Hm.", calls=[("tag", {"ids": [7, 8]})])
    initial_count = get_repair_count("invalid_call")
    response = run_turn(model, tools=[TAG], sampling=SamplingParams(temperature=0, top_k=1, seed=5))
    assert (response.calls, response.finish.usage) == ([("tag", {"ids": [7, 8]})], clean)
    first, second = (engine_request.sampling for engine_request in model.engine.requests)
    assert (first.temperature, first.seed) == (0, 5)
    assert second.temperature > 0 and second.top_k is None and second.seed != 5
    assert "'uniqueItems'" in model.engine.prompts[1]
    assert get_repair_count("invalid_call") == initial_count + 1


def test_exhausted_repairs_raise_an_error_with_tool_and_keyword(model):
    model.engine.queue_response(calls=[("tag", {"ids": [7, 7]})])
    with pytest.raises(InvalidModelOutputError, match=r"'tag'.*'uniqueItems'"):
        run_turn(model, tools=[TAG])
    assert len(model.engine.requests) == 4


@pytest.mark.parametrize(
    "output",
    [
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="draw" index="1"<|sep|>',
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="peek" index="1"<|sep|>'
        "<|close|>call<|sep|>",
        "<|close|>response<|end_of_msg|>",
        "<|sep|>",
    ],
)
def test_an_engine_that_ignores_the_grammar_leaks_nothing(model, output):
    model.engine.enforce_grammar = False
    model.engine.queue_script(
        f"<|open|>think<|sep|><|close|>think<|sep|><|open|>response<|sep|>Done.{output}"
    )
    model.engine.queue_response(text="Done.", calls=[OPEN_A])
    initial_count = get_repair_count("malformed") + get_repair_count("invalid_call")
    assert run_turn(model).message == ("", "Done.", [OPEN_A])
    assert get_repair_count("malformed") + get_repair_count("invalid_call") == initial_count + 1


def test_repeated_calls_are_all_delivered(model):
    calls = [OPEN_A] * 4 + [TWO_CALLS[0], OPEN_A]
    model.engine.queue_response(calls=calls)
    response = run_turn(model, max_tokens=2000)
    assert (response.calls, response.finish.reason) == (calls, "calls")


@pytest.mark.parametrize("deduplicates", [False, True])
def test_32_consecutive_identical_calls_end_the_turn_as_length(deduplicates):
    model = create_scripted_model("hermes", profile=ModelProfile(deduplicate_calls=deduplicates))
    model.engine.queue_response(calls=[OPEN_A] * 31 + [TWO_CALLS[0], OPEN_A])
    assert run_turn(model, max_tokens=9000).finish.reason == "calls"
    model.engine.queue_response(calls=[OPEN_A] * 40)
    response = run_turn(model, max_tokens=9000)
    assert (response.calls, response.finish.reason) == ([OPEN_A] * (1 if deduplicates else 32), "length")
    assert model.engine.running == 0


def test_deduplication_ignores_key_order_and_delivers_later_calls():
    model = create_scripted_model(profile=ModelProfile(deduplicate_calls=True))
    reordered = ("weather", {"days": 2, "city": "Oslo"})
    distinct = [("clock", {"opts": {"a": 1}}), ("clock", {"opts": {"a": True}})]
    model.engine.queue_response(calls=[TWO_CALLS[0], *[reordered] * 5, *distinct])
    response = run_turn(model, max_tokens=2000)
    assert (response.calls, response.finish.reason) == ([TWO_CALLS[0], *distinct], "calls")


def test_twenty_numbered_calls_are_all_delivered(model):
    calls = [("peek", {"path": str(number)}) for number in range(20)]
    model.engine.queue_response(calls=calls)
    assert run_turn(model, max_tokens=2000).calls == calls


@pytest.mark.parametrize(("stop", "text"), [("two th", "one "), ("one", ""), ("three!", "one two three")])
def test_a_stop_string_cuts_visible_text_only(model, stop, text):
    model.engine.queue_response("one two three", "one two three", [("peek", {"path": "one two three"})])
    response = run_turn(model, stop=(stop, "never"))
    stopped = text != "one two three"
    assert (response.reasoning, response.text, bool(response.calls)) == ("one two three", text, not stopped)
    assert response.finish.stop_sequence == (stop if stopped else None)


def test_structured_output_streams_if_exact_and_is_otherwise_buffered(model):
    model.engine.queue_response(text='{"n": "one two three"}')
    assert len(run_turn(model, output_format=build_json_format(n={"type": "string"})).events) > 4
    model.engine.queue_response(text='{"ids": [7, 7]}')
    model.engine.queue_response(text='{"ids": [7, 8]}')
    assert run_turn(model, output_format=build_json_format(ids=UNIQUE)).events[:-1] == [
        TextDelta('{"ids": [7, 8]}')
    ]
    assert run_turn(model, output_format=build_json_format(ids=UNIQUE), max_tokens=12).text == ""


def test_structured_output_resumes_after_a_worker_disconnect(model):
    model.engine.queue_response(text='{"n": "one two three"}')
    for tokens in range(1, 20):
        model.engine.disconnect_after.append(tokens)
        assert (
            run_turn(model, output_format=build_json_format(n={"type": "string"})).text
            == '{"n": "one two three"}'
        )


def test_repeated_disconnects_end_the_turn_with_an_error(model):
    model.engine.queue_response(text="one two three four five six seven")
    model.engine.disconnect_after += [1] * 9
    with pytest.raises(WorkerDisconnectedError):
        run_turn(model)


def test_max_tokens_is_clamped_to_max_model_len():
    size = len(get_prompt(create_scripted_model()))
    model = create_scripted_model(max_model_len=size + 9)
    model.engine.queue_response(text="one two three four five six seven")
    finish = run_turn(model, max_tokens=10**9).finish
    assert (finish.reason, finish.usage.completion) == ("length", 9)
    with pytest.raises(PromptTooLongError, match=f"{size} tokens > {size - 1} maximum"):
        run_turn(create_scripted_model(max_model_len=size))


def test_closing_the_events_frees_the_generation_and_keeps_the_usage(model):
    async def close_after_first_event():
        turn = await model.prepare_turn(build_request())
        events = turn.generate_events()
        await anext(events)
        running = model.engine.running
        await events.aclose()
        return running, turn.get_usage().completion

    model.engine.queue_response("one two three")
    assert (asyncio.run(close_after_first_event()), model.engine.running) == ((1, 1), 0)


def test_1900_tools_are_accepted_and_1901_rejected(model):
    tools = [build_tool(f"tool_{number}", ["path"], path="string") for number in range(1901)]
    calls = [("tool_777", {"path": "a"}), ("tool_77", {"path": "a"})]
    model.engine.queue_response(calls=calls)
    assert run_turn(model, tools=tools[:1900]).calls == calls
    with pytest.raises(InvalidRequestError, match="at most 1,900 tools"):
        run_turn(model, tools=tools)
    assert (
        run_turn(model, tools=tools, tool_choice=ToolChoice("required", ("tool_777",))).calls[0] == calls[0]
    )


def test_compiling_a_requests_tools_has_a_deadline(model, monkeypatch):
    monkeypatch.setattr("surecall.dialects.state_machine.COMPILE_TIMEOUT_SECONDS", 0)
    with pytest.raises(InvalidRequestError, match="to compile"):
        run_turn(model, tools=[build_tool("never_compiled_before")])


def test_the_advisory_profile_lets_a_forced_choice_end_as_text():
    model = create_scripted_model(profile=ModelProfile(advisory_tool_choice=True))
    model.engine.queue_response(text="Hello.")
    response = run_turn(model, tool_choice=ToolChoice("required", ("peek",)))
    assert (response.text, response.finish.reason) == ("Hello.", "stop")


def test_text_profiles_drop_or_buffer_text():
    calls_only, buffered = (
        create_scripted_model(profile=ModelProfile(**{key: True}))
        for key in ("calls_without_text", "buffered_text")
    )
    for model in (calls_only, buffered):
        model.engine.queue_response(text="one two", calls=[OPEN_A])
        model.engine.queue_response(text="one two")
    call = ToolCallEvent("peek", '{"path":"a"}')
    assert [run_turn(calls_only).events[:-1], run_turn(calls_only).text] == [[call], "one two"]
    assert run_turn(buffered).events[:-1] == [call, TextDelta("one two")]
    assert run_turn(buffered, tools=[]).events[:-1] == [TextDelta("one"), TextDelta(" two")]


def test_temperature_precedence_is_request_then_profile_then_model_config():
    model = create_scripted_model(
        profile=ModelProfile(temperature_with_tools=0.2), sampling=SamplingParams(temperature=0.9)
    )
    run_turn(model, sampling=SamplingParams(temperature=0.5)), run_turn(model), run_turn(model, tools=[])
    assert [engine_request.sampling.temperature for engine_request in model.engine.requests] == [
        0.5,
        0.2,
        0.9,
    ]


def test_the_reduced_schema_is_shown_and_the_full_one_enforced():
    model = create_scripted_model(profile=ModelProfile(reduced_schema=True))
    model.engine.queue_response(calls=[("tag", {"ids": [7, 7]})])
    with pytest.raises(InvalidModelOutputError):
        run_turn(model, tools=[PEEK, TAG])
    assert "uniqueItems" not in model.engine.prompts[0]


def test_long_stop_strings_are_found_across_tokens(model):
    stops = tuple(f"{number:02} " + "stop " * 200 for number in range(64))
    model.engine.queue_response(text=f"a {stops[3][:-2]} b {stops[7]}c")
    response = run_turn(model, stop=stops, max_tokens=2000)
    assert (response.text, response.finish.stop_sequence) == (f"a {stops[3][:-2]} b ", stops[7])


def test_a_huge_exponent_from_an_unconstrained_engine_is_delivered():
    model = create_scripted_model("hermes")
    model.engine.enforce_grammar = False
    model.engine.queue_response(calls=[("scale", '{"by": 1e-99999999999999999999}')])
    response = run_turn(model, tools=[build_tool("scale", by="number")])
    assert response.events[0] == ToolCallEvent("scale", '{"by":1e-99999999999999999999}')


@pytest.mark.parametrize("text", ['{"name": "Bob", "age": 3}', '{"name": "peeker", "age": 3}'])
def test_llama_distinguishes_structured_output_from_a_call(text):
    model = create_scripted_model("llama-3")
    person = build_json_format(name={"type": "string"}, age={"type": "integer"})
    model.engine.queue_response(text=text)
    assert run_turn(model, output_format=person).message == ("", text, [])
    model.engine.queue_response(calls=[OPEN_A])
    assert run_turn(model, output_format=person).message == ("", "", [OPEN_A])


@pytest.mark.parametrize("regex", ["(.{0,50}[a-m].{20}){50}", r"(\w{1,100}\s?){1,500}"])
def test_a_regex_over_the_lexer_budget_is_rejected(model, regex):
    with pytest.raises(InvalidRequestError, match="too ambiguous"):
        get_prompt(model, output_format=GrammarFormat("regex", regex))
    custom = Tool.from_function({"name": "write"}, GrammarFormat("regex", regex))
    assert (
        not asyncio.run(model.prepare_turn(build_request(tools=[custom])))
        .prepared.state_machine.compiled_tools["write"]
        .is_exact
    )


def test_a_large_but_plain_regex_is_served(model):
    model.engine.queue_response(text="two words .")
    assert run_turn(model, output_format=GrammarFormat("regex", r"(\w+\s){1,300}\.")).text == "two words ."


@pytest.mark.parametrize("method", ["prepare_turn", "count_tokens"])
def test_a_prompt_is_rendered_off_the_event_loop(model, method, monkeypatch):
    renderer, threads = type(model.chat_format.renderer), []
    render = renderer.render_prompt
    monkeypatch.setattr(
        renderer,
        "render_prompt",
        lambda *arguments: threads.append(threading.get_ident()) or render(*arguments),
    )
    asyncio.run(getattr(model, method)(build_request()))
    assert threads and threading.get_ident() not in threads


def test_gbnf_with_recursive_whitespace_is_served(model):
    gbnf = r"""root ::= v
v ::= "[" ws (v ("," ws v)*)? "]" ws | s
s ::= "\"" ([^"\\] | "\\" ["n])* "\"" ws
ws ::= ([ \t\n] ws)?"""
    model.engine.queue_response(text='["a", []]')
    assert run_turn(model, output_format=GrammarFormat("lark", gbnf)).text == '["a", []]'


def test_no_call_follows_prefilled_structured_output():
    model = create_scripted_model("hermes")
    model.engine.queue_response(text='{"lines": 3}', calls=[OPEN_A])
    response = run_turn(
        model, prefill='{"lines":', output_format=build_json_format(lines={"type": "integer"})
    )
    assert (response.text.strip(), response.calls, len(model.engine.requests)) == ("3}", [], 1)
