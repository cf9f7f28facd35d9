"""The result of `rk.posterior`."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jax import Array

from ...core import Batch, Key, Module, count_rows, require_concrete, to_device, working_dtype
from ...core.checks import as_count, as_parameter, make_rng
from ...core.devices import on_one_device
from ...core.errors import ConvergenceWarning, PrecisionWarning, warn
from ...core.memory import require_room
from ...core.padding import take
from ...kernels import Points
from ...problem import Solution
from ...space.stack import parts_of
from .conditioning import Group, Reduce, Reduction
from .prior import Prior

_TOL = {"float32": 5e-3, "float64": 1e-7}
_ROUNDINGS = 8  # In a variance, of the size of its terms.
_DOUBTFUL = 0.2  # Of a variance, which is a tenth of a standard deviation.
_ENTRIES, _FEWEST_COLUMNS = 2**23, 64  # In the kernel's matrix for one batch of queries.


class _Part(NamedTuple):
    """Of one group of outputs, in units of the kernel."""

    copies: np.ndarray
    prior: Prior  # At the queries.
    variance: np.ndarray
    reductions: list[Reduction]


class Posterior(Module):
    """A Gaussian distribution of the whole model f, without the noise in y. Its mean is `solution`."""

    solution: Solution
    dispersion: Array
    # The prior's covariance over the kernel: one number, or one for each output.
    _scale: Array = eqx.field(repr=False)
    _groups: tuple[Group, ...] = eqx.field(repr=False)

    @on_one_device
    def std(self, X: Batch, *, tol: float | None = None) -> Array:
        """The standard deviation of f at each point, in the shape of `solution(X)`.

        Args:
            tol: beyond 4,096 rows × outputs, the result is iterated for, and is too high by at most this
                fraction. The default is 0.005, or 1e-7 in float64.
        """
        queries = self._queries(X)
        result = np.empty((count_rows(queries[0]), self.solution.intercept.size))
        for copies, _, variance, _ in self._parts(X, queries, tol, False):
            result[:, copies] = variance.reshape(len(result), 1, -1)
        return _narrow((self._roots[None] * np.sqrt(result)).reshape(-1, *self.solution.intercept.shape))

    @on_one_device
    def cov(self, X: Batch, *, tol: float | None = None) -> Array:
        """The covariance of f at m points, of shape (m, m); or (m, c, m, c) with c outputs."""
        queries, outputs = self._queries(X), self.solution.intercept.shape
        m, c = count_rows(queries[0]), self.solution.intercept.size
        self._require_room(m, c)
        result = np.zeros((m, c, m, c))
        for copies, covariance in self._covariances(X, queries, tol):
            for own in copies:
                result[np.ix_(*[np.arange(m), own] * 2)] = covariance.reshape(m, len(own), m, -1)
        result *= np.outer(self._roots, self._roots)[None, :, None]
        return _narrow(result.reshape((m, *outputs) * 2))

    @on_one_device
    def sample(self, X: Batch, count: int = 1, key: Key = None, *, tol: float | None = None) -> Array:
        """Draws of f at m points, of shape (count, m) or (count, m, c). The default `key` is fixed."""
        count, rng, queries = as_count(count, "count"), make_rng(key), self._queries(X)
        m, c = count_rows(queries[0]), self.solution.intercept.size
        self._require_room(m, max(len(group.copies[0]) for group in self._groups))
        require_room(f"count is {count}, and the draws take", "Draw fewer at once.", host=24 * count * m * c)
        mean, result = self.solution(X), np.empty((count, m, c))
        for copies, covariance in self._covariances(X, queries, tol):
            values, vectors = np.linalg.eigh(covariance)
            for own in copies:
                noise = rng.normal(size=(count, len(values))) * np.sqrt(np.maximum(values, 0))
                result[:, :, own] = (noise @ vectors.T).reshape(count, m, -1)
        result = (result * self._roots).reshape(count, *mean.shape) + np.asarray(mean)
        return result if isinstance(mean, np.ndarray) else _narrow(result)  # type: ignore[return-value]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def _roots(self) -> np.ndarray:
        return np.broadcast_to(np.sqrt(np.asarray(self._scale, float)), self.solution.intercept.size)

    @functools.cached_property
    def _prepared(self) -> list[tuple[Prior, Reduce]]:
        """Each group's factorisation. It is too large to save, and is made again when it is first needed."""
        with definite():
            return [group.data.prepare(self._prior(group)) for group in self._groups]

    def _prior(self, group: Group) -> Prior:
        functions = self._own(parts_of(self.solution.function), group)
        return Prior(
            tuple(f.kernel for f in functions), tuple(f._points for f in functions), len(group.copies[0])
        )

    @staticmethod
    def _own(by_kernel: Any, group: Group) -> Any:
        return by_kernel if len(by_kernel) == 1 else [by_kernel[j] for j in group.copies[0]]

    def _queries(self, X: Batch) -> list[Points]:
        queries = [f._query(X) for f in parts_of(self.solution.function)]
        require_concrete("A posterior", self, queries)
        return queries

    def _require_room(self, m: int, c: int) -> None:
        seen = max(count_rows(f._points) for f in parts_of(self.solution.function))
        need = 32 * m * c * c * (m + 2 * seen)
        require_room(f"The covariance of {m} points takes", "Pass fewer, or use .std(X).", host=need)

    def _covariances(self, X: Batch, queries: list[Points], tol: float | None) -> Iterator[tuple[Any, Any]]:
        """In units of the kernel."""
        for copies, prior, variance, reductions in self._parts(X, queries, tol, True):
            left, right = (np.hstack([own[i] for own in reductions]) for i in range(2))
            covariance = prior.matrix() - left.T @ right
            np.fill_diagonal(covariance, variance)
            yield copies, (covariance + covariance.T) / 2

    def _parts(self, X: Batch, queries: list[Points], tol: float | None, keep: bool) -> Iterator[_Part]:
        """The reductions are there only with `keep`."""
        tol = _TOL[working_dtype().name] if tol is None else float(as_parameter(tol, "tol"))
        allowed, m = 1 - (1 + tol) ** -2, count_rows(queries[0])
        raw = np.ones((m, 1))
        if trend := self.solution._trend:
            raw = np.hstack([raw, dataclasses.replace(trend, beta=to_device(np.eye(len(trend.beta))))(X)])
        for group, (prior, reduce) in zip(self._groups, self._prepared, strict=True):
            points, c, found, kept = self._own(queries, group), prior.outputs, [], []
            seen = prior.design.size * (c if prior.weights is None else 1)
            step = max(max(1 << (_ENTRIES // seen).bit_length() >> 1, _FEWEST_COLUMNS) // c, 1)
            for first in range(0, m, step):
                batch = take(points, rows := slice(first, first + step))
                basis = np.tensordot(raw[rows], np.asarray(group.transform, float), 1)
                before = prior.at(batch).diagonal()
                own = reduce(batch, basis.reshape(len(before), -1).T, before, allowed)
                after = before - np.einsum("ij,ij->j", own.left, own.right)
                found.append((after, _ROUNDINGS * prior.epsilon * (before + own.gross), own.excess))
                kept += [own] * keep
            variance = _checked(np.hstack(found), allowed)
            yield _Part(np.array(group.copies), prior.at(points), variance, kept)


def _checked(found: np.ndarray, allowed: float) -> np.ndarray:
    """Each variance, no lower than its own rounding."""
    variance, noise, excess = found
    if not np.isfinite(variance).all():
        raise ValueError("The kernel is nan or inf at some of X. Scale X to about unit size.")
    if lost := np.sum(noise > _DOUBTFUL * variance):
        warn(
            f"{lost} of the {len(variance)} variances are so far below the prior's that rounding may move "
            "their roots by over 10%. Raise the penalty.",
            PrecisionWarning,
        )
    variance = np.maximum(variance, noise)
    if short := np.sum(excess > 2 * allowed * variance + noise):
        warn(
            f"{short} of the {len(variance)} variances have not come within tol, and may be too high. Raise "
            "the penalty or tol, or pass centers to rk.posterior.",
            ConvergenceWarning,
        )
    return variance


@contextmanager
def definite() -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError:
        raise ValueError(
            "The objective's curvature at the fit is not positive definite, so it has no Gaussian posterior. "
            "If a class has no rows, leave out the intercept. If the loss is flat or not convex there, use "
            "rk.conformal. Otherwise raise the penalty."
        ) from None


@np.errstate(over="ignore")
def _narrow(values: np.ndarray) -> Array:
    """The variance of an intercept that no row bounds can lie beyond float32's range, and is then inf."""
    return to_device(values)
