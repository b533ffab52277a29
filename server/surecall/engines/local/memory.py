"""The memory that is available to this process."""

import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# The files of a memory cgroup: limit, usage, and the statistics of its reclaimable page cache.
_CGROUP_V2_NAMES = ("memory.max", "memory.current", "active_file", "inactive_file")
_CGROUP_V1_NAMES = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_active_file",
    "total_inactive_file",
)
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def read_cgroup_free_bytes(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each memory limit, from this process's cgroup up to the root."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, usage_file, *reclaimable = _CGROUP_V1_NAMES if controllers else _CGROUP_V2_NAMES
        process_group = Path(path.lstrip("/"))
        for group in (process_group, *process_group.parents):
            directory = root / "sys/fs/cgroup" / controllers / group
            limit_path = directory / limit_file
            if limit_path.exists() and (max_bytes := limit_path.read_text().strip()) != "max":
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                page_cache_bytes = sum(int(statistics.get(name, 0)) for name in reclaimable)
                yield int(max_bytes) - int((directory / usage_file).read_text()) + page_cache_bytes


def get_free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(min([psutil.virtual_memory().available, *read_cgroup_free_bytes()]))


def trim_heap() -> None:
    """glibc otherwise retains the memory of freed tensors, 0.5 GB after loading alone."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
