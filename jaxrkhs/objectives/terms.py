"""Several terms as one, on a vector that holds all the numbers that they observe."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import by_row, epsilon
from ..core.padding import rearrange
from .term import DataTerm, Derivatives, row_sums

Shape = tuple[int, ...]
_ROUNDINGS = 16  # Of a bound. A miss this small counts as none.


def split(v: Array, shapes: Iterable[Shape]) -> list[Array]:
    """The leading entries of v, as arrays of these shapes."""
    parts, start = [], 0
    for shape in shapes:
        parts.append(v.ravel()[start : (start := start + math.prod(shape))].reshape(shape))
    return parts


def join(parts: Sequence[Any], shape: Shape, xp: Any = jnp) -> Array:
    """The inverse of `split`. Any further entries are 0."""
    flat = xp.concatenate([part.ravel() for part in parts])
    return xp.pad(flat, (0, math.prod(shape) - len(flat))).reshape(shape)


def each_term(loss: DataTerm | None, *arrays: Any) -> Iterable[tuple[Any, ...]]:
    """Each term, with its part of each array. A loss that has been left out counts as one term."""
    if loss is None:
        return [(None, *arrays)]
    shapes = [term.shape for term in loss.terms]
    return zip(loss.terms, *(split(v, shapes) for v in arrays), strict=True)


class Terms(DataTerm):
    """A row that observes q numbers becomes q rows here. Each has that row's share, and 1/q of its loss."""

    parts: tuple[DataTerm, ...]
    levels: tuple[bool, ...] = eqx.field(static=True)  # Whether an intercept moves each one's predictions.
    idle: int = eqx.field(static=True, default=0)

    @property
    def terms(self) -> tuple[Any, ...]:
        return self.parts

    @property
    def shape(self) -> Shape:
        return (sum(math.prod(term.shape) for term in self.parts) + self.idle,)

    @property
    def share(self) -> Array:
        return self.spread([term.share for term in self.parts])

    def spread(self, rows: Sequence[Array]) -> Array:
        """From a number for each row of each term."""

        def flat(xp: Any, *rows: Array) -> Array:
            pairs = zip(rows, self.parts, strict=True)
            return join([xp.repeat(own, math.prod(term.shape[1:])) for own, term in pairs], self.shape, xp)

        return rearrange(flat, *rows)

    def __call__(self, f: Array) -> Derivatives:
        """`curvature` has only the diagonal."""
        found = [term(own) for term, own in each_term(self, f)]
        values = self.spread([at.value / (at.slope.size // len(at.slope)) for at in found])
        diagonals = [jnp.diagonal(H, 0, 1, 2) if H.ndim > 2 else H for _, _, H in found]
        return Derivatives(values, join([at.slope for at in found], f.shape), join(diagonals, f.shape))

    def with_share(self, share: Array) -> Self:
        def own(j: int) -> Array:
            return rearrange(lambda xp, v: split(v, shapes)[j].reshape(shapes[j][0], -1)[:, 0], share)

        shapes = [term.shape for term in self.parts]
        return self.with_terms([term.with_share(own(j)) for j, term in enumerate(self.parts)])

    def with_terms(self, terms: Iterable[DataTerm]) -> Self:
        return dataclasses.replace(self, parts=tuple(terms))

    def with_idle_rows(self, count: int, at: int) -> Self:
        return dataclasses.replace(self, idle=self.idle + count)


class Bounds(DataTerm):
    """The constraint low ≤ z ≤ high, on arrays of shape (n, q).

    Its value is 0, so the objective leaves it out. For the solver, a miss of 1 + t times what is `allowed`
    costs `price` · t (1 + t), which keeps any such point from counting as converged.
    """

    low: Array
    high: Array
    share: Array
    allowed: Any = None
    price: Any = None

    @property
    def shape(self) -> Shape:
        return self.low.shape

    def with_idle_rows(self, count: int, at: int) -> Self:
        free = lambda bound, far: rearrange(lambda xp, v: xp.insert(v, np.full(count, at), far, 0), bound)
        return (
            dataclasses.replace(
                DataTerm.with_idle_rows(self, count, at),
                low=free(self.low, -np.inf),
                high=free(self.high, np.inf),
            )
            if count
            else self
        )

    def misses(self, z: Array) -> Array:
        return jnp.maximum(jnp.maximum(self.low - z, z - self.high), 0)

    def tolerance(self, z: Array) -> Array:
        """What is allowed, and the rounding of the nearest bound."""
        return self.allowed + _ROUNDINGS * epsilon(z) * jnp.abs(jnp.clip(z, self.low, self.high))

    def __call__(self, f: Array) -> Derivatives:
        zeros = jnp.zeros_like(f)
        if self.price is None:
            return Derivatives(zeros[:, 0], zeros, zeros)
        t = jnp.maximum(self.misses(f) / self.tolerance(f) - 1, 0) * (by_row(self.share, f) > 0)
        slope = jnp.where(t > 0, self.price * (1 + 2 * t) / self.tolerance(f), 0)
        return Derivatives(row_sums(self.price * t * (1 + t)), jnp.where(f < self.low, -slope, slope), zeros)


def violations(loss: DataTerm, z: Array, error: Array | None = None) -> tuple[Array, Array]:
    """The most by which a constraint is missed beyond `error`; and the same in units of its tolerance."""
    found = [(jnp.zeros((), z.dtype),) * 2]
    for term, own, doubt in each_term(loss, z, jnp.zeros_like(z) if error is None else error):
        if isinstance(term, Bounds):
            misses = term.misses(own) - doubt
            found.append((jnp.max(misses), jnp.max(misses / term.tolerance(own))))
    most, relative = jnp.max(jnp.array(found), 0)
    return most, relative


def inward(loss: DataTerm, z: Array, error: Array) -> Array:
    """A shift of z towards each nearer bound, so that meeting it then leaves room for that error."""

    def own(term: DataTerm, z: Array, error: Array) -> Array:
        if not isinstance(term, Bounds):
            return jnp.zeros_like(z)
        room = jnp.clip(error - term.tolerance(z) / 2, 0, (term.high - term.low) / 2)
        return jnp.where(z - term.low < term.high - z, -room, room)

    return join([own(*each) for each in each_term(loss, z, error)], z.shape)
