"""Starts the targets, and replays every case on one target at a time."""

import asyncio
import shlex
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from pathlib import Path
from time import perf_counter, process_time

import aiohttp
import msgspec
import uvloop

from surecall.bench.client import open_session, probe_target
from surecall.bench.replay.agents import AgentPool
from surecall.bench.replay.cases import CaseBuilder, ReplayCase
from surecall.bench.replay.devices import Device
from surecall.bench.replay.servers import TargetConfig, TargetServer
from surecall.bench.replay.traces import Trace
from surecall.bench.replay.turns import TurnBuilder
from surecall.bench.results import Batch, BenchmarkCase, Results
from surecall.bench.simulator import checkpoints
from surecall.bench.simulator.control import SimulatedGpu
from surecall.bench.simulator.servers import read_log_tail
from surecall.bench.targets import Target
from surecall.bench.workloads import Example
from surecall.config.checkpoint import Checkpoint
from surecall.core.errors import SetupError
from surecall.worker.launcher import get_vllm_version
from surecall_models.registry import load_chat_format

MAX_SINGLE_AGENT_LATENCY_SECONDS = 0.05
"""A single agent's tool time overlaps with nothing, so a longer latency would only lengthen the run."""
BACKGROUND_RAMP_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    device: Device
    targets: Sequence[TargetConfig]
    traces: Sequence[Trace]
    concurrency: Sequence[int]
    tokenizer: str | None = None
    first_token_history: int | None = None
    """The history length of the first-token cases in tokens, or None to omit them."""
    first_token_tools: Sequence[Example] = ()
    warm_up_count: int | None = None
    max_conversation_counts: Sequence[int] | None = None
    max_turn_count: int | None = None
    tool_latency_seconds: float = 1
    max_model_len: int = 131_072
    engine_flags: Sequence[str] = ()
    max_server_count: int | None = None
    timeout_seconds: float = 600
    log_directory: Path | None = None


@dataclass
class ReplayBenchmark:
    config: ReplayConfig
    results: Results
    directory: Path
    save_results: Callable[[], None]
    start_time: float = field(default_factory=perf_counter)
    targets: dict[str, Target] = field(default_factory=dict)
    """The targets that are running, by name. One that fails is removed."""

    def run_targets(self) -> None:
        config = self.config
        tokenizer = checkpoints.describe_vocabulary(config.tokenizer)
        self.results.notes += [
            f"{config.device.describe_device()} The servers are real, with vLLM {get_vllm_version()}.",
            f"The vocabulary is {tokenizer}. Each KV cache holds {config.device.kv_cache_tokens:,} tokens. "
            f"Tools take {config.tool_latency_seconds:g} s on average.",
        ]
        try:
            (config.log_directory or self.directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot create --log-directory {error.filename}: {error.strerror}.") from None
        group_size = config.max_server_count or config.device.count_servers() or len(config.targets)
        for start in range(0, len(config.targets), group_size):
            uvloop.run(self._run_group(config.targets[start : start + group_size]))

    @cached_property
    def checkpoint(self) -> Checkpoint:
        config = self.config
        max_model_len = min(config.max_model_len, config.device.kv_cache_tokens)
        stub = checkpoints.create_k3_checkpoint(self.directory / "k3", config.tokenizer, max_model_len)
        model_config = stub.config | config.device.get_model_config()
        (stub.directory / "config.json").write_bytes(msgspec.json.encode(model_config))
        return Checkpoint.open(stub.source)

    @cached_property
    def baseline_checkpoint(self) -> Checkpoint:
        return checkpoints.convert_checkpoint(self.checkpoint, self.directory / "k3-stock")

    @cached_property
    def case_builder(self) -> CaseBuilder:
        config, checkpoint = self.config, self.checkpoint
        chat_format = load_chat_format(checkpoint)
        turn_builder = TurnBuilder(chat_format, checkpoint.config["max_position_embeddings"])
        builder = CaseBuilder(turn_builder, config.concurrency)
        for trace in config.traces:
            self.results.traces[trace.name] = builder.add_trace(
                trace, config.warm_up_count, config.max_conversation_counts, config.max_turn_count
            )
        if config.first_token_history is not None:
            builder.add_first_token(config.first_token_history, config.first_token_tools)
        self.results.notes += builder.notes
        return builder

    async def _run_group(self, configs: Sequence[TargetConfig]) -> None:
        servers: list[TargetServer] = []
        try:
            servers.extend(map(self._start_server, configs))
            # The turns are prepared while the engines start.
            for server in servers:
                server.control.add_scripts(self.case_builder.turn_builder.scripts)
            self._log_progress("The turns are prepared.")
            async with open_session(self.config.timeout_seconds) as session:
                await asyncio.gather(*(self._run_stage(s, self._connect_target(session, s)) for s in servers))
                for case in self.case_builder.cases:
                    await self._run_case(session, servers, case)
        finally:
            await asyncio.gather(*(asyncio.to_thread(server.stop_processes) for server in servers))

    def _start_server(self, target: TargetConfig) -> TargetServer:
        config, device = self.config, self.config.device
        checkpoint = self.checkpoint if target.is_surecall else self.baseline_checkpoint
        control = SimulatedGpu(self.directory / target.name, checkpoint)
        log_path = (config.log_directory or self.directory) / f"{target.name}.log"
        server = TargetServer(target, control, device.build_environment(control), log_path)
        engine_flags = [*device.build_flags(), *config.engine_flags]
        flags = target.build_flags(engine_flags, device.build_offload_flags())
        server.start_engine(flags)
        command = "`surecall serve` over `surecall worker" if target.is_surecall else "`vllm serve"
        self.results.notes.append(f"{target.name} is {command} {shlex.join(flags)}`.")
        self._log_progress(f"Starting {target.name}.")
        return server

    async def _run_case(
        self, session: aiohttp.ClientSession, servers: list[TargetServer], case: ReplayCase
    ) -> None:
        if case.warm_up:
            running = [server for server in servers if server.config.name in self.targets]
            await asyncio.gather(*(self._run_stage(s, self._run_warm_up(session, s, case)) for s in running))
        for server in servers:
            if server.config.name in self.targets:
                await self._run_stage(server, self._measure_case(session, server, case))

    async def _run_stage(self, server: TargetServer, operation: Awaitable[None]) -> None:
        """A failure drops this target only."""
        name = server.config.name
        try:
            await operation
            server.check_running()
        except SetupError as error:
            self.targets.pop(name, None)
            self.results.errors.append(f"{name} was dropped: {error}.")
            log_tail = read_log_tail(server.log_path)
            self._log_progress(f"{name} was dropped: {error}. The end of its log:\n{log_tail}")
            await asyncio.to_thread(server.stop_processes)
        self.save_results()

    async def _connect_target(self, session: aiohttp.ClientSession, server: TargetServer) -> None:
        name, timeout = server.config.name, self.config.timeout_seconds
        try:
            url = await asyncio.wait_for(server.wait_until_ready(), timeout)
        except TimeoutError:
            raise SetupError(f"it did not start within --timeout {timeout:g}") from None
        self.targets[name] = await probe_target(session, Target(name, url))
        self._log_progress(f"{name} is ready.")

    async def _run_warm_up(
        self, session: aiohttp.ClientSession, server: TargetServer, case: ReplayCase
    ) -> None:
        pool, start_time = AgentPool(session, self.targets[server.config.name]), perf_counter()
        await pool.run_conversations(case.warm_up, len(case.warm_up))
        batch = Batch(
            case=BenchmarkCase(f"{case.name}, warm-up", len(case.warm_up), streamed=True),
            target=pool.target.name,
            seconds=perf_counter() - start_time,
            samples=pool.score_responses(),
            is_replay=True,
        )
        self._record_batch(self.results.warm_up, batch)

    async def _measure_case(
        self, session: aiohttp.ClientSession, server: TargetServer, case: ReplayCase
    ) -> None:
        target, latency = self.targets[server.config.name], self.config.tool_latency_seconds
        self.results.add_targets([target])
        if case.concurrency == 1 or not case.is_recorded:
            latency = min(latency, MAX_SINGLE_AGENT_LATENCY_SECONDS)
        pool, background = AgentPool(session, target, latency), AgentPool(session, target, latency)
        load = asyncio.create_task(background.run_conversations(cycle(case.background), len(case.background)))
        if case.background:
            await asyncio.sleep(BACKGROUND_RAMP_SECONDS)
        start_steps = server.control.read_stats().request_steps
        start_time, start_cpu_time = perf_counter(), process_time()
        await pool.run_conversations(case.conversations, case.concurrency)
        seconds, cpu_seconds = perf_counter() - start_time, process_time() - start_cpu_time
        load.cancel()
        with suppress(asyncio.CancelledError):
            await load
        step_count = server.control.read_stats().request_steps - start_steps if case.is_recorded else None
        if failure := next(
            (response.failure for _, response in background.responses if response.failure), None
        ):
            self.results.errors.append(f"The background load on {target.name} failed: {failure}")
        batch = Batch(
            case=BenchmarkCase(case.name, case.concurrency, streamed=True),
            target=target.name,
            seconds=seconds,
            client_cpu_seconds=cpu_seconds,
            samples=pool.score_responses(),
            is_replay=True,
            request_steps=step_count,
        )
        self._record_batch(self.results.batches, batch)

    def _record_batch(self, batches: list[Batch], batch: Batch) -> None:
        batches.append(batch)
        case, samples = batch.case, batch.samples
        self._log_progress(
            f"{case.workload}, concurrency {case.concurrency}, {batch.target}: {batch.seconds:.1f} s, "
            f"{sum(bool(sample.is_correct) for sample in samples)} of {len(samples)} responses as recorded."
        )
        if all(sample.failure for sample in samples):
            raise SetupError(f"every request failed ({samples[0].failure})")

    def _log_progress(self, message: str) -> None:
        print(f"[{perf_counter() - self.start_time:4.0f} s] {message}", file=sys.stderr, flush=True)
