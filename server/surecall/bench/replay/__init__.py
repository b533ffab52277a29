"""Replays recorded agent conversations through real servers, on a simulated GPU or on random weights."""

import os

REPLAY_VARIABLE = "SURECALL_GPU_REPLAY"
"""The control directory of a vLLM that replays scripts on a real GPU."""


def register_plugin() -> None:
    """The `vllm.general_plugins` entry point. vLLM calls it in every process, in production too."""
    if control_directory := os.environ.get(REPLAY_VARIABLE):
        from surecall.bench.replay.plugin import patch_vllm

        patch_vllm(control_directory)
