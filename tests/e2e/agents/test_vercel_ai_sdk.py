"""Vercel's AI SDK runs the example of docs/clients.md. By default it sends earlier output as references."""

import json

import pytest

from support.clients import PATHS, read_code_blocks


@pytest.mark.parametrize("function_name", ["generateText", "streamText"])
def test_a_tool_loop_finishes_with_default_settings(workspace, function_name):
    (script,) = read_code_blocks("Vercel AI SDK")
    (workspace.project / "node_modules").symlink_to(workspace.node_modules)
    (workspace.project / "loop.mjs").write_text(
        workspace.server.substitute_url(script).replace("generateText", function_name)
    )
    engine = workspace.server.engine
    for city in ("Paris", "Oslo"):
        engine.queue_response(
            reasoning=f"Check {city}.", text="One moment.", calls=[("get_weather", {"city": city})]
        )
    engine.queue_response(text="Both are sunny.")

    assert "Both are sunny." in workspace.run_script("node loop.mjs")

    assert [path for path, _ in workspace.server.requests] == [PATHS["Responses"]] * 3
    last_input = json.loads(workspace.server.requests[-1][1])["input"]
    assert "item_reference" in [item.get("type") for item in last_input]
    for index in (1, 2):
        previous_tokens = engine.requests[index - 1].prompt + engine.outputs[index - 1]
        assert engine.requests[index].prompt[: len(previous_tokens)] == previous_tokens
    assert "Sunny in Oslo" in engine.prompts[-1]
