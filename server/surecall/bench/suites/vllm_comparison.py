"""Surecall against stock vLLM, each on its own simulated GPU, with the same scripts."""

import random
import shlex
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from surecall.bench import runner
from surecall.bench.results import Results
from surecall.bench.simulator import checkpoints
from surecall.bench.simulator.control import SimulatedGpu, SimulatorSettings
from surecall.bench.simulator.servers import (
    probe_jump_forward,
    start_frontend,
    start_simulated_worker,
    start_stock_vllm,
)
from surecall.bench.targets import Target
from surecall.bench.workloads import AgentWorkload, Example, SingleTurnWorkload, Workload, generate_text
from surecall.config.checkpoint import Checkpoint
from surecall.core.errors import SetupError
from surecall.dialects.detection import ChatFormat
from surecall.worker.launcher import get_vllm_version
from surecall_models.registry import load_chat_format

MAX_MODEL_LEN = 262_144
REASONING_TOKENS = {"short": 15, "none": 0, "long": 240}
AGENT_PARTS = ("agent-k3", "agent-jinja")
PARTS = (*REASONING_TOKENS, *AGENT_PARTS)
K3_FLAGS = ("--tokenizer-mode", "kimi_k3", "--tool-call-parser", "kimi_k3", "--reasoning-parser", "kimi_k3")
QWEN_FLAGS = ("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
SETTINGS = {"temperature": 0, "max_tokens": 2048}
NO_THINKING = {"chat_template_kwargs": {"thinking": False}}


@dataclass
class ServerPair:
    """Two running servers."""

    chat_format: ChatFormat
    gpus: Sequence[SimulatedGpu]
    targets: Sequence[Target]
    tags: dict[tuple[int, ...], str] = field(default_factory=dict)

    def register_script(self, reasoning_tokens: int, examples: Sequence[Example]) -> str:
        tokenizer = self.chat_format.tokenizer
        words = generate_text(2 * reasoning_tokens, random.Random(0)).replace("\n", " ")
        reasoning = tokenizer.decode_text(tokenizer.encode(words)[:reasoning_tokens])
        script = tuple(checkpoints.render_script(self.chat_format, reasoning, examples))
        if script not in self.tags:
            [self.tags[script]] = {gpu.add_script(script) for gpu in self.gpus}
        return self.tags[script]


@dataclass(frozen=True, kw_only=True)
class VllmComparison:
    parts: Sequence[str]
    tool_sets: Sequence[Sequence[Example]]
    sweep: runner.Sweep
    history_tokens: int
    tokenizer: str | None
    template: Path | None
    baseline_flags: Sequence[str]

    def run_parts(self, results: Results, directory: Path) -> None:
        results.notes += self._build_notes()
        k3 = checkpoints.create_k3_checkpoint(directory / "k3", self.tokenizer, MAX_MODEL_LEN)
        if parts := [part for part in self.parts if part != "agent-jinja"]:
            baseline = checkpoints.convert_checkpoint(k3, directory / "k3-stock")
            with self._start_servers(results, directory / "rust", k3, baseline, rust=True) as servers:
                runner.run_benchmark(
                    results, servers.targets, [self._build_workload(part, servers) for part in parts]
                )
        if "agent-jinja" in self.parts:
            jinja = checkpoints.create_jinja_checkpoint(directory / "jinja", k3, self.template)
            with self._start_servers(results, directory / "python", jinja, jinja, rust=False) as servers:
                runner.run_benchmark(results, servers.targets, [self._build_workload("agent-jinja", servers)])
        ratios = (ratio for row in results.build_rows() for ratio in (row.identical, row.correct))
        if any(ratio.count < ratio.total for ratio in ratios):
            results.errors.append(
                "Some responses differ from their script, so those rows compare unequal work."
            )

    def _build_notes(self) -> list[str]:
        version = get_vllm_version()
        if self.template and not self.template.is_file():
            raise SetupError(f"There is no template file {self.template}.")
        settings = SimulatorSettings()
        tokenizer = checkpoints.describe_vocabulary(self.tokenizer)
        return [
            f"The GPU is simulated: a step takes {settings.step_ms:g} ms, and {settings.token_ms:g} ms "
            f"for each token in it. The rest of vLLM {version} is real.",
            f"The vocabulary is {tokenizer}. A request offers {len(self.tool_sets[0])} tools, which "
            "a warm-up has left in both servers' caches.",
        ]

    def _build_workload(self, part: str, servers: ServerPair) -> tuple[Workload, runner.Sweep]:
        sweep, reasoning_tokens = self.sweep, REASONING_TOKENS.get(part, REASONING_TOKENS["short"])
        register_script = partial(servers.register_script, reasoning_tokens)
        if part in AGENT_PARTS:
            name = f"{'K3' if part == 'agent-k3' else 'Jinja'} agent from {self.history_tokens:,} tokens"
            sweep = replace(sweep, concurrency=(1,), requests_per_client=2 * sweep.requests_per_client)
            return AgentWorkload(
                name, self.tool_sets, 1, SETTINGS, register_script, self.history_tokens
            ), sweep
        if part == "long":
            sweep = replace(sweep, requests_per_client=max(1, sweep.requests_per_client // 4))
        # A single client sends more requests, so that its median covers enough different calls.
        sweep = replace(sweep, min_requests_per_round=3 * sweep.requests_per_client)
        name = (
            f"K3 call after {reasoning_tokens} tokens of reasoning"
            if reasoning_tokens
            else "K3 call with thinking off"
        )
        settings = SETTINGS if reasoning_tokens else SETTINGS | NO_THINKING
        return SingleTurnWorkload(name, self.tool_sets, 1, settings, register_script), sweep

    @contextmanager
    def _start_servers(
        self,
        results: Results,
        directory: Path,
        candidate_checkpoint: Checkpoint,
        baseline_checkpoint: Checkpoint,
        *,
        rust: bool,
    ) -> Iterator[ServerPair]:
        frontend_name = "Rust" if rust else "Python"
        flags = ["--enable-auto-tool-choice", *(K3_FLAGS if rust else QWEN_FLAGS), *self.baseline_flags]
        chat_format = load_chat_format(candidate_checkpoint)
        gpus = (
            SimulatedGpu(directory / "surecall", candidate_checkpoint),
            SimulatedGpu(directory / "stock", baseline_checkpoint),
        )
        print(
            f"Starting Surecall, and vLLM with its {frontend_name} frontend. It takes a minute.",
            file=sys.stderr,
        )
        with ExitStack() as stack:
            with ThreadPoolExecutor() as executor:
                server_contexts = start_simulated_worker(gpus[0]), start_stock_vllm(gpus[1], flags, rust=rust)
                worker, baseline = executor.map(stack.enter_context, server_contexts)
            frontend = stack.enter_context(
                start_frontend(candidate_checkpoint.source, directory, "--worker", worker.url)
            )
            if not probe_jump_forward(worker):
                results.errors.append("Jump-forward is disabled in Surecall's worker.")
            tokenizer_note = (
                ", reading the vocabulary as a tokenizer.json"
                if rust
                else f", with the template {(self.template or checkpoints.BUILT_IN_TEMPLATE).name}"
            )
            results.notes.append(
                f"vLLM {frontend_name} is `vllm serve --enable-prompt-tokens-details {shlex.join(flags)}` "
                f"on its {frontend_name} frontend{tokenizer_note}. Its other settings, "
                "and all of Surecall's, are the defaults."
            )
            urls = {
                "Surecall" if rust else "Surecall Jinja": frontend.url,
                f"vLLM {frontend_name}": baseline.url,
            }
            yield ServerPair(chat_format, gpus, [Target(name, f"{url}/v1") for name, url in urls.items()])
