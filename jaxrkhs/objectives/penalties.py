"""Penalties Q(r) on the norm r = ‖f‖."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import as_parameter, working_dtype
from ..core.module import Module
from ..core.userfunction import explain_tracing


class Ridge(Module):
    """Q(r) = lam r²."""

    lam: Array

    def __init__(self, lam: Any) -> None:
        self.lam = as_parameter(lam, "penalty (λ)", sign="nonnegative")

    def __call__(self, r: Array) -> Array:
        return self.lam * r**2


def as_penalty(penalty: Any) -> Callable[[Array], Array]:
    """A number λ stands for Ridge(λ)."""
    return penalty if callable(penalty) else Ridge(penalty)


def as_ridge(penalty: Any) -> Ridge:
    """The ridge penalty that `penalty` is, found by probing if it is a function."""
    ridge = as_penalty(penalty)
    if not isinstance(ridge, Ridge):
        r = np.concatenate([[1, 0], np.geomspace(1e-12, 1e12, 400)]).astype(working_dtype())
        with explain_tracing("penalty"):
            values = np.asarray(jax.vmap(lambda r: jnp.reshape(penalty(r), ()))(r), float)
        expected = values[0] * r.astype(float) ** 2
        limits = np.finfo(r.dtype)
        in_range = ~(np.abs(expected) >= float(limits.max))
        wrong = in_range & ~np.isclose(values, expected, 64 * float(limits.eps), 64 * float(limits.tiny))
        if wrong.any():
            raise ValueError(
                f"penalty is not of the form λ r²: Q(1) = {values[0]:.6g}, but Q({r[wrong][0]:.3g}) = "
                f"{values[wrong][0]:.6g}. fit solves ridge penalties, so pass a number λ. "
                "rk.objective accepts any Q."
            )
        ridge = Ridge(values[0])
    ridge = Ridge(ridge.lam)  # In the working precision, and checked again in case it was edited.
    if float(ridge.lam) < np.finfo(ridge.lam.dtype).tiny:
        raise ValueError(
            f"penalty (λ) is {float(ridge.lam):g}. fit needs λ > 0; to nearly interpolate, "
            "pass a small value such as 1e-8 and use float64."
        )
    return ridge
