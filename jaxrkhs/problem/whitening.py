"""The intercept and the user's basis, as the orthonormal columns that the solver sees."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    PyTree,
    callers_dtype,
    dot,
    eagerly,
    fetch,
    frozen,
    if_concrete,
    is_traced,
    jit_pass,
    poisoned,
    retyped,
    surely,
    to_device,
    working_dtype,
)
from ..core.checks import first_nonfinite_row
from ..core.errors import TooLargeError
from ..core.padding import take
from ..kernels import Kernel, Points
from ..kernels.explicit import count_features, features
from ..operators.observed.functionals import Functionals, Weights
from ..operators.observed.jets import Sites, derivatives
from ..operators.observed.padding import originals, padded
from ..space.explicit import feature_table
from ..space.trend import Trend
from .basis import Basis, Frame

_DEPENDENT = 64  # In roundings of a column: the least part of it that must be its own.


def make_trend(kernel: Kernel, points: Points) -> Trend:
    if not count_features(kernel, points.values):
        raise TooLargeError(
            "basis has over 1024 functions. Put most of them into the kernel, as rk.Linear().after(basis)."
        )
    return Trend(kernel, take(points, slice(1)), None)


def at_points(
    kernel: Kernel, points: Points, intercept: bool, share: Array, outputs: int | None
) -> tuple[Basis, Frame]:
    """For a fit to the values of f, whose outputs share the basis. That is the kernel's features."""
    trend, (xp, values) = make_trend(kernel, points), fetch(feature_table(retyped(kernel), points))
    raw = xp.concatenate([xp.ones_like(values[:, :1]), values], 1)
    mask = np.append(intercept, np.ones(values.shape[1], bool))
    level = 0 if mask[0] else if_concrete(constant_column)(frozen(raw) * mask[None])
    # The remainder of a float32 doubles its digits.
    eps = max(
        np.finfo(working_dtype()).eps, np.finfo(callers_dtype()).eps ** (1 if points.remainder is None else 2)
    )
    return _whitened(raw, eps * abs(raw), abs(raw), share, mask[:, None], trend, outputs, level, True)


def constant_column(raw: np.ndarray) -> int | None:
    """The first that has one value in every row, other than 0."""
    found = np.flatnonzero((np.abs(raw - raw[:1]) <= 1e-6 * np.abs(raw[:1])).all(0) & (raw[0] != 0))
    return int(found[0]) if found.size else None


class ObservedBasis(NamedTuple):
    """Each function of the basis on each output, as the functionals see it."""

    raw: Any  # (functionals, 1 + p, outputs). The intercept comes first.
    gross: Any  # The same if no terms cancelled.
    mask: np.ndarray
    trend: Trend | None

    @classmethod
    def of(
        cls, trend: Trend | None, sites: Sites | None, given: Weights, mask: np.ndarray
    ) -> "ObservedBasis":
        kernel, count = trend and trend.kernel, given.size
        if not mask.any():
            return cls(np.zeros((count, *mask.shape)), np.zeros((count, *mask.shape)), mask, None)
        run = _observe if is_traced(kernel, sites, given) else eagerly(_observe)
        weights, (sites,) = padded(Functionals(given, (sites,)))  # type: ignore[arg-type]
        real = originals([n for n, _ in given.shapes], weights)[1]
        raw, gross = (own[real] for own in fetch(run(*retyped((kernel, sites, weights))))[1])
        return cls(raw, gross, mask, trend)

    def flat(self) -> Any:
        """`raw` with one column for each function and output. What is masked, or is only rounding, is 0."""
        xp, (raw, gross) = fetch(frozen((self.raw, self.gross)))
        kept = (abs(raw) > _DEPENDENT * np.finfo(callers_dtype()).eps * gross) & self.mask[None]
        return xp.where(kept, raw, 0).reshape(len(raw), -1)

    def columns(
        self, share: Array, outputs: int | None, level: int | None, spare: bool
    ) -> tuple[Basis, Frame]:
        raw, gross = (own.reshape(len(own), -1) for own in (self.raw, self.gross))
        return _whitened(
            raw,
            np.finfo(callers_dtype()).eps * gross,
            gross,
            share,
            self.mask,
            self.trend,
            outputs,
            level,
            spare,
        )


@jit_pass
def _observe(kernel: Kernel | None, sites: Sites | None, weights: Weights) -> tuple[Array, Array]:
    counts = {k: (start + len(own) * own.shape[2], own.shape[-1]) for k, _, start, own in weights.parts()}
    c = weights.outputs
    jets = {k: jnp.full((1, *shape), k == 0, float) for k, shape in counts.items()}
    if kernel is not None and sites is not None:
        p = jax.eval_shape(features, kernel, sites.points[min(jets)].values).shape[1]
        for k, points in sites.points.items():
            one = lambda i, k=k, x=points.fullest: derivatives(
                lambda x: features(kernel, x)[:, i], k, sites.directions, x
            )
            jets[k] = jnp.concatenate([jets[k], jax.lax.map(one, jnp.arange(p))])

    def read(weights: Weights, jets: PyTree) -> Array:
        on = lambda own, e: weights.read({k: v[:, None] * e[None, :, None] for k, v in own.items()})
        return jax.lax.map(lambda own: jax.vmap(partial(on, own), out_axes=1)(jnp.eye(c)), jets).transpose(
            1, 0, 2
        )

    return read(weights, jets), read(*jax.tree.map(jnp.abs, (weights, jets)))


def _whitened(
    raw: Any,
    error: Any,
    gross: Any,
    share: Array,
    mask: np.ndarray,
    trend: Trend | None,
    outputs: int | None,
    level: int | None,
    spare: bool,
) -> tuple[Basis, Frame]:
    """The masked columns made orthonormal, since the solver would square the spread of their scales.

    A constant column, whose number is `level`, comes first and is all ones.
    Otherwise, with `spare`, a column of zeros comes first.
    """
    chosen, c = np.flatnonzero(mask), mask.shape[1]
    chosen = chosen[np.argsort(chosen != level, stable=True)]
    if (row := first_nonfinite_row(frozen(raw))) is not None:
        raise ValueError(
            f"basis gives nan or inf in row {row}. Look for a division by 0, or a root or a "
            "logarithm of a negative number."
        )
    xp, (table, sizes, share) = fetch(frozen((raw[:, chosen], error[:, chosen], share)))
    live, constant = (share > 0)[: len(table), None], chosen < c
    table = (live * table).astype(float)
    least = _DEPENDENT * xp.linalg.norm(live * sizes.astype(float), axis=0)

    def triangle(dropped: Any) -> Any:
        return xp.linalg.qr(
            xp.concatenate([table * ~dropped[None], xp.diag(dropped.astype(float))]), mode="r"
        )

    # An intercept that nothing observes stays 0. A function of the basis would be a mistake.
    none = xp.zeros(len(chosen), bool)
    dropped = constant & (abs(xp.diagonal(triangle(none))) <= least)
    R = triangle(dropped)
    dependent = ~dropped & (abs(xp.diagonal(R)) <= least)
    if surely(dependent.any()):
        raise ValueError(
            f"basis has dependent columns: to within rounding, and as the rows observe it, entry "
            f"{chosen[np.argmax(dependent)] // c - 1} of its result is 0 or a combination of the "
            f"entries before it{' and the intercept' * bool(constant.any())}. Leave it out; or centre and "
            "scale X, if it only seems so."
        )
    own = ~dropped[:, None] * xp.linalg.inv(R) * xp.sqrt(xp.sum(live))
    if level is not None:
        own *= xp.sign(table.sum(0)[0] * own[0, 0])
    own = np.eye(mask.size)[:, chosen] @ own if xp is np else dot(jnp.eye(mask.size)[:, chosen], own)
    spare = (spare and level is None) or not len(chosen)
    transform = poisoned(xp.pad(own, ((0, 0), (int(spare), 0))), dependent.any())
    xp, raw = fetch(raw) if not is_traced(transform) else (jnp, raw)
    columns = raw.astype(float) @ transform if xp is np else dot(raw, transform.astype(raw.dtype))
    if level is not None:
        columns = xp.where(np.arange(columns.shape[1])[None] == 0, 1, columns)
    frame = Frame(
        to_device(transform),
        trend,
        to_device(frozen(gross)),
        (outputs,) if outputs else (),
        level is not None,
    )
    return Basis(to_device(columns)), frame
