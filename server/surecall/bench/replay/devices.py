"""The devices of a replay: the simulated GPU, or a real one with a model of random weights."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Protocol

from surecall.bench.replay import REPLAY_VARIABLE, register_plugin
from surecall.bench.simulator.control import SimulatedGpu, SimulatorSettings
from surecall.config.environment import SIMULATED_GPU_VARIABLE
from surecall.core.errors import SetupError
from surecall.core.request import Json

GIB = 1 << 30
BLOCK_SIZE = 64
LAUNCH_MS = 1
"""An estimate of the host's time to prepare a step, which only asynchronous scheduling hides."""
DRAFT_HEAD_FLAGS = ("--speculative-config", '{"method":"suffix","num_speculative_tokens":7}')
WORKSPACE_GIB = 4
"""An estimate of a server's CUDA context, graphs, activations and logits."""
OFFLOAD_FACTOR = 3
"""The size of the KV offload region, as a multiple of the KV cache."""


class Device(Protocol):
    @property
    def kv_cache_tokens(self) -> int: ...

    def describe_device(self) -> str:
        """Raises `SetupError` if the device cannot be used."""

    def get_model_config(self) -> Json:
        """Entries that replace those of the stub checkpoint's config.json."""

    def build_flags(self) -> list[str]:
        """vLLM flags for every target."""

    def build_offload_flags(self) -> list[str]:
        """Empty where KV offload cannot run."""

    def build_environment(self, control: SimulatedGpu) -> dict[str, str]: ...

    def count_servers(self) -> int | None:
        """How many servers fit in the device's memory, if that is limited."""


@dataclass(frozen=True)
class SimulatedDevice:
    kv_cache_tokens: int = 2 << 20
    draft_head_accuracy: float = 0

    @property
    def settings(self) -> SimulatorSettings:
        return SimulatorSettings(launch_ms=LAUNCH_MS, draft_head_accuracy=self.draft_head_accuracy)

    def describe_device(self) -> str:
        cost = self.settings
        head = f" A modelled draft head predicts {self.draft_head_accuracy:.0%} of the tokens."
        return (
            f"The GPU is simulated: a step takes {cost.step_ms:g} ms, and {cost.token_ms:g} ms for each "
            f"token in it. The host needs {cost.launch_ms:g} ms to launch it."
        ) + (head if self.draft_head_accuracy else "")

    def get_model_config(self) -> Json:
        return {}

    def build_flags(self) -> list[str]:
        block_count = self.kv_cache_tokens // BLOCK_SIZE + 1  # vLLM reserves one block.
        head_flags = DRAFT_HEAD_FLAGS if self.draft_head_accuracy else ()
        return [f"--block-size={BLOCK_SIZE}", f"--num-gpu-blocks-override={block_count}", *head_flags]

    def build_offload_flags(self) -> list[str]:
        return []

    def build_environment(self, control: SimulatedGpu) -> dict[str, str]:
        control.apply_settings(self.settings)
        return control.environment

    def count_servers(self) -> None:
        return None


@dataclass(frozen=True)
class RandomModel:
    weight_gib: float
    config: Json
    vllm_flags: tuple[str, ...] = ()

    @property
    def kv_bytes_per_token(self) -> int:
        config = self.config
        layer_count = config["num_hidden_layers"] // config.get("full_attention_interval", 1)
        return int(layer_count * config["num_key_value_heads"] * config["head_dim"] * 4)


# With few KV heads, a token takes about as much KV cache as under Kimi K3's latent attention.
_ATTENTION = {"num_attention_heads": 32, "num_key_value_heads": 1, "head_dim": 128, "dtype": "bfloat16"}
_DENSE = _ATTENTION | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
}
_MOE = _ATTENTION | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 32,
    "moe_intermediate_size": 768,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
_RECURRENT = _MOE | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "moe_intermediate_size": 512,
}
# The default backend compiles its kernel at start-up.
_RECURRENT_FLAGS = ("--gdn-prefill-backend=triton",)
MODELS = {
    "tiny": RandomModel(2, _DENSE | {"num_hidden_layers": 2}),
    "tiny-moe": RandomModel(1.9, _MOE | {"num_hidden_layers": 2}),
    "tiny-recurrent": RandomModel(2.3, _RECURRENT | {"num_hidden_layers": 4}, _RECURRENT_FLAGS),
    "dense": RandomModel(8.1, _DENSE),
    "dense-8b": RandomModel(15, _DENSE | {"hidden_size": 4096, "intermediate_size": 12288}),
    "moe": RandomModel(11.3, _MOE),
    "moe-30b": RandomModel(
        56.8, _MOE | {"num_hidden_layers": 48, "num_experts": 128, "num_experts_per_tok": 8}
    ),
    "recurrent": RandomModel(9.4, _RECURRENT, _RECURRENT_FLAGS),
}


@dataclass(frozen=True)
class CudaDevice:
    model_name: str
    max_concurrency: int
    kv_cache_tokens: int = 500_000

    def __post_init__(self) -> None:
        if self.model_name not in MODELS:
            raise SetupError(f"--gpu takes one of {', '.join(MODELS)}, and not {self.model_name!r}.")

    @property
    def kv_cache_bytes(self) -> int:
        return (self.kv_cache_tokens + BLOCK_SIZE) * MODELS[self.model_name].kv_bytes_per_token

    def describe_device(self) -> str:
        gpu_name, plugin = _query_gpu("name"), f"{register_plugin.__module__}:{register_plugin.__name__}"
        if all(entry.value != plugin for entry in entry_points(group="vllm.general_plugins")):
            raise SetupError(f"The vllm.general_plugins entry point {plugin} is missing. Reinstall Surecall.")
        return f"The GPU is real ({gpu_name}), and the model `{self.model_name}` has random weights."

    def get_model_config(self) -> Json:
        return MODELS[self.model_name].config

    def build_flags(self) -> list[str]:
        return [
            "--load-format=dummy",
            "--enable-trace-replay",
            "--enable-prefix-caching",
            # A fixed size skips memory profiling, which the other servers on the GPU would distort.
            f"--kv-cache-memory-bytes={self.kv_cache_bytes}",
            "--gpu-memory-utilization=0.1",
            # Fewer than 256 would shrink vLLM's default set of CUDA graphs.
            f"--max-num-seqs={max(256, self.max_concurrency)}",
            *MODELS[self.model_name].vllm_flags,
        ]

    def build_offload_flags(self) -> list[str]:
        size = min(OFFLOAD_FACTOR * self.kv_cache_bytes, shutil.disk_usage("/dev/shm").free // 2)
        return [f"--kv-offloading-size={size / GIB:.3f}"] if size > self.kv_cache_bytes else []

    def build_environment(self, control: SimulatedGpu) -> dict[str, str]:
        environment = control.environment
        environment[REPLAY_VARIABLE] = environment.pop(SIMULATED_GPU_VARIABLE)
        # CUDA graphs without torch.compile, and a sampler that needs no nvcc. The caller's values win.
        defaults = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        return environment | {name: os.environ.get(name, value) for name, value in defaults.items()}

    def count_servers(self) -> int:
        server_gib = MODELS[self.model_name].weight_gib + self.kv_cache_bytes / GIB + WORKSPACE_GIB
        return max(1, int(float(_query_gpu("memory.free")) / 1024 / server_gib))


def _query_gpu(property_name: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={property_name}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(command, text=True).partition("\n")[0].strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(f"--gpu needs an NVIDIA GPU, but nvidia-smi failed: {error}.") from None
