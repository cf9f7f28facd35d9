"""Names for the kinds of value that pass between the layers."""

from collections.abc import Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
from jax import Array

P = ParamSpec("P")
T = TypeVar("T")

PyTree = Any  # Arrays in any nest of tuples, dicts and modules.
Batch = Any  # Rows as a user holds them: an array, a list, a table, or a dict or tuple of those.
Tensor = Array | np.ndarray  # On the device, on the host, or traced.
Scalar = Tensor | np.number | np.bool_ | float
Numbers = Scalar | Sequence[Any]  # What a user may write for a number, or for a vector.
Index = Tensor | int | slice | Sequence[Any]  # Whatever may index an array.
Key = Array | np.ndarray | int | None  # A JAX key, or a seed.
