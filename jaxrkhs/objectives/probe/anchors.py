"""A point in each row's domain, for a loss that is not finite at 0. The probes then start from there."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, by_row, dot, fetch, jit_briefly, select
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
            f"loss returned {values[row]} for {loss.describe(row, 0)}, and was not finite at any other f "
            "that was tried. If it takes a logarithm or a root, check the range of y; if it is finite only "
            "in a narrow range, pass that range's centre as y."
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

    table, stacked = jnp.asarray(moves, zeros.dtype), jnp.stack(centres)

    def value(f: Array) -> Array:
        found, slope, _ = loss(f)
        return jnp.where(jnp.isfinite(found + row_sums(slope)), found, jnp.inf)

    def visit(best: tuple[Array, Array], index: Array) -> PyTree:
        found = value(f := stacked[index // len(table)] + table[index % len(table)][None])
        # Only the first walk compares values. The others fill in the rows that it has missed.
        better = (found < best[1]) & ((index < len(_OFFSETS)) | jnp.isinf(best[1]))
        return (select(by_row(better, f), f, best[0]), jnp.where(better, found, best[1])), dot(
            loss.share, found
        )

    first = zeros, jnp.full_like(loss.share, jnp.inf)
    (anchors, _), means = jax.lax.scan(visit, first, jnp.arange(len(centres) * len(table)))
    if c > 1:  # A constant can be a start, and a row by itself may have no use for some of its outputs.
        means = jnp.nan_to_num(means[: len(table)], nan=jnp.inf, posinf=jnp.inf)
        anchors = jnp.where(jnp.isfinite(means.min()), table[jnp.argmin(means)][None], anchors)
    size = by_row(jnp.max(jnp.abs(anchors.reshape(len(anchors), -1)), 1), anchors)
    nearer = jnp.where(size > _FAR, anchors / size, anchors)
    return select(by_row(jnp.isfinite(value(nearer)), anchors), nearer, anchors)
