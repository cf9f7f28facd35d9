"""One BLAS thread for small problems.

JAX factorises with SciPy's BLAS, whose idle threads spin after each call. On two cores that nearly doubles
the time of a small fit's steps.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from threadpoolctl import ThreadpoolController

_SMALL = 512
# The limit is the whole process's. Only one caller holds it at a time, so that it is always put back.
_HOLDER = threading.Lock()


@contextmanager
def few_threads(unknowns: int) -> Iterator[None]:
    if unknowns > _SMALL or jax.default_backend() != "cpu" or not _HOLDER.acquire(blocking=False):
        yield
        return
    try:
        with _controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _HOLDER.release()


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  The controller sees only the libraries that are loaded.

    return ThreadpoolController()
