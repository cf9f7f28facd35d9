"""How a fit spends its memory."""

import jax

from ..core.arrays import working_dtype
from ..core.errors import TooLargeError
from ..linalg.layout import Layout
from ..linalg.memory import available_bytes, show_bytes
from ..linalg.processes import exchange


def default_memory(layout: Layout | None) -> float:
    sharing = len(layout.mesh.local_devices) if layout and jax.default_backend() == "cpu" else 1
    return 0.8 * available_bytes() / sharing


def plan_memory(
    n: int, m: int, kernels: int, memory: float | None, layout: Layout | None
) -> tuple[bool, int]:
    """Whether to store K, and the largest rank of a factor, counting its working copies.

    m is the number of centres, or 0. `memory` is for each device.
    """
    memory = default_memory(layout) if memory is None else memory
    if layout and layout.mesh.is_multi_process:
        memory = min(exchange(memory))
    unit = working_dtype().itemsize * kernels
    numbers, own, least = memory / unit - 8 * m * m, layout.size if layout else n, min(m or n, 8)
    if numbers < 4 * least * (n + m):
        fewer, centres = ("centres", f" and {m} centres") if m else ("rows", "")
        need = show_bytes(unit * (8 * m * m + 4 * least * (n + m)))
        raise TooLargeError(
            f"A fit on {n} rows{centres} needs at least {need}, and memory allows {show_bytes(memory)}. "
            f"The unit of memory is bytes; raise it, or use fewer {fewer}."
        )
    stored = 2 * own * m if m else own * n
    store = stored + 4 * (least if m else min(n, 1024)) * (n + m) <= numbers
    rank = int(min((numbers - store * stored) / (4 * (n + m)), m or 2**30))
    return store, rank if rank >= (m or n) or rank < 128 else rank - rank % 128
