"""Real vLLM on the simulated GPU. Mark a test that uses it with `pytest.mark.vllm`.

tag = k3_worker.gpu.add_script("Sunny.<|close|>...")   the last tag in a prompt selects the script
k3_worker.url, WORKER_SECRET                           for `surecall serve --worker`
k3_worker.gpu.checkpoint.source                        its MODEL
k3_worker.gpu.read_stats(), .wait_until_idle()         the counters of `SimulatorStats`
"""

from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import pytest

from support.checkpoints import create_kimi_checkpoint
from surecall.bench.simulator.control import SimulatedGpu, SimulatorSettings
from surecall.bench.simulator.servers import start_simulated_worker

WORKER_SECRET = "a-secret-for-tests"
FAST_SETTINGS = SimulatorSettings(step_ms=1, token_ms=0)
needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")


@pytest.fixture(scope="session")
def k3_worker(tmp_path_factory):
    """One `surecall worker` in K3's format for the test session. Register it in one conftest only."""
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed")
    directory = tmp_path_factory.mktemp("k3_worker")
    gpu = SimulatedGpu(directory / "gpu", create_kimi_checkpoint(directory / "k3"), FAST_SETTINGS)
    with start_simulated_worker(gpu, secret=WORKER_SECRET) as server:
        yield server


@contextmanager
def set_step_time(gpu, milliseconds):
    """Sets `step_ms` of a shared GPU for the duration of the block."""
    original_settings = gpu.settings
    gpu.apply_settings(replace(original_settings, step_ms=milliseconds))
    try:
        yield
    finally:
        gpu.apply_settings(original_settings)
