"""Structured output and stored responses in the frameworks, configured as in docs/clients.md."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from support.clients import PATHS, find_code_block

QUESTION = "How warm is Paris?"
FORECAST = {"city": "Paris", "degrees": 18, "warning": None}


class Forecast(BaseModel):
    city: str
    degrees: int
    warning: str | None


@pytest.fixture
def create_model_and_tool(server, run_snippets):
    """The model of a framework, and the tool that the scripted model calls first."""
    server.engine.queue_response("I need the tool.", calls=[("get_weather", {"city": "Paris"})])

    def create_model_and_tool(library, api):
        names = run_snippets(find_code_block(library, api))
        return names["model"], names["get_weather"]

    return create_model_and_tool


def run_agent(model, tool, output_type=None, **options):
    from agents import Agent, RunConfig, Runner, function_tool

    agent = Agent(name="Forecaster", model=model, tools=[function_tool(tool)], output_type=output_type)
    return asyncio.run(Runner.run(agent, QUESTION, run_config=RunConfig(tracing_disabled=True), **options))


@pytest.mark.parametrize("api", ["Chat", "Responses"])
def test_agents_sdk_returns_structured_output_after_tool_call(server, create_model_and_tool, api):
    server.engine.queue_response(text=json.dumps(FORECAST))

    result = run_agent(*create_model_and_tool("OpenAI Agents SDK", api), Forecast)

    assert result.final_output == Forecast(**FORECAST)
    assert [turn.prepared.state_machine.output_constraint.is_exact for turn in server.turns] == [True, True]


def test_agents_sdk_continues_a_stored_response(server, create_model_and_tool):
    server.engine.queue_response(text="It is mild.")

    result = run_agent(
        *create_model_and_tool("OpenAI Agents SDK", "Responses"), auto_previous_response_id=True
    )

    assert result.final_output == "It is mild."
    assert [item["type"] for item in json.loads(server.requests[1][1])["input"]] == ["function_call_output"]
    first, second = server.turns
    assert second.get_usage().cached == first.prompt_tokens + first.get_usage().completion


@pytest.mark.parametrize("api", PATHS)
def test_pydantic_ai_returns_structured_output_after_tool_call(server, create_model_and_tool, api):
    from pydantic_ai import Agent

    model, tool = create_model_and_tool("pydantic-ai", api)
    server.engine.queue_response(calls=[("final_result", FORECAST)])

    result = asyncio.run(Agent(model, tools=[tool], output_type=Forecast).run(QUESTION))

    assert result.output == Forecast(**FORECAST)
    assert [turn.prepared.state_machine.required for turn in server.turns] == [True, True]
    assert result.usage.input_tokens == sum(len(request.prompt) for request in server.engine.requests)


@pytest.mark.parametrize("api", PATHS)
def test_langchain_returns_structured_output_after_tool_call(server, create_model_and_tool, api):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy

    model, tool = create_model_and_tool("LangChain", api)
    server.engine.queue_response(text=json.dumps(FORECAST))

    agent = create_agent(model, tools=[tool], response_format=ProviderStrategy(Forecast))
    state = agent.invoke({"messages": [QUESTION]})

    assert state["structured_response"] == Forecast(**FORECAST)
    assert [turn.prepared.state_machine.output_constraint.is_exact for turn in server.turns] == [True, True]
