"""SciPy's sparse matrices and arrays, which stand for their dense form."""

import math
from typing import Any

import numpy as np

from .arrays import working_dtype
from .memory import require_room

# The dense form, and the copies that checking, sorting and casting it hold at one time.
_COPIES = 6


def is_sparse(value: Any) -> bool:
    return hasattr(value, "toarray")


def densified(value: Any, name: str) -> Any:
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
