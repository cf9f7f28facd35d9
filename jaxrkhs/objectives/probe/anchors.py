"""A point in each row's domain, for a loss that is not finite at 0. The probes then start from there."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import by_row, fetch, jit_briefly, select
from ...core.checks import first_bad_row
from ..term import RowTerm, row_sums, row_values

# From far to near, so that the first finite point of a narrow domain lies at about the domain's own size.
_OFFSETS = np.outer(1.0471 * 2.0 ** np.arange(40, -41, -1), [1, -1]).ravel()
_FAR = 2.0**30  # A loss that is least beyond this has no least value.
_FIELDS, _PATTERNS = 4, 16  # Of the rows' data, to search round; and random directions, for several outputs.


def find_anchors(loss: RowTerm) -> Array:
    """Where it can, about where each row's loss is least. Raises if a concrete row has no finite value."""
    anchors = _search(loss)
    values = fetch(row_values(loss, anchors))[1]
    if (row := first_bad_row(~(abs(values) < np.inf))) is not None:
        raise ValueError(
            f"loss returned {values[row]} for {loss.describe(row, 0)}, and was not finite at any other f that "
            "was tried. If it takes a logarithm or a root, check the range of y; if it is finite only in a "
            "narrow range, pass that range's centre as y."
        )
    return anchors


@jit_briefly
def _search(loss: RowTerm) -> Array:
    zeros, rng = jnp.zeros(loss.shape, loss.share.dtype), np.random.default_rng(0)
    c = zeros[0].size
    patterns = [np.ones(c)] + [*np.eye(c), np.arange(1, c + 1), *rng.normal(size=(_PATTERNS, c))] * (c > 1)
    moves = (np.array(patterns)[:, None] * _OFFSETS[None, :, None]).reshape(-1, *loss.shape[1:])
    leaves = [leaf.astype(zeros.dtype) for leaf in jax.tree.leaves((loss.y, loss.context))]
    fields = [by_row(v, zeros) + zeros for leaf in leaves for v in leaf.reshape(len(leaf), -1).T[:_FIELDS]]
    fields = [*(leaf for leaf in leaves if leaf.shape == loss.shape and c > 1), *fields][:_FIELDS]
    centres = [zeros, *fields, *((a + b) / 2 for a, b in itertools.combinations(fields, 2))]

    def visit(best: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        centre, move = (
            jnp.stack(centres)[index // len(moves)],
            jnp.asarray(moves, zeros.dtype)[index % len(moves)],
        )
        value, slope, _ = loss(f := centre + move[None])
        finite = jnp.isfinite(value + row_sums(slope)) & (
            jnp.max(jnp.abs(f.reshape(len(f), -1)), 1) < _FAR**2
        )
        # Only the first walk compares values. The others fill in the rows that it has missed.
        better = finite & jnp.where(index < len(_OFFSETS), value < best[1], jnp.isinf(best[1]))
        return (select(by_row(better, f), f, best[0]), jnp.where(better, value, best[1])), None

    first = zeros, jnp.full_like(loss.share, jnp.inf)
    (found, _), _ = jax.lax.scan(visit, first, jnp.arange(len(centres) * len(moves)))
    size = by_row(jnp.max(jnp.abs(found.reshape(len(found), -1)), 1), found)
    nearer = jnp.where(size > _FAR, found / size, found)
    return select(by_row(jnp.isfinite(loss(nearer).value), found), nearer, found) * by_row(
        loss.share > 0, found
    )
