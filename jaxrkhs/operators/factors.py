"""The factorisations of one K, which all the losses, outputs and values of λ in a fit share."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core import Scalar, T, fetch, in_precision_of, is_traced
from ..linalg.lowrank import Factor, factorise, race_times
from .definite import is_valid_span, require_valid_span
from .nystrom import CentreSpan, leading_features
from .span import Span, Stored, Streamed, stored

# Up to this many rows, accuracy is cheap: fits go on to near rounding, and optax gets a full factor.
SMALL = 2048
# The rank, in units of √n, at which building preconditioners costs about as much as the products that they
# spare. A quadratic loss builds only one.
_RANK, _RANK_IF_ONCE = 8, 11
_RANK_STEP, _LEAST_RANK, _MOST_RANK = 128, 512, 2048  # Few sizes, since each compiles anew.
_MOST_ANGLE = 1e-3  # The error in K's range beyond which rounding may hide a direction.


@dataclasses.dataclass
class Factors:
    """A span, and each factorisation of its K from when it is first needed."""

    span: Span
    real: np.ndarray  # The rows that are not padding.
    rng: np.random.Generator
    room: int  # The largest rank that the memory allows.
    rank_bound: Callable[[], int]  # From the kernel's formula.
    once: bool  # Whether the curvatures are constant, so that one preconditioner serves a whole fit.
    room_if_stored: int | None = None  # Where K is streamed by choice.
    # All the kernels' factors again, in float64. None if they have that already, or cannot have it.
    wider: Callable[[], tuple["Factors", ...]] | None = None
    axes: int = 0  # How many of the last rows stand for explicit features. `rank_bound` leaves them out.
    valid: Scalar = True  # For a traced K, whether it passed `check`.
    _cache: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = in_precision_of(self.span.dtype, compute)
        return self._cache[key]

    def stored(self) -> "Factors":
        """The same with K stored, if it fits."""
        if self.room_if_stored is None or not isinstance(self.span, Streamed):
            return self
        span, room = in_precision_of(self.span.dtype, stored, self.span.grid), self.room_if_stored
        return dataclasses.replace(self, span=span, room=room, room_if_stored=None, _cache={})

    def among(self, span: Span) -> "Factors":
        """Those of a span on some of the rows."""
        return dataclasses.replace(self, span=span, real=np.ones(len(span.diagonal), bool), _cache={})

    def is_small(self, outputs: int, stiff: bool = False) -> bool:
        """Whether factorising a step's whole system beats conjugate gradients, and fits in memory.

        They take longer if some rows are far more `stiff` than others.
        """
        fits = isinstance(self.span, Stored) and len(self.real) * outputs**2 <= self.room
        return fits and len(self.real) <= SMALL // max(outputs, 2 - stiff)

    def low_rank(self, rank: int | None = None) -> Factor:
        span, n = self.span, len(self.real)
        usual = _RANK_STEP * round((_RANK_IF_ONCE if self.once else _RANK) * math.sqrt(n) / _RANK_STEP)
        size = min(rank or min(max(usual, _LEAST_RANK), _MOST_RANK), self.room, n)
        if isinstance(span, CentreSpan):
            return self.cached(size, lambda: leading_features(span, rank=size))
        return self.cached(size, lambda: factorise(span, race_times(self.rng, n), rank=size))

    def check(self, proven: bool) -> None:
        """Raise unless K is a kernel's matrix. If it is traced, `valid` gets the answer instead."""
        span = self.span
        if is_traced(span):
            finite = jnp.all(jnp.isfinite(span.row_size))
            self.valid = finite & (proven or is_valid_span(span.kernel_matrix(), self.rng))
        elif not proven:
            count = span.centres or int(self.real.sum())
            require_valid_span(span.kernel_matrix(), count, self.low_rank if span.exact else None, self.rng)

    def unresolved(self) -> Any:
        """How many dimensions of the centres' span, at most, are known to be hidden by rounding."""
        if not isinstance(self.span, CentreSpan):
            return 0
        xp, (kept, inner, lift) = fetch((self.span.kept, self.span.inner, self.span.lift))
        count, nonzero = xp.sum(kept), xp.diagonal(inner) > 0
        if xp is np:
            return max(int(min(self.rank_bound(), nonzero.sum()) - count), 0) if count < nonzero.sum() else 0
        # Of traced centres, only K tells which are repeats.
        own = jnp.diagonal(inner) - lift
        repeats = jnp.triu(2 * inner >= (1 - 4 * self.span.epsilon) * (own[:, None] + own[None]), 1).any(0)
        return jnp.maximum(jnp.minimum(self.rank_bound(), jnp.sum(nonzero & ~repeats)) - count, 0)

    def reweighted(self) -> "Factors":
        """The same, for rows with other shares. Only the spectrum depends on those."""
        if not self.is_small(1):
            self.low_rank()
        return dataclasses.replace(self, _cache={k: v for k, v in self._cache.items() if k != "spectrum"})

    def exact_range(self) -> tuple[np.ndarray, float] | None:
        """An orthonormal basis of K's range and the error in its angle; None if rounding may hide a part."""
        return self.cached("range", self._find_range)

    def _find_range(self) -> tuple[np.ndarray, float] | None:
        rows = self.real & (np.arange(len(self.real)) < len(self.real) - self.axes)
        F, rank = fetch(self.low_rank().F)[1].astype(float) * rows, self.rank_bound() - self.unresolved()
        if not 0 < rank <= np.count_nonzero(F.any(1)):
            return None
        basis, values, _ = np.linalg.svd(F[F.any(1)].T, full_matrices=False)
        angle = float(self.span.epsilon * (values[0] / values[rank - 1]) ** 2)
        return (basis[:, :rank], angle) if angle < _MOST_ANGLE else None
