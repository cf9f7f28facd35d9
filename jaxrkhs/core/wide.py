"""Numbers that keep float64's digits, where the working precision is float32."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental
import numpy as np

from .arrays import working_dtype


def in_float64() -> AbstractContextManager[Any]:
    """Within it, and in this thread alone, the working precision is float64."""
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)  # It moved in JAX 0.8.


def is_wide(array: Any) -> bool:
    """Whether this is a host array with more digits than a device array would have."""
    return isinstance(array, np.ndarray) and array.dtype == np.float64 != working_dtype()
