"""The arguments `intercept` and `basis`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    PyTree,
    row_spec,
)
from ..kernels.explicit import features
from ..problem.whitening import ObservedBasis, make_trend
from ..space.trend import Trend, basis_kernel
from .sites import Observations


class Unpenalised(NamedTuple):
    """The arguments `intercept` and `basis`. Each is shared by the outputs, or has an entry for each."""

    intercept: tuple[bool, ...]
    functions: tuple[Callable[..., Any] | None, ...]

    @classmethod
    def of(cls, intercept: Any, basis: Any, outputs: int | None) -> "Unpenalised":
        flags, functions = (tuple(v) if isinstance(v, list | tuple) else (v,) for v in (intercept, basis))
        if not all(isinstance(flag, bool | np.bool_) for flag in flags):
            raise TypeError(f"intercept is {intercept!r}. Pass True to fit a constant, or False.")
        if not all(fn is None or callable(fn) for fn in functions):
            raise TypeError(f"basis is {basis!r:.60}. Pass a function of one point, such as lambda x: x[:2].")
        for name, given in (("intercept", intercept), ("basis", basis)):
            if isinstance(given, list | tuple) and len(given) != outputs:
                raise ValueError(
                    f"{name} lists {len(given)} entries, but outputs is {outputs}. A list has one for each "
                    "output; for several functions of one output, return a vector from one basis."
                )
        return cls(
            tuple(map(bool, flags if len(set(flags)) > 1 else flags[:1])),
            functions if any(functions) else (None,),
        )

    @property
    def is_shared(self) -> bool:
        return len(self.intercept) == len(self.functions) == 1

    @property
    def kernel(self) -> Any:
        """One whose features are the basis; or None."""
        given = [fn for fn in self.functions if fn is not None]
        return basis_kernel(partial(_values, *given)) if given else None

    def mask(self, trend: Trend | None, outputs: int) -> np.ndarray:
        """Which outputs have the intercept, and each function of the basis."""
        rows = [np.broadcast_to(self.intercept, (1, outputs))]
        for j, fn in enumerate(self.functions):
            if fn is not None and trend:
                values, _, source = trend.like
                kernel = basis_kernel(partial(_values, fn))._bound(row_spec(values), source.columns)
                own = np.arange(outputs) == j if len(self.functions) > 1 else True
                rows.append(
                    np.broadcast_to(own, (jax.eval_shape(features, kernel, values).shape[1], outputs))
                )
        return np.concatenate(rows)

    def observed(self, seen: Observations) -> ObservedBasis:
        sites, trend = None, None
        if (kernel := self.kernel) is not None:
            kernel, sites = seen.sites(kernel)
            trend = make_trend(kernel, sites.points[min(sites.points)])
        return ObservedBasis.of(trend, sites, seen.weights, self.mask(trend, seen.weights.outputs))


def _values(*arguments: Any) -> Array:
    *functions, x = arguments
    with jax.disable_jit():  # It unrolls loops, which a file could not hold.
        return jnp.concatenate([_flat(fn, x) for fn in functions])


def _flat(fn: Callable[..., Any], x: PyTree) -> Array:
    """A point with one coordinate is a vector of length 1, or else a number."""
    try:
        result = fn(x)
    except (TypeError, ValueError):
        if getattr(x, "shape", None) != (1,):
            raise
        result = fn(x[0])
    if not (leaves := jax.tree.leaves(result)) or not sum(map(jnp.size, leaves)):
        raise ValueError(f"basis returned {result!r}. It must return at least one number for a point.")
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in leaves])
