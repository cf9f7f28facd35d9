"""The built-in losses. Each is a function of one sample: its target y and the prediction f."""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import as_parameter, first_bad_row, is_traced
from ..core.module import Module


class Loss(Module):
    """A loss with learnable fields and a range of valid targets."""

    @abc.abstractmethod
    def __call__(self, y: Array, f: Array) -> Array: ...

    def _check(self, y: np.ndarray) -> None:
        """Raise if a target is out of range."""

    def _refuse(self, y: np.ndarray, bad: np.ndarray, need: str) -> None:
        if (row := first_bad_row(bad)) is not None:
            raise ValueError(f"y has {y[bad][0]!s} in row {row}, but {self!r} needs {need}.")


class Squared(Loss):
    """(y − f)²."""

    def __call__(self, y: Array, f: Array) -> Array:
        return (y - f) ** 2


class Absolute(Loss):
    """|y − f|."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.abs(y - f)


class Huber(Loss):
    """r² / 2 for |r| ≤ delta and delta (|r| − delta / 2) beyond, with r = y − f."""

    delta: Array

    def __init__(self, delta: Any = 1.0) -> None:
        self.delta = as_parameter(delta, "delta")

    def __call__(self, y: Array, f: Array) -> Array:
        size = jnp.abs(y - f)
        return jnp.where(size <= self.delta, (y - f) ** 2 / 2, self.delta * (size - self.delta / 2))


class _Asymmetric(Loss):
    tau: Array

    def __init__(self, tau: Any = 0.5) -> None:
        self.tau = as_parameter(tau, "tau", sign="finite")
        if not is_traced(self.tau) and not 0 < float(self.tau) < 1:
            raise ValueError(f"tau is {tau}. It must lie strictly between 0 and 1; write 90% as 0.9.")

    def _weight(self, y: Array, f: Array) -> Array:
        return jnp.where(y >= f, self.tau, 1 - self.tau)


class Pinball(_Asymmetric):
    """tau |r| for r ≥ 0 and (1 − tau) |r| below, with r = y − f. It fits the tau quantile."""

    def __init__(self, tau: Any = 0.5) -> None:
        super().__init__(tau)

    def __call__(self, y: Array, f: Array) -> Array:
        return self._weight(y, f) * jnp.abs(y - f)


class Expectile(_Asymmetric):
    """tau r² for r ≥ 0 and (1 − tau) r² below, with r = y − f."""

    def __init__(self, tau: Any = 0.5) -> None:
        super().__init__(tau)

    def __call__(self, y: Array, f: Array) -> Array:
        return self._weight(y, f) * (y - f) ** 2


class EpsilonInsensitive(Loss):
    """max(|y − f| − epsilon, 0)."""

    epsilon: Array

    def __init__(self, epsilon: Any = 0.1) -> None:
        self.epsilon = as_parameter(epsilon, "epsilon", sign="nonnegative")

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.maximum(jnp.abs(y - f) - self.epsilon, 0)


class _Margin(Loss):
    def _check(self, y: np.ndarray) -> None:
        self._refuse(y, (y != 1) & (y != -1), "labels −1 and +1. Pass np.where(y == positive_class, 1, -1)")


class Hinge(_Margin):
    """max(1 − y f, 0), for y = ±1."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.maximum(1 - y * f, 0)


class SquaredHinge(_Margin):
    """max(1 − y f, 0)², for y = ±1."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.maximum(1 - y * f, 0) ** 2


class Logistic(_Margin):
    """log(1 + exp(−y f)), for y = ±1."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.logaddexp(0, -y * f)


class ZeroOne(_Margin):
    """1 where y f ≤ 0 and otherwise 0, for y = ±1. It is not convex: use it to score, not to fit."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.where(y * f <= 0, 1.0, 0.0)


class Poisson(Loss):
    """exp(f) − y f: the negative log-likelihood of a count y with mean exp(f), less a constant."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.exp(f) - y * f

    def _check(self, y: np.ndarray) -> None:
        self._refuse(y, y < 0, "counts, which are at least 0. Drop that row or choose another loss")
