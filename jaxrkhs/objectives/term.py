"""The data term Σ share_i ℓ_i(z_i): the loss as the solver sees it.

A `DataTerm` gives values, slopes and curvatures. From those, `problem/minorants.py` finds the lines below it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..core import Module, PyTree, by_row, jit_pass, show, take_rows
from ..core.capture import Captured
from ..core.padding import idle_rows, rearrange, take


class Derivatives(NamedTuple):
    """For a vector of outputs, `slope` holds gradients and `curvature` holds Hessians."""

    value: Array
    slope: Array
    curvature: Array


class DataTerm(Module):
    """The losses ℓ_i, and each row's share of their mean. Rows with no share count as ℓ_i = 0."""

    derivatives: Captured
    parameters: PyTree
    y: PyTree
    share: Array
    context: PyTree  # Whatever else varies by row.

    def __call__(self, f: Array) -> Derivatives:
        results = jax.vmap(self.derivatives, (None, 0, 0))(self.parameters, (self.y, self.context), f)
        return Derivatives(*(jnp.where(by_row(self.share, result) > 0, result, 0) for result in results))

    def beside(self, f: Array) -> Derivatives:
        """Just above f. Autodiff can be wrong exactly where a formula switches, as it often does at 0."""
        return self(f + nudge(f))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the predictions."""
        return len(self.share), *self.derivatives.program.inputs[-1].shape

    def replace_rows(self, share: Array, pick: Callable[[PyTree], PyTree]) -> Self:
        """The same losses on the rows that `pick` takes from a tree of columns."""
        return dataclasses.replace(self, share=share, y=pick(self.y), context=pick(self.context))

    def with_idle_rows(self, count: int, at: int) -> Self:
        """The same losses, with `count` repeats that have no share put in before row `at`."""
        if not count:
            return self
        index = idle_rows(len(self.share), count, at)
        share = rearrange(lambda xp, s: xp.append(xp.pad(s[:at], (0, count)), s[at:]), self.share)
        return self.replace_rows(share, lambda tree: take(tree, index))

    def describe(self, row: int, f: float | list[float]) -> str:
        targets = "" if self.y is None else f"y={show(take_rows(jax.device_get(self.y), row))}, "
        return f"row {row} ({targets}f={f if isinstance(f, list) else format(f, '.6g')})"


class ScalarTerm(DataTerm):
    """Losses of one number."""


class VectorTerm(DataTerm):
    """Losses of a vector of outputs."""

    sections: Captured  # The derivatives in t at base + t · direction.

    @property
    def outputs(self) -> int:
        return self.shape[1]

    def section(self, base: Array, direction: Array) -> ScalarTerm:
        """t ↦ ℓ_i(base_i + t · direction). All sections share one compiled program."""
        parameters, context = (self.parameters, direction), (self.context, base)
        return ScalarTerm(self.sections, parameters, self.y, self.share, context)


def nudge(f: Array) -> Array:
    """A few units in the last place of f. Autodiff may be wrong exactly at a kink, but not this far off."""
    limits = jnp.finfo(f.dtype)
    return 2 * float(limits.eps) * jnp.abs(f) + 64 * float(limits.tiny) ** 0.5


class Sides(NamedTuple):
    """ℓ_i at a point, and its slopes just below and just above."""

    value: Array
    below: Array
    above: Array


@jit_pass
def sides(loss: ScalarTerm, f: Array, radius: Array) -> Sides:
    """The slopes are taken at least `radius` away from f."""
    radius = radius + nudge(f)
    at = jax.vmap(loss)(jnp.stack([f, f - radius, f + radius]))
    return Sides(at.value[0], at.slope[1], at.slope[2])


@jit_pass
def mean_loss(loss: DataTerm, f: Array) -> Array:
    """The weighted mean of ℓ_i(f_i). Its derivatives are taken just beside f, and so hold at kinks too."""
    fixed, frozen = jax.lax.stop_gradient((f, loss))
    step = nudge(fixed)
    beside = loss(f + jnp.where(by_row(jnp.isfinite(frozen(fixed + step).value), f), step, -step)).value
    change = jnp.where(jnp.isfinite(beside), beside - jax.lax.stop_gradient(beside), 0)
    return jnp.sum(loss.share * (frozen(fixed).value + change))


@jit_pass
def row_values(loss: DataTerm, f: Array) -> Array:
    return loss(f).value


@jit_pass
def row_derivatives(loss: DataTerm, f: Array) -> Derivatives:
    return loss(f)
