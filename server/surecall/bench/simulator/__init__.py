"""A simulated GPU for vLLM. vLLM's server, scheduler, prefix cache and grammars are the real ones.

`servers` starts vLLM on it, `control` sets its scripts and reads its counters.
"""

import os

from surecall.config.environment import SIMULATED_GPU_VARIABLE


def get_platform_class() -> str | None:
    """The plug-in's entry point. vLLM calls it in every process, on real GPUs too."""
    return f"{__name__}.platform.SimulatedPlatform" if os.environ.get(SIMULATED_GPU_VARIABLE) else None
