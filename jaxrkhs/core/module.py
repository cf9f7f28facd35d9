"""A pytree base class whose repr shows values."""

import dataclasses
from typing import Any, SupportsIndex

import equinox as eqx
import jax
import numpy as np

from .pickling import reduce_by_value
from .tracing import is_traced


class Module(eqx.Module):
    """An immutable pytree. Its leaves are arrays and everything else is static."""

    def __hash__(self) -> int:
        # By identity, since arrays have no hash. jax.jit(model) needs one.
        return id(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return reduce_by_value(self) if self._holds_code() else object.__reduce_ex__(self, protocol)

    def _holds_code(self) -> bool:
        """Whether its class, or a field that is not a `Module`, may be a user's code."""
        return not type(self).__module__.startswith("jaxrkhs.")

    def __repr__(self) -> str:
        fields = (f"{f.name}={show(getattr(self, f.name))}" for f in dataclasses.fields(self) if f.repr)
        return f"{type(self).__name__}({', '.join(fields)})"


def show(value: object) -> str:
    """Small arrays by value, large ones by shape."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(show, value)) + "," * (len(value) == 1) + ")"
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return repr(value)
    if is_traced(value) or value.size > 12:
        return f"{value.dtype}{list(value.shape)}"
    array = np.asarray(value)
    if array.ndim:
        return "[" + ", ".join(map(show, array)) + "]"
    return repr(float(f"{array:.6g}")) if array.dtype.kind == "f" else str(array)
