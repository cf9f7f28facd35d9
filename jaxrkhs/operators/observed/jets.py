"""Derivatives of a kernel on many pairs of points, by autodiff. Everything here is traceable.

A function is a sum over some sites z of weights on the derivatives of k(z, ·) in z. Its *jets* at other sites
are its own derivatives there. Both are dicts by the order, of arrays of shape (sites, outputs, a ** order).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...core import PyTree, count_rows, dot, take_rows
from ...kernels import Kernel, Points
from ...kernels.points import resolve_pair
from ...linalg.blocks import block_entries, sweep_rows
from ..grid import make_grid
from ..symmetry import product

Jets = dict[int, Array]
# From points, to an array whose rows each depend on their own point alone.
Values = Callable[[PyTree], Array]

_FORWARD = 2  # Up to so many directions, a gradient is quicker by forward mode.
_COPIES = 8  # Of a block, that autodiff holds at once. Together they should stay in the cache.
_LITTLE_WORK = 2**23  # Up to this, the careful formula is quick enough, and the only one to compile.


class Sites(NamedTuple):
    """Where a kernel is differentiated, by the order; and along which a directions."""

    points: dict[int, Points]
    directions: PyTree  # Shaped like a batch of points. None if all the orders are 0.

    @property
    def width(self) -> int:
        """a."""
        return 1 if self.directions is None else count_rows(self.directions)


def _along(fn: Values, direction: PyTree, x: PyTree) -> Array:
    """The derivative of fn as all the points move in one direction."""
    return jax.jvp(
        fn, (x,), (jax.tree.map(lambda v, own: jnp.broadcast_to(v[None], own.shape), direction, x),)
    )[1]


def derivatives(fn: Values, order: int, directions: PyTree, x: PyTree) -> Array:
    """Of a function with one number for each point. The shape is (points, a ** order)."""
    if not order:
        return fn(x)[:, None]
    if order == 1 and count_rows(directions) > _FORWARD:
        flat = lambda leaf: leaf.reshape(len(leaf), -1)
        slopes = jax.tree.leaves(jax.grad(lambda x: jnp.sum(fn(x)))(x))
        return sum(dot(flat(g), flat(v).T) for g, v in zip(slopes, jax.tree.leaves(directions), strict=True))  # type: ignore[return-value]
    lower = partial(derivatives, fn, order - 1, directions)
    return jax.vmap(lambda v: _along(lower, v, x), out_axes=2)(directions).reshape(count_rows(x), -1)


def _weighted(total: Values, order: int, directions: PyTree, weights: Array, z: PyTree) -> Array:
    """Σ_j weights[j] · (that derivative of `total` in z_j), for a sum whose terms each read one z_j."""
    if order == 1:
        return jax.jvp(
            total,
            (z,),
            (jax.tree.map(lambda v: jnp.tensordot(weights, v, 1, precision="highest"), directions),),
        )[1]
    lower = lambda v, own: _along(partial(_weighted, total, order - 1, directions, own), v, z)
    return jnp.sum(
        jax.vmap(lower, (0, 1))(directions, weights.reshape(len(weights), count_rows(directions), -1)), 0
    )


def _pair(kernel: Kernel, at: Sites, k: int, of: Sites, j: int, weights: Array, quick: bool) -> Array:
    """The jets of order k, of the part of the function that has order j."""
    if not (k or j) and quick:
        return product(make_grid(kernel, at.points[0], of.points[0]), weights[:, :, 0])[:, :, None]
    x, z = resolve_pair(kernel, at.points[k], of.points[j])

    def block(careful: bool, x: PyTree) -> Array:
        matrix = lambda x, own: kernel._matrix(kernel._features(x, z), kernel._features(own, z), careful)

        def values(weights: Array, x: PyTree) -> Array:
            if not j:
                return dot(matrix(x, z), weights[:, 0])
            return _weighted(
                lambda own: dot(matrix(x, own), jnp.ones(len(weights))), j, of.directions, weights, z
            )

        return jax.vmap(lambda own: derivatives(partial(values, own), k, at.directions, x), 1, 1)(weights)

    features, (n, m) = kernel._features(z, z), map(count_rows, (x, z))
    # Rounding in a distance costs the highest derivatives of a rough kernel half of their digits.
    quick &= (
        k + j < 2 * kernel._smoothness() - 1 and n * sum(v.size for v in jax.tree.leaves(z)) > _LITTLE_WORK
    )
    cancels = (
        kernel._cancels(*jax.lax.stop_gradient((kernel._features(x, z), features)), None) if quick else None
    )

    def rows(index: Array, finish: Callable[[Array], PyTree]) -> PyTree:
        own, both = take_rows(x, index), (partial(block, True), partial(block, False))
        return finish(block(True, own) if cancels is None else jax.lax.cond(cancels, *both, own))

    size = block_entries() // (_COPIES * m * kernel._width(features) * cost(at, k, of, j) * weights.shape[1])
    return sweep_rows(rows, n, max(size, 1), lambda found: (found, None))[0]


def cost(at: Sites, k: int, of: Sites, j: int) -> int:
    """The passes over the pairs of sites that those orders take."""
    return at.width ** max(k - 1, 0) * of.width ** max(j - 1, 0)


def jets(kernel: Kernel, at: Sites, of: Sites, weights: Jets, quick: bool = True) -> Jets:
    """Unless `quick`, only formulas that cannot cancel are used, which suits vmap."""
    parts = {k: [_pair(kernel, at, k, of, j, own, quick) for j, own in weights.items()] for k in at.points}
    return {k: sum(own[1:], own[0]) for k, own in parts.items()}
