"""How much memory the host and the device have to spare, and the refusal of what would not fit."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .aliases import Batch
from .arrays import working_dtype
from .devices import default_device
from .errors import TooLargeError

# Below this, looking up the free memory costs more than it can save.
NEGLIGIBLE_BYTES = 2**26
# An accelerator that does not tell its size is taken to have at least and at most this much.
LEAST_DEVICE_BYTES, _MOST_DEVICE_BYTES = 2**33, 2**39
# The dense form of a sparse value, and the copies that checking, sorting and casting it hold at one time.
_COPIES = 6


def host_bytes() -> float:
    """Free memory on the host, within any container's limit. Infinite if it is unknown."""
    limits = [_machine_bytes()]
    for limit, usage, field in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if (total := _read(f"/sys/fs/cgroup/{limit}")) is not None:
            limits.append(total - (_read(f"/sys/fs/cgroup/{usage}", field) or 0))
    return min(limits)


def device_size(device: Any) -> int | None:
    """What JAX may use of an accelerator. Some allocators, such as "platform", keep no statistics."""
    reported = getattr(device, "device_memory_bytes_limit", 0)
    limit = (device.memory_stats() or {}).get("bytes_limit") or reported
    return limit if limit > 0 else None


def available_bytes(device: Any = None, unknown: float = _MOST_DEVICE_BYTES) -> float:
    """Free memory on a device, by default the one where new arrays land. `unknown` stands in for its size."""
    if (device := device or default_device()).platform == "cpu":
        return host_bytes()
    if stats := device.memory_stats():
        used = stats.get("bytes_in_use", 0)
    else:
        parts = (part for array in jax.live_arrays(device.platform) for part in array.addressable_shards)
        used = sum(part.data.nbytes for part in parts if part.device == device)
    return max((device_size(device) or unknown) - used, 0)


def require_room(what: str, advice: str, *, host: float = 0, device: float = 0) -> None:
    """Raise unless each memory has that many bytes free. On a CPU the two are one, and the larger counts.

    `what` ends in a verb, as in "The matrix takes".
    """
    for need, free_bytes, whose in ((device, available_bytes, ""), (host, host_bytes, "the host's ")):
        if need > NEGLIGIBLE_BYTES and need > (free := free_bytes()):
            raise TooLargeError(
                f"{what} {show_bytes(need)}, and {show_bytes(free)} of {whose}memory is free. {advice}"
            )


def require_room_for(data: Batch, name: str) -> None:
    """Raise unless a copy of the data fits. Its shape decides, since reading a huge view takes minutes."""
    # The copy in the working precision is made on the host, and then moved.
    size = copy_bytes(data)
    require_room(f"A copy of {name} takes", "Pass it in slices, or use fewer rows.", host=size, device=size)


def copy_bytes(data: Batch) -> int:
    """What the user's dense arrays will take on the device, unless they are there already."""
    if isinstance(data, Mapping):
        return sum(map(copy_bytes, data.values()))
    if isinstance(data, jax.Array) or is_sparse(data):
        return 0
    count = len(data) if isinstance(data, range) else math.prod(getattr(data, "shape", (0,)))
    return count * working_dtype().itemsize


def apparent_rows(data: Batch) -> int:
    """How many rows the user's data seem to have, unread and unchecked; 0 where that is not plain."""
    if isinstance(data, Mapping):
        return min(map(apparent_rows, data.values()), default=0)
    if isinstance(data, tuple):  # Of fields, or of rows. Only the first can be long in both senses.
        return min(map(apparent_rows, data), default=0) if len(data) < 1024 else len(data)
    return len(data) if isinstance(data, list | range) else (*getattr(data, "shape", ()), 0)[0]


def _machine_bytes() -> float:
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


def is_sparse(value: object) -> bool:
    """SciPy's sparse matrices and arrays stand for their dense form."""
    return hasattr(value, "toarray")


def densified(value: Batch, name: str) -> Any:
    """A sparse value as a NumPy array, if that fits in memory. Any other value as it is."""
    if not is_sparse(value):
        return value
    need = _COPIES * math.prod(value.shape) * max(value.dtype.itemsize, working_dtype().itemsize)
    require_room(
        f"{name} is sparse, with shape {value.shape}. Kernels work on its dense form, which needs",
        "Reduce the columns first, as with scikit-learn's TruncatedSVD, or pass fewer rows at a time.",
        host=need,
        device=need / _COPIES,
    )
    return np.asarray(value.toarray())
