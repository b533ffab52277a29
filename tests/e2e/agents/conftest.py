import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from support.clients import start_recording_server

NODE_MODULES = Path(__file__).parents[3] / ".tools" / "agents" / "node_modules"
PROGRAMS = {
    "codex": "@openai/codex/bin/codex.js",
    "claude": "@anthropic-ai/claude-code-linux-*/claude",
    "opencode": "opencode-linux-*/bin/opencode",
}
NO_TELEMETRY = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
}


@pytest.fixture(scope="session", autouse=True)
def require_network_isolation():
    if not os.environ.get("SURECALL_TEST_AGENTS"):
        pytest.skip("run tests/e2e/agents/run")
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "the agents require a network namespace with only the loopback interface"


class AgentWorkspace:
    """An empty home, an empty project, and none of the caller's environment."""

    def __init__(self, directory, server):
        self.server, self.node_modules = server, NODE_MODULES
        self.home, self.project, programs = directory / "home", directory / "project", directory / "bin"
        for path in (self.home, self.project, programs):
            path.mkdir()
        for name, pattern in PROGRAMS.items():
            (programs / name).symlink_to(sorted(NODE_MODULES.glob(pattern))[0])
        (programs / "node").symlink_to(shutil.which("node"))
        self.environment = NO_TELEMETRY | {
            "HOME": str(self.home),
            "PATH": f"{programs}:/usr/bin:/bin",
            "SURECALL_API_KEY": server.key,
        }
        self.log = directory / "log"
        self.run_script("git init --quiet")

    def write_config(self, path, text):
        (file := self.home / path).parent.mkdir(parents=True)
        file.write_text(self.server.substitute_url(text))

    def run_script(self, script):
        """The output of a script that must succeed. Its process group is killed afterwards."""
        with self.log.open("w") as log:
            process = subprocess.Popen(
                ["sh", "-ec", self.server.substitute_url(script)],
                cwd=self.project,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        with suppress(subprocess.TimeoutExpired):
            process.wait(180)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == 0, self.log.read_text()
        return self.log.read_text()


@pytest.fixture
def workspace(tmp_path):
    with start_recording_server() as server:
        yield AgentWorkspace(tmp_path, server)
