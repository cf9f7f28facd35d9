"""The data term Σ share_i ℓ_i(z_i): the loss as the solver sees it.

A `DataTerm` gives values, slopes and curvatures. From those, `problem/minorant.py` finds the planes below it.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from ..core import TINY, Module, PyTree, by_row, fetch, jit_pass, namespace, show, take_rows, to_device
from ..core.capture import Captured, Program
from ..core.padding import idle_rows, rearrange, take


class Derivatives(NamedTuple):
    """For a vector of outputs, `slope` holds gradients and `curvature` holds Hessians."""

    value: Array
    slope: Array
    curvature: Array


class DataTerm(Module):
    """The losses ℓ_i, and each row's share of their mean. Rows with no share count as ℓ_i = 0."""

    if TYPE_CHECKING:  # It is a field of some kinds, and computed by others.

        @property
        def share(self) -> Array: ...

    @abc.abstractmethod
    def __call__(self, f: Array) -> Derivatives: ...

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of the predictions."""

    def with_idle_rows(self, count: int, at: int) -> Self:
        """The same losses, with `count` rows that have no share put in before row `at`."""
        return self.with_share(
            rearrange(lambda xp, s: xp.append(xp.pad(s[:at], (0, count)), s[at:]), self.share)
        )

    @property
    def terms(self) -> tuple[Any, ...]:
        """Those that it is a sum of. The first is that of X and y."""
        return (self,)

    def with_terms(self, terms: Iterable["DataTerm"]) -> Any:
        (only,) = terms
        return only

    def with_share(self, share: Array) -> Self:
        return dataclasses.replace(self, share=share)  # type: ignore[call-arg]

    def beside(self, f: Array) -> Derivatives:
        """Just above f. Autodiff can be wrong exactly where a formula switches, as it often does at 0."""
        return self(f + nudge(f))


class RowTerm(DataTerm):
    """Each row's loss is one function, of that row's data and prediction."""

    derivatives: "Captured | _Shifted"
    parameters: PyTree
    y: PyTree
    share: Array
    context: PyTree  # Whatever else varies by row.

    def __call__(self, f: Array) -> Derivatives:
        results = jax.vmap(self.derivatives, (None, 0, 0))(self.parameters, (self.y, self.context), f)
        return Derivatives(*(jnp.where(by_row(self.share, result) > 0, result, 0) for result in results))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.share), *self.derivatives.program.inputs[-1].shape

    def replace_rows(self, share: Array, pick: Callable[[PyTree], PyTree]) -> Self:
        """The same losses on the rows that `pick` takes from a tree of columns."""
        return dataclasses.replace(self, share=share, y=pick(self.y), context=pick(self.context))

    def on_rows(self, index: Any) -> Self:
        """The mean loss of those rows."""
        xp, share = fetch(take(self.share, index))
        return self.replace_rows(to_device(share / xp.sum(share)), lambda tree: take(tree, index))

    def with_idle_rows(self, count: int, at: int) -> Self:
        if not count:
            return self
        index = idle_rows(len(self.share), count, at)
        return self.replace_rows(
            DataTerm.with_idle_rows(self, count, at).share, lambda tree: take(tree, index)
        )

    def about(self, anchor: Array | None) -> Self:
        """f ↦ ℓ_i(anchor_i + f)."""
        if anchor is None:
            return self
        programs: dict[str, Any] = {
            name: _Shifted(own) for name, own in vars(self).items() if isinstance(own, Captured | _Shifted)
        }
        return dataclasses.replace(self, context=(self.context, anchor), **programs)

    def describe(self, row: int, f: float | list[float]) -> str:
        targets = "" if self.y is None else f"y={show(take_rows(jax.device_get(self.y), row))}, "
        return f"row {row} ({targets}f={f if isinstance(f, list) else format(f, '.6g')})"


class _Shifted(Module):
    """A program for rows whose context ends in an anchor."""

    captured: "Captured | _Shifted"

    @property
    def program(self) -> Program:
        return self.captured.program

    def __call__(self, parameters: PyTree, row: PyTree, f: Array) -> PyTree:
        y, (context, last) = row
        if jnp.shape(last) == jnp.shape(f):
            return self.captured(parameters, (y, context), last + f)
        return self.captured(parameters, (y, (context[0], context[1] + last)), f)  # The base of a section.


class ScalarTerm(RowTerm):
    """Losses of one number."""


class Section(ScalarTerm):
    """Losses of a vector, along a line. Its parameters end in the direction, and its context in the base."""


class VectorTerm(RowTerm):
    """Losses of a vector of outputs."""

    sections: Captured | _Shifted  # The derivatives in t at base + t · direction.

    @property
    def outputs(self) -> int:
        return self.shape[1]

    def section(self, base: Array, direction: Array) -> Section:
        """t ↦ ℓ_i(base_i + t · direction). All sections share one compiled program."""
        parameters, context = (self.parameters, direction), (self.context, base)
        return Section(self.sections, parameters, self.y, self.share, context)


def row_sums(terms: Array) -> Array:
    return terms if terms.ndim == 1 else jnp.sum(terms, 1)


def nudge(f: Array) -> Array:
    """A few units in the last place of f. Autodiff may be wrong exactly at a kink, but not this far off."""
    limits = jnp.finfo(f.dtype)
    return 2 * float(limits.eps) * jnp.abs(f) + 64 * float(limits.tiny) ** 0.5


class Sides(NamedTuple):
    """ℓ_i at a point, and its slopes and its values just below and just above."""

    value: Array
    below: Array
    above: Array
    lower: Array
    higher: Array

    def noise(self, share: Array) -> Array:
        """The likely error in the mean loss, if the point is known only to within those two."""
        xp, both = (
            namespace(self, share),
            (self.higher + self.lower - 2 * self.value, self.higher - self.lower),
        )
        # To first order the rows' errors cancel. What is left comes from kinks and jumps.
        bend, tilt = (share * xp.nan_to_num(xp.abs(own), posinf=0) for own in both)
        largest = xp.maximum(xp.max(tilt), TINY)
        return xp.sum(bend) / 4 + largest * xp.sqrt(xp.sum((tilt / largest) ** 2)) / 2


@jit_pass
def sides(loss: DataTerm, f: Array, radius: Array) -> Sides:
    """The slopes are taken at least `radius` away from f."""
    radius = radius + nudge(f)
    at = jax.vmap(loss)(jnp.stack([f, f - radius, f + radius]))
    return Sides(at.value[0], at.slope[1], at.slope[2], at.value[1], at.value[2])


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
