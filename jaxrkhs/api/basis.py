"""The intercept and the user's basis, as the columns that the solver sees."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    Batch,
    PyTree,
    dot,
    eagerly,
    fetch,
    frozen,
    if_concrete,
    is_traced,
    jit_pass,
    poisoned,
    row_spec,
    surely,
    to_device,
    working_dtype,
)
from ..core.checks import first_nonfinite_row
from ..core.errors import TooLargeError
from ..core.padding import take
from ..kernels import Kernel, Points, prepare
from ..kernels.explicit import features, has_features
from ..operators.observed.functionals import Weights
from ..operators.observed.jets import Sites, derivatives
from ..problem import Basis, Frame
from ..space.trend import Trend, basis_kernel
from .sites import Observations

_DEPENDENT = 64  # In roundings of a column: the least part of it that must be its own.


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


def _trend(kernel: Kernel, points: Points) -> Trend:
    if not has_features(kernel, points.values):
        raise TooLargeError(
            "basis has over 1024 functions. Put most of them into the kernel, as rk.Linear().after(basis)."
        )
    return Trend(kernel, take(points, slice(1)), None)


def at_points(parts: Unpenalised, X: Batch, share: Array, outputs: int | None) -> tuple[Basis, Frame]:
    """For a fit to the values of f, whose outputs share the basis."""
    kernel, points = prepare(parts.kernel, X)
    trend, (xp, values) = _trend(kernel, points), fetch(features(kernel, points.values))
    raw = xp.concatenate([xp.ones_like(values[:, :1]), values], 1)
    mask = np.append(parts.intercept, np.ones(values.shape[1], bool))
    level = 0 if mask[0] else if_concrete(constant_column)(frozen(raw) * mask[None])
    return _whitened(raw, abs(raw), share, mask[:, None], trend, outputs, level, True)


def constant_column(raw: np.ndarray) -> int | None:
    """The first that has one value in every row, other than 0."""
    found = np.flatnonzero((np.abs(raw - raw[:1]) <= 1e-6 * np.abs(raw[:1])).all(0) & (raw[0] != 0))
    return int(found[0]) if found.size else None


class Observed(NamedTuple):
    """Each function of the basis on each output, as the functionals see it."""

    raw: Any  # (functionals, 1 + p, outputs). The intercept comes first.
    gross: Any  # The same if no terms cancelled.
    mask: np.ndarray
    trend: Trend | None

    @classmethod
    def of(cls, parts: Unpenalised, seen: Observations) -> "Observed":
        kernel, sites, trend = parts.kernel, None, None
        if kernel is not None:
            kernel, sites = seen.sites(kernel)
            trend = _trend(kernel, sites.points[min(sites.points)])
        mask, count = parts.mask(trend, seen.weights.outputs), seen.weights.size
        if not mask.any():
            return cls(np.zeros((count, *mask.shape)), np.zeros((count, *mask.shape)), mask, None)
        run = _observe if is_traced(kernel, sites, seen.weights) else eagerly(_observe)
        raw, gross = fetch(run(kernel, sites, seen.weights))[1]
        return cls(raw, gross, mask, trend)

    def flat(self) -> Any:
        """`raw` with one column for each function and output. What is masked, or is only rounding, is 0."""
        xp, (raw, gross) = fetch(frozen((self.raw, self.gross)))
        kept = (abs(raw) > _DEPENDENT * np.finfo(working_dtype()).eps * gross) & self.mask[None]
        return xp.where(kept, raw, 0).reshape(len(raw), -1)

    def columns(
        self, share: Array, outputs: int | None, level: int | None, spare: bool
    ) -> tuple[Basis, Frame]:
        raw, gross = (own.reshape(len(own), -1) for own in (self.raw, self.gross))
        return _whitened(raw, gross, share, self.mask, self.trend, outputs, level, spare)


@jit_pass
def _observe(kernel: Kernel | None, sites: Sites | None, weights: Weights) -> tuple[Array, Array]:
    counts = {k: (start + len(own) * own.shape[2], own.shape[-1]) for k, _, start, own in weights.parts()}
    c = weights.outputs
    jets = {k: jnp.full((1, *shape), k == 0, float) for k, shape in counts.items()}
    if kernel is not None and sites is not None:
        p = jax.eval_shape(features, kernel, sites.points[min(jets)].values).shape[1]
        for k, points in sites.points.items():
            one = lambda i, k=k, x=points.values: derivatives(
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
    xp, (table, sizes, share) = fetch(frozen((raw[:, chosen], gross[:, chosen], share)))
    live, constant = (share > 0)[: len(table), None], chosen < c
    table = (live * table).astype(float)
    least = _DEPENDENT * np.finfo(working_dtype()).eps * xp.linalg.norm(live * sizes.astype(float), axis=0)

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
            f"basis has dependent columns: in {working_dtype()}, and as the rows observe it, entry "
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
