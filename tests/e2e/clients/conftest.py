import gc
import os

import pytest

from support.clients import read_code_blocks, start_recording_server


@pytest.fixture(scope="module")
def recording_server():
    with start_recording_server() as server:
        yield server
    # A framework's unclosed client closes itself when collected, in whichever event loop is then running.
    gc.collect()


@pytest.fixture
def server(recording_server):
    recording_server.reset()
    return recording_server


@pytest.fixture
def run_snippets(server, monkeypatch):
    """Runs snippets after the shared preamble of docs/clients.md, and returns the names that they define."""
    # A developer's own settings could send keys or traces to another host.
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SURECALL_API_KEY", server.key)

    def run_snippets(*snippets):
        names = {"__name__": "example"}
        exec(server.substitute_url("\n".join([*read_code_blocks("Python"), *snippets])), names)
        return names

    return run_snippets
