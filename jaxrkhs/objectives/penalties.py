"""Penalties Q(r) on the norm r = ‖f‖."""

import abc
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    Numbers,
    Scalar,
    Tensor,
    eagerly,
    fetch,
    in_callers_precision,
    is_traced,
    jit_briefly,
    to_device,
    working_dtype,
)
from ..core.capture import Captured
from ..core.checks import as_parameter
from ..core.module import Module
from ..core.retracing import capture_for_keeps
from ..core.userfunction import explain_tracing, require_instance

PenaltyLike = Scalar | Callable[..., Any]  # A number λ stands for λ‖f‖².

_CHUNK = 4096


class Penalty(Module):
    """A nondecreasing function of the norm, applied elementwise."""

    @abc.abstractmethod
    def __call__(self, r: Array) -> Array: ...


class Ridge(Penalty):
    """Q(r) = lam r²."""

    lam: Array

    def __init__(self, lam: Numbers) -> None:
        self.lam = as_parameter(lam, "penalty (λ)", sign="nonnegative")

    def __call__(self, r: Array) -> Array:
        return self.lam * r**2


class Norm(Penalty):
    """Q(r) = c r. From some c upwards, the fit is exactly f = 0."""

    c: Array

    def __init__(self, c: Numbers) -> None:
        self.c = as_parameter(c, "c", sign="nonnegative")

    def __call__(self, r: Array) -> Array:
        return self.c * r


class Ball(Penalty):
    """Q(r) = 0 up to r = radius and ∞ beyond: the constraint ‖f‖ ≤ radius."""

    radius: Array

    def __init__(self, radius: Numbers) -> None:
        self.radius = as_parameter(radius, "radius", sign="nonnegative")

    def __call__(self, r: Array) -> Array:
        return jnp.where(r <= self.radius, 0.0, jnp.inf)


class Custom(Penalty):
    """A user's function, with the values that it read when it was recorded."""

    captured: Captured

    def __call__(self, r: Array) -> Array:
        r = jnp.asarray(r, float)
        return jax.vmap(self.captured)(r.ravel()).reshape(r.shape)

    def __repr__(self) -> str:
        return "<function>"


class Multiple(Penalty):
    penalty: Penalty
    factor: Array

    def __call__(self, r: Array) -> Array:
        return self.factor * self.penalty(r)


def multiple(Q: Penalty, factor: Scalar) -> Penalty:
    """factor · Q, for a factor above 0."""
    if isinstance(Q, Ridge | Norm):
        return jax.tree.map(lambda weight: to_device(fetch(weight)[1] * factor), Q)
    return Q if isinstance(Q, Ball) else Multiple(Q, to_device(factor))


def as_penalty(penalty: Any) -> Penalty:
    """A number λ stands for Ridge(λ)."""
    if isinstance(penalty, Custom):
        return penalty
    if type(penalty) in (Ridge, Norm, Ball):
        return type(penalty)(*jax.tree.leaves(penalty))  # In the working precision, and checked again.
    require_instance(penalty, "penalty", "1.0")
    if penalty is None:
        raise TypeError("penalty is None. Pass a number λ such as 1e-3, a function of ‖f‖, or 0 for none.")
    if not callable(penalty):
        return Ridge(penalty)
    with explain_tracing("penalty"), in_callers_precision():
        return Custom(capture_for_keeps(partial(_value, penalty), jax.ShapeDtypeStruct((), working_dtype())))


def _value(penalty: Callable[..., Numbers], r: Array) -> Array:
    result = penalty(r)
    if result is None or np.size(result) != 1:
        raise ValueError(f"penalty returned {result!r}. It must return one number for the norm r.")
    return jnp.asarray(result).reshape(()).astype(r.dtype)


@eagerly
def tabulate(Q: Penalty, r: Numbers) -> np.ndarray:
    """Q at any number of points, in one compiled size."""
    padded = np.resize(np.asarray(r, working_dtype()), (-(-np.size(r) // _CHUNK), _CHUNK))
    values = np.concatenate([_apply(Q, chunk) for chunk in padded], dtype=float)
    return values[: np.size(r)].reshape(np.shape(r))


@jit_briefly
def _apply(Q: Penalty, r: Array) -> Array:
    return Q(r)


def radii() -> np.ndarray:
    """0, and a geometric grid over the norms whose squares the working precision holds."""
    top = float(np.finfo(working_dtype()).max) ** 0.45
    inner = np.geomspace(1e-12, 1e12, _CHUNK - 257)
    grid = np.concatenate([[0], np.geomspace(1 / top, 9e-13, 128), inner, np.geomspace(2e12, top, 128)])
    return grid.astype(working_dtype()).astype(float)


def ridge_weight(Q: Penalty) -> Any:
    """λ if Q(r) = λ r² with λ > 0, and otherwise None. Raises if Q is no valid penalty."""
    limits = np.finfo(working_dtype())
    if is_traced(Q):
        return Q.lam if isinstance(Q, Ridge) else None
    if isinstance(Q, Ridge):
        return float(Q.lam) if float(Q.lam) >= limits.tiny else None
    r = radii()
    values, lam = tabulate(Q, r), float(tabulate(Q, 1.0))
    if not np.isfinite(values[0]):
        raise ValueError(f"penalty is {values[0]} at r = 0, where it must be finite. For log r, use log1p.")
    require_nondecreasing(Q, r, values)
    if not limits.tiny <= lam < np.inf:
        return None
    expected = lam * r**2
    agree = np.isclose(values, expected, 64 * float(limits.eps), 64 * float(limits.tiny))
    return lam if np.all(agree | (expected >= limits.max)) else None


def is_valid(Q: Penalty) -> Array | bool:
    """The checks of `ridge_weight`, which has already raised unless the penalty is traced."""
    if not is_traced(Q):
        return True
    if isinstance(Q, Ridge):
        return Q.lam > 0
    r = radii()[radii() < 1e9]
    values = Q(to_device(r))
    falls = _falls(jnp, values, jax.lax.cummax(values), Q(to_device(1)))
    return jnp.isfinite(values[0]) & ~jnp.any(jnp.isnan(values) | falls)


def _falls(xp: ModuleType, values: Tensor, highest: Tensor, at_one: Tensor) -> Any:
    size = xp.abs(xp.nan_to_num(xp.append(values, at_one), posinf=0, neginf=0))
    return values < highest - 16 * np.finfo(working_dtype()).eps * (size[:-1] + size[-1])


def require_nondecreasing(Q: Penalty, r: np.ndarray, values: np.ndarray) -> None:
    """Raise if `values`, which are Q at the ascending points r, fall by more than their rounding."""
    # Far out, a formula such as r³ / (1 + r³) may overflow.
    if (undefined := np.isnan(values) & (r < 1e9)).any():
        raise ValueError(
            f"penalty is nan at r = {r[undefined][0]:.6g}. Define it for all r ≥ 0; where you mean a "
            "constraint, return jnp.inf, as in jnp.where(r <= R, 0, jnp.inf)."
        )
    highest = np.fmax.accumulate(values)
    if (falls := _falls(np, values, highest, tabulate(Q, 1.0)) & (r < 1e12)).any():
        low = int(np.argmax(falls))
        high = int(np.argmax(values >= highest[low]))
        raise ValueError(
            f"penalty decreases: Q({r[high]:.6g}) = {values[high]:.8g}, but Q({r[low]:.6g}) = "
            f"{values[low]:.8g}. The representer theorem needs a nondecreasing Q; otherwise the optimum "
            "can lie outside the span of the data."
        )
