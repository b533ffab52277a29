"""`surecall bench simulated --traces`, against fake servers and once against vLLM."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
from typer.testing import CliRunner

from surecall.bench.replay import benchmark
from surecall.bench.replay.devices import MODELS
from surecall.bench.replay.servers import TargetServer, parse_target_configs
from surecall.bench.replay.traces import BUILT_IN_TRACE
from surecall.bench.simulator.control import SimulatorStats
from surecall.cli import app
from surecall.core.errors import SetupError

RECORDS = [json.loads(line) for line in BUILT_IN_TRACE.read_text().splitlines()]
RECORDED_MESSAGES = {record["messages"][1]["content"]: record["messages"] for record in RECORDS}


class FakeChatHandler(BaseHTTPRequestHandler):
    """Responds with the recorded message, as 12 tokens in 4 steps. The target's name selects a defect."""

    def do_GET(self):
        self.send_json({"data": [{"id": "fake"}]})

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        target = self.server.target
        message = RECORDED_MESSAGES[messages[1]["content"]][len(messages)]
        if target.config.name.endswith("mismatch"):
            message = message | {"content": "Something else."}
        with self.server.lock:
            target.control.write_stats(
                SimulatorStats(request_steps=target.control.read_stats().request_steps + 4)
            )
        usage = {
            "prompt_tokens": 100,
            "completion_tokens": 12,
            "prompt_tokens_details": {"cached_tokens": 75},
        }
        status = 500 if target.config.name.endswith("error") else 200
        self.send_json({"choices": [{"message": message}], "usage": usage}, status)

    def send_json(self, document, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *arguments):
        pass


class FakeTargetServer(TargetServer):
    http_server = None

    def start_engine(self, flags):
        self.log_path.touch()
        if self.config.name.endswith("crash"):
            self._start_process([sys.executable, "-c", "raise SystemExit('out of memory')"], [])
            return
        self.http_server = ThreadingHTTPServer(("127.0.0.1", 0), FakeChatHandler)
        self.http_server.target, self.http_server.lock = self, threading.Lock()
        threading.Thread(target=self.http_server.serve_forever, args=[0.01], daemon=True).start()

    async def wait_until_ready(self):
        if not self.http_server:
            return await super().wait_until_ready()
        return f"http://127.0.0.1:{self.http_server.server_port}/v1"

    def stop_processes(self):
        super().stop_processes()
        if self.http_server:
            self.http_server.shutdown()
            self.http_server.server_close()


@pytest.fixture
def fake_servers(monkeypatch):
    monkeypatch.setattr(benchmark, "TargetServer", FakeTargetServer)
    monkeypatch.setattr(benchmark, "get_vllm_version", lambda: "fake")


def run_replay(directory, *arguments):
    outputs = ["--json", directory / "report.json", "--html", directory / "report.html"]
    command = ["bench", "simulated", "--parts", "traces", "--tool-latency", "0", *outputs, *arguments]
    result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    return result, json.loads((directory / "report.json").read_text())


@pytest.mark.parametrize("server_count", ["1", "2"])
def test_report_has_a_row_per_case_and_target(fake_servers, tmp_path, server_count):
    options = ["--concurrency", "1,3", "--conversations", "1,4", "--turns", "2", "--servers", server_count]
    result, report = run_replay(tmp_path, "--targets", "surecall,surecall-b", *options)
    assert (result.exit_code, report["failures"]) == (0, [])
    assert report["tokens_per_step"] == {"surecall": 3, "surecall-b": 3}
    rows = report["rows"]
    assert [(row["concurrency"], row["target"], row["right"], row["cached"]) for row in rows] == [
        (concurrency, target, {"count": turn_count, "of": turn_count}, 0.75)
        for concurrency, turn_count in [(1, 2), (3, 8)]
        for target in ["surecall", "surecall-b"]
    ]
    first, second = (row["replay"] for row in rows[:2])
    assert first["total_ratio"] is None
    assert second["total_ratio"] == pytest.approx(second["total_seconds"] / first["total_seconds"])
    assert second["mean_turn_ratio"] == pytest.approx(second["mean_turn_ms"] / first["mean_turn_ms"])
    assert "Tokens/step" in result.stdout and "Tokens/step" in (tmp_path / "report.html").read_text()


def test_failed_targets_are_reported_and_the_others_measured(fake_servers, tmp_path):
    targets = "surecall-crash,surecall-error,surecall,surecall-mismatch"
    options = [
        "--concurrency",
        "2",
        "--conversations",
        "2",
        "--turns",
        "1",
        "--log-directory",
        tmp_path / "logs",
    ]
    result, report = run_replay(tmp_path, "--targets", targets, *options)
    assert result.exit_code == 1
    assert {row["target"]: row["right"]["count"] for row in report["rows"]} == {
        "surecall": 2,
        "surecall-mismatch": 0,
    }
    failures = "\n".join(report["failures"])
    assert "surecall-crash was dropped: it exited with status 1" in failures
    assert "surecall-error was dropped: every request failed (status 500" in failures
    assert "2 responses of surecall-mismatch in built_in differ from the recording" in failures
    assert "out of memory" in (tmp_path / "logs" / "surecall-crash.log").read_text()


def test_target_name_selects_flags_and_user_flags_come_last():
    target_flags = ["vllm-best-b=--seed '1 2'", "surecall=--jump-forward off -- --seed 3"]
    configs = parse_target_configs("surecall,vllm,vllm-suffix,vllm-best-b", target_flags, ["--peer"])
    surecall, default, suffix, best = (config.build_flags(["--engine"], ["--offload"]) for config in configs)
    assert surecall == ["--jump-forward", "off", "--", "--engine", "--seed", "3"]
    assert best[-5:] == ["--offload", "--engine", "--peer", "--seed", "1 2"]
    assert ["--speculative-config" in flags for flags in (default, suffix, best)] == [False, True, True]
    assert "--offload" not in default + suffix


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--targets", "sglang"], "--targets takes"),
        (["--target-flags", "vllm-x=--seed 1"], "'vllm-x' is not in --targets"),
        (["--engine-flags", "'"], "Cannot split --engine-flags"),
        (["--conversations", "1,2"], "one per --concurrency level"),
        (["--gpu", "huge"], "--gpu takes one of tiny"),
        (["--gpu", "tiny", "--parts", "short"], "--gpu runs only"),
        (["--traces", BUILT_IN_TRACE, "--json", BUILT_IN_TRACE], "named twice"),
    ],
)
def test_invalid_options_are_rejected_before_any_server_starts(fake_servers, tmp_path, arguments, message):
    with pytest.raises(SetupError, match=message):
        run_replay(tmp_path, *arguments)


@pytest.mark.skipif(not find_spec("transformers"), reason="the reference sizes come from transformers")
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_model_weight_size_matches_transformers(model):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        hf_model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model.config, vocab_size=163_840))
    assert model.weight_gib == pytest.approx(2 * hf_model.num_parameters() / 2**30, abs=0.1)


@pytest.mark.vllm
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_surecall_over_vllm_reproduces_the_built_in_trace(tmp_path):
    result, report = run_replay(tmp_path, "--targets", "surecall", "--concurrency", "9")
    assert (result.exit_code, report["failures"]) == (0, [])
    assert report["tokens_per_step"]["surecall"] > 1
