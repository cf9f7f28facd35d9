"""D = share · ℓ″ / 2λ at the fit: how much the data say of each number that the loss sees.

Those numbers form one vector, row by row. D is block diagonal, with a block for each row of each term, or one
for all the rows of a coupled term.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ...core import by_row, jit, to_device
from ...core.errors import TooLargeError
from ...objectives.coupled import CoupledTerm
from ...objectives.term import DataTerm, nudge, row_derivatives
from ...objectives.terms import each_term

MOST_DENSE = 8192  # Numbers, where nothing but a dense matrix will do.
_CHUNK = 4096  # Numbers whose features are held at once.


class Blocks(NamedTuple):
    """A symmetric, block diagonal matrix."""

    stacks: tuple[Any, ...]  # Each has shape (blocks, q, q).

    def parts(self, most: int | None = None) -> Iterator[tuple[slice, Any]]:
        """Each stack, in pieces of about `most` rows of the matrix, with the place of each."""
        start = 0
        for stack in self.stacks:
            step = len(stack) if most is None else max(most // stack.shape[1], 1)
            for first in range(0, len(stack), step):
                own = stack[first : first + step]
                yield slice(start, start := start + len(own) * own.shape[1]), own

    def times(self, V: np.ndarray) -> np.ndarray:
        """For V of shape (N, k)."""
        return np.concatenate([_times(own, V[rows]) for rows, own in self.parts()])

    def on_host(self) -> "Blocks":
        return Blocks(tuple(np.asarray(stack, float) for stack in self.stacks))

    def eigh(self) -> tuple[np.ndarray, "Blocks"]:
        """The eigenvalues and eigenvectors, on the host. Values that are only rounding count as 0."""
        pairs = list(map(np.linalg.eigh, self.on_host().stacks))
        for given, (values, _) in zip(self.stacks, pairs, strict=True):
            values[np.abs(values) < 16 * np.finfo(given.dtype).eps * np.abs(values).max(1, keepdims=True)] = 0
        return np.concatenate([own.ravel() for own, _ in pairs]), Blocks(tuple(own for _, own in pairs))

    def scaled(self, factors: np.ndarray) -> "Blocks":
        """With each column times its factor."""
        return Blocks(tuple(own * factors[rows].reshape(len(own), 1, -1) for rows, own in self.parts()))

    def between(self, features: Callable[[slice], Sequence[np.ndarray]], c: int, B: np.ndarray) -> np.ndarray:
        """[Φ B]ᵀ D [Φ B], in float64.

        The numbers belong to c outputs in turn, and each output has features of its own, whose columns stand
        side by side in Φ. features(rows) gives them at these rows of the output.
        """
        total: Any = 0
        for rows, stack in self.parts(_CHUNK * c):
            F, q = features(slice(rows.start // c, rows.stop // c)), stack.shape[1] // c
            D, DB = np.asarray(stack, float).reshape(-1, q, c, q, c), _times(stack, B[rows])
            upper = {(a, b): F[a].T @ _times(D[:, :, a, :, b], F[b]) for b in range(c) for a in range(b + 1)}
            inner = np.block([[upper[a, b] if a <= b else upper[b, a].T for b in range(c)] for a in range(c)])
            side = np.vstack([F[a].T @ DB[a::c] for a in range(c)])
            total += np.block([[inner, side], [side.T, B[rows].T @ DB]])
        return total


def _times(stack: Any, V: Any) -> Any:
    if stack.shape[1] == 1:
        return stack[:, 0] * V
    return np.matmul(stack, V.reshape(*stack.shape[:2], V.shape[1])).reshape(V.shape)


def curvature_at(loss: DataTerm, z: np.ndarray, lam: float, size: int, convex: bool) -> Blocks:
    """For the first `size` numbers. The others are padding or centres."""
    stacks = []
    for term, own in each_term(loss, z):
        q, share = own[0].size, np.asarray(term.share, float)
        count, beside = min(size, own.size), to_device(own + np.asarray(nudge(own)))
        if isinstance(term, CoupledTerm):
            H = np.repeat(share, q)[:count, None] * np.asarray(_hessian(term, beside), float)[:count, :count]
            H = (H + H.T)[None] / 2
        else:
            H = np.asarray(row_derivatives(term, beside).curvature, float).reshape(-1, q, q)
            H = (by_row(share, H) * H)[: count // q]
        if not np.isfinite(H).all():
            raise ValueError(
                "loss has a second derivative that is nan or inf at the fit, and posterior rests on it. "
                "Write the loss so that it cannot overflow, or use rk.conformal, which takes any loss."
            )
        stacks.append(to_device((_semidefinite(H) if convex else H) / (2 * lam)))
        size -= count
    return Blocks(tuple(stacks))


def _semidefinite(H: np.ndarray) -> np.ndarray:
    """Where a convex loss is nearly flat, its second derivative can be all rounding."""
    values, vectors = np.linalg.eigh(H)
    return H - (vectors * np.minimum(values, 0)[:, None]) @ vectors.mT


@jit
def _hessian(term: CoupledTerm, z: Array) -> Array:
    column = lambda i: term.bend(z, jax.nn.one_hot(i, z.size, dtype=z.dtype).reshape(z.shape)).ravel()
    return jax.lax.map(column, np.arange(z.size, dtype=np.int32), batch_size=8).T


def require_dense(size: int, cause: str, remedy: str) -> None:
    if size > MOST_DENSE:
        raise TooLargeError(
            f"{cause} needs a dense matrix for its posterior, which is limited to {MOST_DENSE} rows × "
            f"outputs, and this fit has {size}. {remedy}."
        )
