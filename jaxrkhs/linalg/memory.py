"""How much memory the device has to spare."""

import os
from pathlib import Path

import jax


def available_bytes() -> float:
    """Free memory on the default device, within any container's limit. Infinite if it is unknown."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    limits = [_host_bytes()]
    for limit, usage, field in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if (total := _read(f"/sys/fs/cgroup/{limit}")) is not None:
            limits.append(total - (_read(f"/sys/fs/cgroup/{usage}", field) or 0))
    return min(limits)


def block_entries() -> int:
    """Entries in a block: few enough for a CPU's cache; on an accelerator, about 1% of its memory."""
    if jax.default_backend() == "cpu":
        return 5 * 2**19
    stats = jax.local_devices()[0].memory_stats() or {}
    return min(max(stats.get("bytes_limit", 2**33) // 400, 2**22), 2**28)


def _host_bytes() -> float:
    if (kilobytes := _read("/proc/meminfo", "MemAvailable:")) is not None:
        return 1024 * kilobytes
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return float("inf")


def _read(path: str, field: str | None = None) -> int | None:
    """The number after `field` in a file, or its first word."""
    try:
        words = Path(path).read_text().split()
        return int(words[words.index(field) + 1 if field else 0])
    except (OSError, ValueError, IndexError):
        return None


def show_bytes(count: float) -> str:
    power = next((p for p in (4, 3, 2, 1) if count >= 1000**p), 0)
    return f"{count / 1000**power:.1f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
