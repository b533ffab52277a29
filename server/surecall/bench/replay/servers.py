"""The targets of a replay: their command lines, and their processes."""

import asyncio
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surecall.bench.simulator.control import SimulatedGpu
from surecall.bench.simulator.servers import get_clean_environment, get_database_url
from surecall.bench.suites.vllm_comparison import K3_FLAGS
from surecall.core.errors import SetupError
from surecall.core.network import find_free_port
from surecall.worker.launcher import PYTHON_MODULE, VLLM_SERVE
from surecall.worker.process import POLL_INTERVAL_SECONDS, ServerProcess

PARSER_FLAGS = ("--enable-auto-tool-choice", *K3_FLAGS, "--enable-prompt-tokens-details")
SUFFIX_FLAGS = (
    "--speculative-config",
    '{"method":"suffix","num_speculative_tokens":24,"enable_adaptive_verification":true}',
    "--cache-aware-admission-window=128",
)


@dataclass(frozen=True)
class TargetConfig:
    """The prefix of `name` selects the server: surecall, vllm-best, vllm-suffix or vllm."""

    name: str
    extra_flags: tuple[str, ...] = ()

    @property
    def is_surecall(self) -> bool:
        return self.name.startswith("surecall")

    def build_flags(self, engine_flags: Sequence[str], offload_flags: Sequence[str]) -> list[str]:
        """What follows the model in `surecall worker` or `vllm serve`. The last value of a flag wins."""
        flags = list(self.extra_flags)
        if self.is_surecall:
            split = flags.index("--") if "--" in flags else len(flags)
            return [*flags[:split], "--", *engine_flags, *flags[split + 1 :]]
        is_best = self.name.startswith("vllm-best")
        suffix_flags = SUFFIX_FLAGS if is_best or self.name.startswith("vllm-suffix") else ()
        return [*PARSER_FLAGS, *suffix_flags, *(offload_flags if is_best else ()), *engine_flags, *flags]


def split_flags(option_name: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SetupError(f"Cannot split --{option_name} {text!r} into flags: {error}.") from None


def parse_target_configs(
    names: str, target_flags: Sequence[str], baseline_flags: Sequence[str]
) -> list[TargetConfig]:
    flags: dict[str, list[str]] = {name.strip(): [] for name in names.split(",")}
    for name in flags:
        if not re.fullmatch(r"(surecall|vllm)(-[\w-]{1,50})?", name):
            raise SetupError(
                f"--targets takes surecall, vllm, vllm-suffix, vllm-best, or one of them with a suffix such "
                f"as vllm-ngram, and not {name!r}."
            )
    for name, _, text in (entry.partition("=") for entry in target_flags):
        if name not in flags:
            raise SetupError(f"--target-flags takes NAME=FLAGS, but {name!r} is not in --targets {names}.")
        flags[name] += split_flags("target-flags", text)
    return [
        TargetConfig(name, (*(baseline_flags if name.startswith("vllm") else ()), *own_flags))
        for name, own_flags in flags.items()
    ]


@dataclass
class TargetServer:
    """Stock vLLM, or a Surecall worker and its frontend. The last of `processes` serves the chat API."""

    config: TargetConfig
    control: SimulatedGpu
    environment: Mapping[str, str]
    log_path: Path
    processes: list[ServerProcess] = field(default_factory=list)

    def start_engine(self, flags: Sequence[str]) -> None:
        """Returns at once. `wait_until_ready` completes the start."""
        program = (*PYTHON_MODULE, "surecall", "worker") if self.config.is_surecall else VLLM_SERVE
        self.log_path.write_bytes(b"")
        self._start_process([*program, self.control.checkpoint.source], flags)

    async def wait_until_ready(self) -> str:
        """The base URL of the chat API."""
        await self._wait_until_healthy()
        if self.config.is_surecall:
            command = [*PYTHON_MODULE, "surecall", "serve", self.control.checkpoint.source]
            database = get_database_url(self.control.directory)
            flags = ["--name", "bench", "--worker", self.processes[0].url, "--database", database]
            self._start_process(command, flags)
            await self._wait_until_healthy()
        return f"{self.processes[-1].url}/v1"

    def check_running(self) -> None:
        for process in self.processes:
            if process.exit_status is not None:
                raise SetupError(f"it exited with status {process.exit_status}")

    def stop_processes(self) -> None:
        while self.processes:
            self.processes.pop().stop()

    def _start_process(self, command: Sequence[str], flags: Sequence[str]) -> None:
        port = find_free_port()
        environment = {"VLLM_USE_RUST_FRONTEND": "1", **get_clean_environment(), **self.environment}
        address = ["--host", "127.0.0.1", "--port", str(port)]
        with self.log_path.open("ab") as log:
            self.processes.append(ServerProcess([*command, *address, *flags], port, environment, log))

    async def _wait_until_healthy(self) -> None:
        while not await asyncio.to_thread(self.processes[-1].is_healthy):
            self.check_running()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
