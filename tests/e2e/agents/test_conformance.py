"""llm-comply fails exactly the tests for which docs/api.md gives a reason."""

import json
import subprocess
import sys

import pytest

from support.clients import read_table_rows, start_recording_server

TEST_COUNTS = {"openai-chat": 9, "open-responses": 13, "anthropic": 9}
"""The number of llm-comply tests for each format."""
REASONING_MODEL_ID = "gpt-5-claude-4"
"""llm-comply skips its tests of reasoning unless the model's name looks like these."""


@pytest.fixture
def server():
    with start_recording_server(aliases=(REASONING_MODEL_ID,)) as server:
        yield server


def run_conformance_suite(server, name, reasoning):
    """The names of the failed tests, with their errors."""

    def build_response(prompt):
        if 'type="tool-declare"' in prompt:
            return {"reasoning": reasoning, "calls": [("get_weather", {"location": "San Francisco, CA"})]}
        return {"reasoning": reasoning, "text": "Hello, Alice."}

    server.set_response(build_response)
    options = ["--base-url", f"{server.url}/v1", "--api-key", server.key, "--model", REASONING_MODEL_ID]
    command = [sys.executable, "-m", "llm_comply.cli", "run", "--json", "--format", name, *options]
    report = subprocess.run(command, capture_output=True, text=True, env={}, timeout=120)
    assert report.stdout, report.stderr
    results = json.loads(report.stdout)["results"]
    assert sum(result["status"] != "skipped" for result in results) == TEST_COUNTS[name]
    return {result["name"]: result["errors"] for result in results if result["status"] == "failed"}


@pytest.mark.parametrize("name", TEST_COUNTS)
def test_every_failure_is_documented(server, name):
    documented = {
        test
        for formats, tests, _ in read_table_rows("Conformance", "api.md")
        if formats in (name, "all three")
        for test in tests.split(", ")
    }

    failures = run_conformance_suite(server, name, reasoning="A greeting will do.")

    assert set(failures) == documented, failures


def test_responses_streams_pass_without_reasoning_events(server):
    assert not {"Streaming Response", "Streaming Usage"} & set(
        run_conformance_suite(server, "open-responses", reasoning="")
    )
