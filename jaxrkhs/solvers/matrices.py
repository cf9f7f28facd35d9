"""The matrices of a fit, with the factorisations that all its losses, outputs and values of λ share."""

import copy
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import is_traced, to_device
from ..linalg.definite import is_valid_operator, require_valid_operator
from ..linalg.lowrank import Factor, factorise
from ..linalg.nystrom import Restricted, leading_features
from ..linalg.operators import Operator, Stored
from .coordinates import Spectrum, make_spectrum
from .primal import Sketch

# Up to this many rows, accuracy is cheap: fits go on to near rounding, and optax gets a full factor.
SMALL = 2048


class Matrix:
    """One kernel's K. Each factorisation is computed when it is first needed."""

    def __init__(
        self,
        operator: Operator,
        real: np.ndarray,
        rng: np.random.Generator,
        max_rank: int,
        rank_bound: Callable[[], int],
        once: bool,
    ) -> None:
        """`real` marks the rows that are not padding.

        `once` says that the curvatures will not change, so that one preconditioner serves a whole fit.
        """
        self.operator, self.real, self._rng, self._rank_bound = operator, real, rng, rank_bound
        n = len(operator.diagonal)
        self._max_rank, self._room = min(max_rank, n), max_rank
        # At this rank, building the preconditioners costs about as much as the products that they spare.
        self._rank = min(max(128 * round((11 if once else 8) * math.sqrt(n) / 128), 512), 2048)
        self._cache: dict[Any, Any] = {}
        self.valid: Any = True

    def is_small(self, outputs: int) -> bool:
        """Whether factorising a step's whole system beats conjugate gradients, and fits in memory."""
        n = len(self.real)
        fits = isinstance(self.operator, Stored) and n * outputs**2 <= self._room
        return fits and n <= SMALL // max(outputs, 2)

    def factor(self, rank: int | None = None) -> Factor:
        n, size = len(self.operator.diagonal), min(rank or self._rank, self._max_rank)
        if isinstance(operator := self.operator, Restricted):
            return self._once(size, lambda: leading_features(operator, rank=size))
        noise = lambda: to_device(self._rng.exponential(size=n) + 1e-30)
        return self._once(size, lambda: factorise(self.operator, noise(), rank=size))

    def sketch(self) -> Sketch | None:
        """What stands in for the factor in a fit on centres."""
        if not (m := self.operator.extra):
            return None
        n = len(self.operator.diagonal) - m
        rank = min(m, 768)
        size = min(n, max(min(n // 16, 32 * rank), 5 * rank, 2048), max(self._max_rank * n // m, 2 * rank))
        return self._once("sketch", lambda: Sketch(to_device(1 - self._rng.random(n)), size, rank))

    def spectrum(self, share: Array, intercept: Array) -> Spectrum:
        return self._once(
            "spectrum", lambda: make_spectrum(self.operator, self.factor(SMALL), share, intercept)
        )

    def check(self, proven: bool) -> None:
        """Raise unless K is a kernel's matrix. If it is traced, `valid` gets the answer instead."""
        operator = self.operator
        # ΦΦᵀ is semidefinite whatever the kernel, so the test is of the centres' own matrix.
        tested = operator.among_centres() if isinstance(operator, Restricted) else operator
        if is_traced(operator):
            self.valid = jnp.all(jnp.isfinite(operator.row_size))
            self.valid &= proven or is_valid_operator(tested, self._rng)
        elif not proven:
            count = operator.extra or int(self.real.sum())
            require_valid_operator(tested, count, None if operator.extra else self.factor, self._rng)

    def unresolved(self) -> int:
        """How many dimensions of the centres' span, at most, were left out because rounding hides them."""
        assert isinstance(self.operator, Restricted)
        kept, inner = np.asarray(self.operator.kept), np.asarray(self.operator.inner)
        count, nonzero = int(np.sum(kept)), int(np.sum(np.diagonal(inner) > 0))
        return 0 if count == nonzero else max(min(self._rank_bound(), nonzero) - count, 0)

    def reweighted(self) -> "Matrix":
        """The same, for rows with other shares. Only the spectrum depends on those."""
        if not self.is_small(1):
            self.factor()
        other = copy.copy(self)
        other._cache = {key: value for key, value in self._cache.items() if key != "spectrum"}
        return other

    def exact_range(self) -> tuple[np.ndarray, float] | None:
        """An orthonormal basis of K's range and the error in its angle; None if rounding may hide a part."""

        def compute() -> tuple[np.ndarray, float] | None:
            F, rank = np.asarray(self.factor().F, float) * self.real, self._rank_bound()
            rank -= self.unresolved() if self.operator.extra else 0
            if not 0 < rank <= np.count_nonzero(F.any(1)):
                return None
            basis, values, _ = np.linalg.svd(F[F.any(1)].T, full_matrices=False)
            angle = float(np.finfo(self.operator.diagonal.dtype).eps * (values[0] / values[rank - 1]) ** 2)
            return (basis[:, :rank], angle) if angle < 1e-3 else None

        return self._once("range", compute)

    def _once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]
