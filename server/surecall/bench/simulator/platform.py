"""The platform that vLLM loads instead of CUDA's."""

from typing import TYPE_CHECKING

from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class SimulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        vllm_config.parallel_config.worker_cls = "surecall.bench.simulator.worker.SimulatedWorker"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "simulated GPU"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """An H100's, from which vLLM takes its default batch sizes."""
        return 80 << 30

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        """Adaptive verification requires CUDA graphs."""
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """The platform has no kernels."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The platform has no attention backend."""
