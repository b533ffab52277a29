"""Starts the servers of a benchmark: Surecall's worker or stock vLLM on the simulated GPU, and a frontend."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from surecall.bench.simulator.control import SimulatedGpu
from surecall.config.environment import SECRET_VARIABLE, JumpForward
from surecall.core.errors import SetupError
from surecall.core.network import find_free_port
from surecall.schema.lark import build_literal
from surecall.tokenizer.convert import get_converted_tokenizer
from surecall.worker.config import WorkerConfig
from surecall.worker.launcher import PYTHON_MODULE, VLLM_SERVE
from surecall.worker.process import ServerProcess, build_worker_command

START_TIMEOUT_SECONDS = 900
PROBE_TIMEOUT_SECONDS = 120
LOG_TAIL_LINES = 40
PROBE_TEXT = "Pack my box with five dozen liquor jugs"
"""No token repeats, so lookups cannot draft it."""


@dataclass(frozen=True)
class SimulatedServer:
    url: str
    gpu: SimulatedGpu
    log: Path
    process: ServerProcess


@contextmanager
def start_simulated_worker(
    gpu: SimulatedGpu,
    *,
    jump_forward: JumpForward = JumpForward.AUTO,
    secret: str = "",
    vllm_flags: Sequence[str] = (),
) -> Iterator[SimulatedServer]:
    """`surecall worker`, once it is healthy and has finished its self-test."""
    worker = WorkerConfig(
        gpu.checkpoint.source, port=find_free_port(), jump_forward=jump_forward, vllm_flags=tuple(vllm_flags)
    )
    with start_server(gpu, build_worker_command(worker), worker.port, {SECRET_VARIABLE: secret}) as server:
        # The scheduler holds a request with a grammar until the self-test has finished.
        _generate_literal(server, "0", secret)
        yield server


def probe_jump_forward(server: SimulatedServer, secret: str = "") -> bool:
    """Whether an idle worker generates a forced text in fewer steps than it has tokens."""
    start_steps = server.gpu.wait_until_idle().request_steps
    _generate_literal(server, PROBE_TEXT, secret)
    step_count = server.gpu.read_stats().request_steps - start_steps
    return step_count < len(server.gpu.tokenizer.encode(PROBE_TEXT))


def _generate_literal(server: SimulatedServer, text: str, secret: str) -> None:
    """Sends a request whose grammar allows only `text`, and waits until the GPU is idle again."""
    grammar = f"%llguidance {{}}\nstart: {build_literal(text)}"
    sampling_params = {"max_tokens": len(text) + 1, "structured_outputs": {"grammar": grammar}}
    try:
        httpx2.post(
            f"{server.url}/inference/v1/generate",
            json={"token_ids": server.gpu.tokenizer.encode("Probe:"), "sampling_params": sampling_params},
            headers={"authorization": f"Bearer {secret}"} if secret else {},
            timeout=PROBE_TIMEOUT_SECONDS,
            trust_env=False,
        ).raise_for_status()
    except httpx2.HTTPError as error:
        raise _build_setup_error(f"The worker failed a probe request: {error!r}", server.log) from None
    server.gpu.wait_until_idle()


@contextmanager
def start_stock_vllm(
    gpu: SimulatedGpu, vllm_flags: Sequence[str] = (), *, rust: bool = True
) -> Iterator[SimulatedServer]:
    """`vllm serve` with its Rust or its Python frontend. Parser flags go in `vllm_flags`."""
    port = find_free_port()
    address = ["--host", "127.0.0.1", "--port", str(port)]
    command = [*VLLM_SERVE, gpu.checkpoint.source, "--enable-prompt-tokens-details"]
    if tokenizer := get_converted_tokenizer(gpu.checkpoint):  # Kimi's own needs Moonshot's Python.
        command += ["--tokenizer", str(tokenizer)]
    command += [*vllm_flags, *address]
    with start_server(gpu, command, port, {"VLLM_USE_RUST_FRONTEND": str(int(rust))}) as server:
        yield server


@contextmanager
def start_server(
    gpu: SimulatedGpu, command: list[str], port: int, extra_environment: Mapping[str, str]
) -> Iterator[SimulatedServer]:
    log_path, environment = gpu.directory / "vllm.log", {**os.environ, **gpu.environment, **extra_environment}
    with _run_process("vLLM", command, port, environment, log_path) as process:
        yield SimulatedServer(process.url, gpu, log_path, process)


def start_frontend(model: str, directory: Path, *flags: str) -> AbstractContextManager[ServerProcess]:
    """`surecall serve` for the model name `bench`, with its log and its database in `directory`."""
    port = find_free_port()
    command = [*PYTHON_MODULE, "surecall", "serve", model, "--name", "bench", "--port", str(port)]
    command += ["--database", get_database_url(directory), *flags]
    return _run_process("The frontend", command, port, get_clean_environment(), directory / "frontend.log")


def get_database_url(directory: Path) -> str:
    return f"sqlite:///{directory}/frontend.db"


def get_clean_environment() -> dict[str, str]:
    """Without the caller's Surecall settings, which would change the defaults that are measured."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SURECALL_")}


def read_log_tail(log_path: Path) -> str:
    return "\n".join(log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])


@contextmanager
def _run_process(
    name: str, command: list[str], port: int, environment: Mapping[str, str], log_path: Path
) -> Iterator[ServerProcess]:
    with log_path.open("wb") as log:
        process = ServerProcess(command, port, environment, log)
    try:
        if not process.wait_until_healthy(START_TIMEOUT_SECONDS):
            raise _build_setup_error(f"{name} did not start", log_path)
        yield process
    finally:
        process.stop()


def _build_setup_error(message: str, log_path: Path) -> SetupError:
    return SetupError(f"{message}. The end of {log_path}:\n{read_log_tail(log_path)}")
