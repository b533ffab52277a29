"""The control directory of a simulated GPU: settings and scripts in, counters out."""

import mmap
import struct
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from functools import cached_property
from pathlib import Path

import msgspec

from surecall.config.checkpoint import Checkpoint
from surecall.config.environment import SIMULATED_GPU_VARIABLE
from surecall.tokenizer.base import Tokenizer
from surecall.tokenizer.loader import load_tokenizer


@dataclass(frozen=True)
class SimulatorSettings:
    step_ms: float = 20
    token_ms: float = 0.05
    """Added to a step for each token in it, prefilled or decoded."""
    launch_ms: float = 0
    """The host's time to prepare a step, during which the GPU can still work on the previous one."""
    draft_head_accuracy: float = 0
    """If set, `suffix` speculation models a draft head that predicts a token with this probability."""
    weights: bool = False
    """Run the checkpoint's real weights, greedily, instead of scripts. Read at start-up only."""
    recurrent: bool = False
    """Add a recurrent layer beside the attention layer, as Kimi K3 has. Read at start-up only."""


@dataclass
class SimulatorStats:
    steps: int = 0
    tokens: int = 0
    """Positions computed, prefill included."""
    running: int = 0
    finished: int = 0
    off_script: int = 0
    """Finished requests whose grammar forced them to deviate from their script."""
    request_steps: int = 0
    """One for each request in each step that sampled a token for it."""


STATS_FORMAT = struct.Struct(f"{len(fields(SimulatorStats))}q")
FIRST_SCRIPT_SEED = 1 << 52
SEEDS_PER_SCRIPT = 1 << 24
"""Surecall offsets the seed for each further choice or attempt, which must select the same script."""


def get_script_seed(script_index: int) -> int:
    """The request `seed` that selects a script. Unlike a tag, it leaves the prompt unchanged."""
    return FIRST_SCRIPT_SEED + script_index * SEEDS_PER_SCRIPT


def find_script(scripts: Sequence[list[int]], seed: int | None) -> list[int] | None:
    """The script that `seed` selects, or None for an ordinary seed."""
    index = ((seed or 0) - FIRST_SCRIPT_SEED) // SEEDS_PER_SCRIPT
    return scripts[index] if 0 <= index < len(scripts) else None


class SimulatorControl:
    """Shared by the worker and its controller. Missing files mean default settings and no scripts."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._file_cache: dict[str, tuple[tuple[int, int], object]] = {}
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "stats").open("a+b") as file:
            file.truncate(STATS_FORMAT.size)
            self._stats = mmap.mmap(file.fileno(), STATS_FORMAT.size)

    @property
    def settings(self) -> SimulatorSettings:
        settings = self._read_file("settings.json", SimulatorSettings)
        return settings if isinstance(settings, SimulatorSettings) else SimulatorSettings()

    @property
    def scripts(self) -> list[list[int]]:
        scripts = self._read_file("scripts.json", list[list[int]])
        return scripts if isinstance(scripts, list) else []

    def read_stats(self) -> SimulatorStats:
        return SimulatorStats(*STATS_FORMAT.unpack(self._stats))

    def write_stats(self, stats: SimulatorStats) -> None:
        self._stats[:] = STATS_FORMAT.pack(*astuple(stats))

    def _read_file(self, name: str, value_type: type) -> object:
        path = self.directory / name
        if not path.exists():
            return None
        status = path.stat()
        version = status.st_mtime_ns ^ status.st_ino, status.st_size
        if name not in self._file_cache or self._file_cache[name][0] != version:
            self._file_cache[name] = version, msgspec.json.decode(path.read_bytes(), type=value_type)
        return self._file_cache[name][1]

    def _write_file(self, name: str, value: object) -> None:
        temporary_path = self.directory / f"{name}.new"
        temporary_path.write_bytes(msgspec.json.encode(value))
        temporary_path.replace(self.directory / name)


class SimulatedGpu(SimulatorControl):
    """The controller for a test or a benchmark. Each instance serves one vLLM at a time."""

    def __init__(
        self, directory: Path, checkpoint: Checkpoint, settings: SimulatorSettings | None = None
    ) -> None:
        super().__init__(directory)
        self.checkpoint = checkpoint
        self._write_lock = threading.Lock()
        self.apply_settings(settings or SimulatorSettings())

    @property
    def environment(self) -> dict[str, str]:
        """Variables that put vLLM, `surecall worker` or `surecall serve` on this GPU."""
        return {
            SIMULATED_GPU_VARIABLE: str(self.directory.absolute()),
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint)

    def apply_settings(self, settings: SimulatorSettings) -> None:
        self._write_file("settings.json", settings)

    def encode_script(self, text: str) -> list[int]:
        """Encodes `text`, treating the names of special tokens as those tokens."""
        return self.tokenizer.encode_marked(self.tokenizer.mark_special_tokens(text))

    def add_script(self, script: str | Sequence[int]) -> str:
        """Returns the tag that selects `script` when a prompt contains it. The EOS token is implicit."""
        return self.add_scripts([script])[0]

    def add_scripts(self, new_scripts: Iterable[str | Sequence[int]]) -> list[str]:
        added = [
            self.encode_script(script) if isinstance(script, str) else list(script) for script in new_scripts
        ]
        with self._write_lock:
            scripts = self.scripts + added
            self._write_file("scripts.json", scripts)
        return [f"script#{index}" for index in range(len(scripts) - len(added), len(scripts))]

    def wait_until_idle(self, timeout: float = 10) -> SimulatorStats:
        """The counters, once no request is running."""
        deadline = time.monotonic() + timeout
        while (stats := self.read_stats()).running:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{stats.running} requests are still running")
            time.sleep(0.005)
        return stats
