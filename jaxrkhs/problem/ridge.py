"""What a method is asked to solve. Every other penalty is reduced to a sequence of these."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Scalar, by_row, fetch, norm, safe_divide, to_device
from ..objectives.probe.survey import Survey
from ..objectives.term import DataTerm
from ..operators.span import Evaluation, Span, by_kernel
from .basis import Basis

Point = tuple[Array, Array]  # α and β.


class Start(NamedTuple):
    point: Point | None = None
    lam: Scalar | None = None  # The λ whose ridge fit that point is, if it is known.


class RidgeProblem(NamedTuple):
    """Minimise Σ share_i ℓ_i(z_i) + lam αᵀKα over α and β, where z = Kα + Bβ + offset."""

    loss: DataTerm
    spans: tuple[Span, ...]  # One that all outputs share, or one each.
    basis: Basis
    share: Array
    lam: Array
    survey: Survey
    offset: Array | None = None  # Only the problem of a working set has one.

    @property
    def bare(self) -> "RidgeProblem":
        """Without the loss's code. A program that takes only this is compiled once for all losses."""
        return RidgeProblem(None, *self[1:])  # type: ignore[arg-type]

    @property
    def shared(self) -> "RidgeProblem":
        """`bare`, unless the loss is assembled from terms, whose pieces read them."""
        return self if self.survey.assembled else self.bare

    @property
    def level(self) -> Array:
        """The change in the predictions that an intercept makes, if that is one number; or else zeros."""
        plain = not (self.survey.assembled or self.survey.constant.ndim)
        return (
            self.basis.columns[:, 0] if plain else jnp.zeros((len(self.share), *self.survey.constant.shape))
        )

    @property
    def span(self) -> Span:
        """That of the first output. The others have the same rows."""
        return self.spans[0]

    @property
    def C(self) -> Array:
        """At the optimum, α_i = −C_i ℓ_i′(z_i)."""
        return self.share / (2 * self.lam)

    @property
    def zero(self) -> Point:
        """f = 0, with the best intercept."""
        xp, constant = fetch(self.survey.constant)
        beta = xp.stack([constant] + [0 * constant] * (self.basis.columns.shape[1] - 1))
        return to_device(np.zeros((len(self.share), *constant.shape))), to_device(beta)

    def dual(self, slopes: Array) -> Array:
        """The α that these slopes call for."""
        return -by_row(self.C, slopes) * slopes

    def slopes(self, alpha: Array) -> Array:
        """The slopes that would make α optimal."""
        return -safe_divide(alpha, by_row(self.C, alpha))

    def predictions(self, Ka: Array, beta: Array) -> Array:
        moved = self.change(Ka, beta)
        return moved if self.offset is None else moved + fetch(self.offset)[1]

    def change(self, Ka: Array, beta: Array) -> Array:
        """What a move by (α, β) adds to the predictions."""
        _, (Ka, rest) = fetch((Ka, self.basis(beta)))
        return Ka + rest

    def matvec(self, alpha: Array) -> Array:
        return by_kernel(lambda span, own: span.matvec(own), self.spans, alpha)

    def evaluate(self, alpha: Array, sparse: bool = False) -> Evaluation:
        """Kα and its rounding. `sparse` lets a single output skip its zeros."""
        if len(self.spans) == 1:
            return self.span.evaluate(alpha, sparse)
        Kv, errors, in_norm = zip(*(span.evaluate(own) for span, own in self._each(alpha)), strict=True)
        return Evaluation(jnp.concatenate(Kv, 1), jnp.concatenate(errors, 1), norm(jnp.stack(in_norm)))

    def norm2_error(self, alpha: Array, norm2: Array) -> Array:
        errors = [span.norm2_error(own, norm2) for span, own in self._each(alpha)]
        return errors[0] if len(errors) == 1 else norm(jnp.stack(errors))

    def _each(self, alpha: Array) -> Iterator[tuple[Span, Array]]:
        return zip(self.spans, jnp.split(alpha, len(self.spans), -1), strict=True)
