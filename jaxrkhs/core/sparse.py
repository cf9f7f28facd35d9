"""SciPy's sparse matrices and arrays, which stand for their dense form."""

import math
from typing import Any

import numpy as np

from ..linalg.memory import available_bytes, show_bytes
from .arrays import working_dtype
from .errors import TooLargeError

# The dense form, and the copies that checking, sorting and casting it hold at one time.
_COPIES = 6


def is_sparse(value: Any) -> bool:
    return hasattr(value, "toarray")


def densified(value: Any, name: str) -> Any:
    """A sparse value as a NumPy array, if that fits in memory. Any other value as it is."""
    if not is_sparse(value):
        return value
    need = _COPIES * math.prod(value.shape) * max(value.dtype.itemsize, working_dtype().itemsize)
    if need > 2**26 and need > (free := available_bytes()):
        raise TooLargeError(
            f"{name} is sparse, with shape {value.shape}. Kernels work on its dense form, which needs "
            f"{show_bytes(need)}, and {show_bytes(free)} of memory is free. Reduce the columns first, as "
            "with scikit-learn's TruncatedSVD, or pass fewer rows at a time."
        )
    return np.asarray(value.toarray())
