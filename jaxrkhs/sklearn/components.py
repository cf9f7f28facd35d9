"""Principal components in a kernel's space. K has the working precision, and the rest is in float64."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from ..core import Batch, count_rows, working_dtype
from ..core.batches import take_batch
from ..core.memory import require_room
from ..core.padding import padded_size
from ..kernels import Kernel, Points
from ..linalg.eigen import rounding_cutoff
from ..operators.definite import require_valid_kernel
from ..operators.matrix import matrix
from ..space.function import Function

_BLOCK = 4096


class Components(NamedTuple):
    """Component j of x is Σ_i alpha[i, j] k(points[i], x) − offset[j]."""

    alpha: np.ndarray
    offset: np.ndarray
    variances: np.ndarray  # Descending, and above the cut-off.
    cutoff: float

    def signs(self) -> np.ndarray:
        """Those that make each component's largest coefficient positive; of several that tie, the first."""
        # On symmetric data two coefficients tie, and the eigenvectors' rounding must not choose between them.
        noise = 1e3 * np.finfo(float).eps * self.variances.max(initial=0) / self.variances
        size = np.abs(self.alpha)
        first = np.argmax(size >= (1 - np.clip(noise, 1e-5, 0.5)) * size.max(0), 0)
        return np.sign(self.alpha[first, np.arange(len(first))])


def exact(
    kernel: Kernel, points: Points, share: np.ndarray, count: int | None, centred: bool, name: str = "X"
) -> Components:
    """Of the first len(share) points, whose weights sum to 1."""
    n, root = len(share), np.sqrt(share)
    few = count is not None and n > max(500, 20 * count)
    K = _gram(kernel, points, copies=2 if few else 4)[:n, :n].astype(float)
    if not kernel._proven():
        require_valid_kernel(kernel, points, name)
    means = K @ share * centred
    level = share @ means
    K -= means
    K -= (means - level)[:, None]
    K *= root
    K *= root[:, None]
    if few and K.any():
        start = np.random.default_rng(0).standard_normal(n)
        values, vectors = scipy.sparse.linalg.eigsh(K, count, which="LA", v0=start, tol=1e-12)
    else:
        values, vectors = scipy.linalg.eigh(K, overwrite_a=True, driver="evd")
    values, vectors, cutoff = _resolved(values, vectors, level, count)
    alpha = root[:, None] * vectors / np.sqrt(values)
    alpha -= np.outer(share, alpha.sum(0)) * centred
    return Components(alpha, means @ alpha, values, cutoff)


def restricted(
    kernel: Kernel, centres: Points, X: Batch, share: np.ndarray, count: int | None, centred: bool
) -> Components:
    """Of the projections of X on the span of the centres. Nothing of size n × m is kept."""
    m = count_rows(centres.values)
    basis = exact(kernel, centres, np.full(m, 1 / m), None, False, "centers").alpha
    features, rank = expand(kernel, centres, basis), basis.shape[1]
    if not rank:
        return Components(basis, np.zeros(0), np.zeros(0), 0.0)
    mean, moment = np.zeros(rank), np.zeros((rank, rank))
    for rows in np.split(np.arange(len(share)), range(_BLOCK, len(share), _BLOCK)):
        Phi = np.asarray(features(take_batch(X, rows)), float)[:, :rank]
        _require_finite(Phi)
        mean += share[rows] @ Phi * centred
        moment += (Phi.T * share[rows]) @ Phi
    values, vectors = np.linalg.eigh(moment - np.outer(mean, mean))
    values, vectors, cutoff = _resolved(values, vectors, float(mean @ mean), count)
    return Components(basis @ vectors, mean @ vectors, values, cutoff)


def expand(kernel: Kernel, points: Points, alpha: np.ndarray) -> Function:
    """The function with these coefficients, and zeros for padded rows and outputs."""
    rows, columns = count_rows(points.values), padded_size(max(alpha.shape[1], 8))
    return Function(kernel, points, np.pad(alpha, [(0, rows - len(alpha)), (0, columns - alpha.shape[1])]))


def _gram(kernel: Kernel, points: Points, copies: int) -> np.ndarray:
    n = count_rows(points.values)
    require_room(
        f"The components of {n} points need",
        "Pass centers, with a number of a few thousand at most.",
        host=8 * copies * n * n,
        device=working_dtype().itemsize * n * n,
    )
    K = np.asarray(matrix(kernel, points, None))
    _require_finite(K)
    return K


def _require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            "kernel gives nan or inf on X. Scale X to about unit size; in a kernel of "
            "your own, look for a division by 0."
        )


def _resolved(
    values: np.ndarray, vectors: np.ndarray, level: float, count: int | None
) -> tuple[np.ndarray, np.ndarray, float]:
    """The top pairs that stand above the rounding of K. `level` is the squared norm of the mean."""
    cutoff = float(rounding_cutoff(max(values.max(), level), values.min()))
    order = np.argsort(-values, kind="stable")[:count]
    order = order[values[order] > cutoff]
    return values[order], vectors[:, order], cutoff
