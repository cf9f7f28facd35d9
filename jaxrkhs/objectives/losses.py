"""The built-in losses. Each is a function of one sample: its target y and the prediction f."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Module, Numbers, PyTree, fetch, frozen, if_concrete, show_shapes, surely
from ..core.checks import as_parameter, first_bad_row

__all__ = ["Absolute", "EpsilonInsensitive", "Expectile", "Huber", "Pinball", "Poisson", "Squared"]
__all__ += ["Hinge", "Logistic", "Softmax", "SquaredHinge", "ZeroOne"]

LossLike = Callable[..., Any] | Sequence[Callable[..., Any]]  # loss(y, f), or a function of f for each row.


class Loss(Module):
    """A loss with learnable fields and a range of valid targets."""

    @abc.abstractmethod
    def __call__(self, y: Array, f: Array) -> Array: ...

    def _targets(self, y: PyTree, outputs: int | None) -> PyTree:
        """`y` as one checked array. With several outputs, the loss is summed over them."""
        (first, *others), shared = jax.tree.leaves(y), {p.shape for p in jax.tree.leaves(self)} - {()}
        if shared - {(outputs,)}:
            raise ValueError(f"{self!r} has a value for each output, so pass outputs={max(shared)[0]}.")
        width = first.size // len(first)
        if others or not (width == (outputs or 1) or (width == 1 and shared)):
            each = f"{outputs} numbers" if outputs else "one number"
            hint = "" if outputs else " For several targets, pass outputs."
            raise ValueError(f"y has shape {show_shapes(y)}, but {self!r} needs {each} for each row.{hint}")
        y = first.reshape(len(first), *((width,) if width > 1 else ()))
        if_concrete(self._check)(fetch(frozen(y))[1])
        return y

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

    def __init__(self, delta: Numbers = 1.0) -> None:
        self.delta = as_parameter(delta, "delta")

    def __call__(self, y: Array, f: Array) -> Array:
        size = jnp.abs(y - f)
        return jnp.where(size <= self.delta, (y - f) ** 2 / 2, self.delta * (size - self.delta / 2))


class _Asymmetric(Loss):
    tau: Array

    def __init__(self, tau: Numbers = 0.5) -> None:
        self.tau = as_parameter(tau, "tau", sign="finite", vector=True)
        _, levels = fetch(self.tau)
        if surely(((levels <= 0) | (levels >= 1)).any()):
            raise ValueError(f"tau is {tau}. It must lie strictly between 0 and 1; write 90% as 0.9.")

    def _weight(self, y: Array, f: Array) -> Array:
        return jnp.where(y >= f, self.tau, 1 - self.tau)


class Pinball(_Asymmetric):
    """tau |r| for r ≥ 0 and (1 − tau) |r| below, with r = y − f. It fits the tau quantile."""

    def __init__(self, tau: Numbers = 0.5) -> None:
        super().__init__(tau)

    def __call__(self, y: Array, f: Array) -> Array:
        return self._weight(y, f) * jnp.abs(y - f)


class Expectile(_Asymmetric):
    """tau r² for r ≥ 0 and (1 − tau) r² below, with r = y − f."""

    def __init__(self, tau: Numbers = 0.5) -> None:
        super().__init__(tau)

    def __call__(self, y: Array, f: Array) -> Array:
        return self._weight(y, f) * (y - f) ** 2


class EpsilonInsensitive(Loss):
    """max(|y − f| − epsilon, 0)."""

    epsilon: Array

    def __init__(self, epsilon: Numbers = 0.1) -> None:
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
    """1 where y f ≤ 0 and otherwise 0, for y = ±1. Its fit is heuristic."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.where(y * f <= 0, 1.0, 0.0)


class Softmax(Loss):
    """log Σ_j exp(f_j) − f_y, for a class number y from 0 to outputs − 1."""

    def __call__(self, y: Array, f: Array) -> Array:
        own = jnp.take_along_axis(jnp.asarray(f), jnp.asarray(y).astype(int)[..., None], -1)
        return jax.nn.logsumexp(f - own, -1)

    def _targets(self, y: PyTree, outputs: int | None) -> PyTree:
        if outputs is None or outputs < 2:
            raise ValueError(f"outputs is {outputs}, but Softmax() needs one output for each of its classes.")
        y = super()._targets(y, None) if np.ndim(y) < 2 or y.shape[1] == 1 else None
        if y is None:
            raise ValueError("y has several columns, but Softmax() needs class numbers. Pass y.argmax(1).")
        xp, values = fetch(frozen(y))
        need = f"class numbers from 0 to {outputs - 1}. Pass np.unique(y, return_inverse=True)[1]"
        self._refuse(values, ~xp.isin(values, np.arange(outputs)), need)
        return y


class Poisson(Loss):
    """exp(f) − y f: the negative log-likelihood of a count y with mean exp(f), less a constant."""

    def __call__(self, y: Array, f: Array) -> Array:
        return jnp.exp(f) - y * f

    def _check(self, y: np.ndarray) -> None:
        self._refuse(y, y < 0, "counts, which are at least 0. Drop that row or choose another loss")
