"""`surecall worker`."""

from typing import Annotated

import typer

from surecall.cli.options import Host, ModelName, SpeculationOption, option
from surecall.config.environment import JumpForward, Speculation


def worker(
    model: ModelName,
    vllm_flags: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- VLLM_FLAGS]",
            envvar="SURECALL_VLLM_FLAGS",
            help="Flags for `vllm serve`. They win over the preset's.",
        ),
    ] = None,
    host: Host = "127.0.0.1",
    port: Annotated[int, option("port", "The port to listen on.", min=1, max=65535)] = 8001,
    jump_forward: Annotated[
        JumpForward, option("jump-forward", "Skip tokens that the grammar forces. auto tests it first.")
    ] = JumpForward.AUTO,
    speculation: SpeculationOption = Speculation.AUTO,
    allow_open: Annotated[
        bool, option("allow-open", "Listen beyond loopback without SURECALL_WORKER_SECRET.")
    ] = False,
) -> None:
    """Run a model on this machine's GPUs with vLLM, for `surecall serve --worker URL`."""
    from surecall.worker.config import WorkerConfig
    from surecall.worker.launcher import run_worker

    config = WorkerConfig(
        model,
        host=host,
        port=port,
        allow_open=allow_open,
        jump_forward=jump_forward,
        speculation=speculation,
        vllm_flags=tuple(vllm_flags or ()),
    )
    run_worker(config)
