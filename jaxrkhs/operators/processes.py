"""Python values, passed between the processes of one `jax.distributed` job."""

import pickle
from collections.abc import Callable

import numpy as np
from jax.experimental import multihost_utils

from ..core.aliases import T
from ..core.tracing import eagerly


@eagerly
def exchange(value: T) -> list[T]:
    """Every process's value, in order. They go as bytes, since JAX would round float64 to float32."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.array([len(data)], np.uint64).view(np.uint32))
    sizes = np.ascontiguousarray(sizes).view(np.uint64).ravel().astype(int)
    parts = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    return [pickle.loads(part[:size].tobytes()) for part, size in zip(parts, sizes, strict=True)]


def together(check: Callable[[], T]) -> T:
    """check(), whose error in any one process is raised in all. Otherwise the rest would wait for it."""
    try:
        result = check()
    except Exception as error:
        exchange(str(error))
        raise
    for process, message in enumerate(exchange(None)):
        if message is not None:
            raise ValueError(f"Process {process} refused its arguments: {message}")
    return result
