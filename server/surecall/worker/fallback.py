"""Runs vLLM in the fastest decoding mode in which it starts."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import msgspec

from surecall.worker.decoding_modes import DecodingMode
from surecall.worker.settings import SETTINGS_VARIABLE, PluginSettings

PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Command:
    mode: DecodingMode
    argv: list[str]


def run_with_fallbacks(commands: list[Command], environment: dict[str, str]) -> NoReturn:
    """Exit with the status of the first command that starts or is stopped."""
    for command, fallback in pairwise(commands):
        with tempfile.TemporaryDirectory() as directory:
            started_file = Path(directory, "started")
            settings = replace(command.mode.settings, started_file=str(started_file))
            status, was_stopped = _run_child(command.argv, _add_settings(environment, settings))
            if was_stopped or started_file.exists():
                sys.exit(status)
        print(
            f"vLLM exited with status {status} while starting with {command.mode.name}. "
            f"Its log above has the cause. Starting it with {fallback.mode.name}.",
            file=sys.stderr,
            flush=True,
        )
    last = commands[-1]
    os.execve(last.argv[0], last.argv, _add_settings(environment, last.mode.settings))


def _add_settings(environment: dict[str, str], settings: PluginSettings) -> dict[str, str]:
    return environment | {SETTINGS_VARIABLE: msgspec.json.encode(settings).decode()}


def _run_child(argv: list[str], environment: dict[str, str]) -> tuple[int, bool]:
    """The exit status, and whether a signal asked for the exit."""
    prctl, received_signals = ctypes.CDLL(None).prctl, []
    # The child must not keep the GPUs if this process is killed.
    child = subprocess.Popen(
        argv, env=environment, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    )

    def forward_signal(number: int, _: object) -> None:
        received_signals.append(number)
        child.terminate()

    handlers = {number: signal.signal(number, forward_signal) for number in (signal.SIGTERM, signal.SIGINT)}
    status = child.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status, bool(received_signals)
