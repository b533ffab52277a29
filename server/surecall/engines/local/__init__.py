"""The embedded engine: torch and transformers, on a thread of the server's own process."""

import os

from surecall.core.errors import SetupError, format_install_hint

# Read when torch loads. By default OpenMP's threads spin-wait for milliseconds, which makes a step
# many times slower when another process uses a core.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# oneDNN would cache code for 1,024 matrix shapes, which takes hundreds of megabytes.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")

try:
    from surecall.engines.local.engine import LocalEngine
except ModuleNotFoundError as error:
    raise SetupError(
        f"The local engine needs {error.name}, which is not installed. {format_install_hint('local')}\n"
        "Or serve a vLLM worker with --worker URL."
    ) from None

__all__ = ["LocalEngine"]
