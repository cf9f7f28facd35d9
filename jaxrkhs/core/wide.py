"""Numbers that keep float64's digits, where the working precision is float32."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental
import numpy as np

from .arrays import working_dtype


def in_precision(dtype: Any) -> AbstractContextManager[Any]:
    """Within it, and in this thread alone, that is the working precision."""
    home = jax if hasattr(jax, "enable_x64") else jax.experimental  # It moved in JAX 0.8.
    return home.enable_x64(bool(dtype == np.float64))


def is_wide(array: Any) -> bool:
    """Whether this is a host array with more digits than a device array would have."""
    return isinstance(array, np.ndarray) and array.dtype == np.float64 != working_dtype()
