"""Many linear functionals of f, each a weighted sum of its jets. Everything here is traceable.

With W for the weights and J for the kernel's matrix between jets, K = W J Wᵀ. A product goes through these
factors, so its cost grows with the number of sites, and not with the number of functionals.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, count_rows, is_traced, namespace, take_rows
from ...core.padding import rearrange
from ...kernels import Kernel
from ...linalg.blocks import block_entries
from .jets import Jets, Sites, cost, jets


class Weights(NamedTuple):
    """W. The functionals are numbered block by block, and within a block row by row."""

    blocks: tuple[dict[int, Array], ...]  # Each has a stencil's weights, on sites that follow the last one's.

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of each block: its rows, and the numbers that each observes."""
        return [next(iter(block.values())).shape[:2] for block in self.blocks]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def outputs(self) -> int:
        return next(iter(self.blocks[0].values())).shape[3]

    def parts(self) -> Iterator[tuple[int, int, int, Array]]:
        """The order; the number of the first functional, and of the first site; and the weights."""
        first, starts = 0, dict[int, int]()
        for block, shape in zip(self.blocks, self.shapes, strict=True):
            for k, own in block.items():
                yield k, first, starts.setdefault(k, 0), own
                starts[k] += len(own) * own.shape[2]
            first += math.prod(shape)

    def read(self, found: Jets) -> Array:
        """The functionals' values, from the jets at the sites."""
        total = jnp.zeros(self.size)
        for k, first, start, own in self.parts():
            n, q, s, c, width = own.shape
            values = jnp.sum(own * found[k][start : start + n * s].reshape(n, 1, s, c, width), (2, 3, 4))
            total += jnp.pad(values.ravel(), (first, self.size - first - n * q))
        return total

    def push(self, alpha: Array) -> Jets:
        """The transpose of `read`: Σ α_r L_r, as weights on the jets."""
        xp, found = namespace(self, alpha), dict[int, list[Array]]()
        for k, first, _, own in self.parts():
            n, q, s, c, width = own.shape
            summed = xp.sum(own * alpha[first : first + n * q].reshape(n, q, 1, 1, 1), 1)
            found.setdefault(k, []).append(summed.reshape(n * s, c, width))
        return {k: xp.concatenate(own) for k, own in found.items()}

    def pick(self, r: Array) -> tuple[dict[int, Array], Jets]:
        """The numbers of one functional's sites, and its weights on them. Some of those are 0."""
        places: dict[int, list[Array]] = {}
        weights: dict[int, list[Array]] = {}
        for k, first, start, own in self.parts():
            n, q, s = own.shape[:3]
            row, column = jnp.divmod(inside := jnp.clip(r - first, 0, n * q - 1), q)
            places.setdefault(k, []).append(start + s * row + np.arange(s))
            weights.setdefault(k, []).append(jnp.where(inside == r - first, own[row, column], 0))
        return tuple({k: jnp.concatenate(own) for k, own in each.items()} for each in (places, weights))  # type: ignore[return-value]


class Functionals(NamedTuple):
    weights: Weights
    sites: tuple[Sites, ...]  # As each kernel takes them.

    def of(
        self, kernels: Sequence[Kernel], sites: Sequence[Sites], weights: Jets, quick: bool = True
    ) -> Array:
        """Their values for the function that has these weights on these sites."""
        return self.weights.read(_all_outputs(kernels, self.sites, sites, weights, quick))

    def one(self, r: Array) -> tuple[list[Sites], Jets]:
        """The function L_r k, by its sites and its weights."""
        places, weights = self.weights.pick(r)
        narrow = lambda own: own._replace(points={k: take_rows(own.points[k], places[k]) for k in places})
        return list(map(narrow, self.sites)), weights

    def work(self, other: "Functionals") -> int:
        """The pairs of sites that a product with the matrix between the two visits."""
        at, of = self.sites[0], other.sites[0]
        return sum(
            count_rows(x) * count_rows(z) * cost(at, k, of, j)
            for k, x in at.points.items()
            for j, z in of.points.items()
        )


def _all_outputs(
    kernels: Sequence[Kernel], at: Sequence[Sites], of: Sequence[Sites], weights: Jets, quick: bool
) -> Jets:
    own = lambda j: {k: jnp.split(v, len(kernels), 1)[j] for k, v in weights.items()}
    found = [jets(kernel, at[j], of[j], own(j), quick) for j, kernel in enumerate(kernels)]
    return {k: jnp.concatenate([each[k] for each in found], 1) for k in found[0]}


def product(kernels: Sequence[Kernel], L: Functionals, v: Array) -> Array:
    """K v."""
    one = lambda v: L.of(kernels, L.sites, L.weights.push(v))
    return one(v) if v.ndim == 1 else jax.lax.map(one, v.T).T


def rows(kernels: Sequence[Kernel], L: Functionals, index: Array, other: Functionals) -> Array:
    """Those rows of the matrix between L and the other functionals."""
    return in_batches(lambda r: other.of(kernels, *L.one(r), quick=False), index, row_cost(L, other))


def row_cost(L: Functionals, other: Functionals) -> int:
    """About how many numbers one of those rows holds in memory."""
    sites, _ = jax.eval_shape(L.one, jnp.int32(0))
    features = sum(
        math.prod(leaf.shape[1:]) for own in sites[0].points.values() for leaf in jax.tree.leaves(own.values)
    )
    return other.work(L._replace(sites=tuple(sites))) * features * L.weights.outputs


def in_batches(fn: Any, index: Array, each: int) -> PyTree:
    """fn(r) for each r of the index, where that holds `each` numbers. Equal batches compile only once."""
    size = -(-len(index) // -(-len(index) * each // block_entries()))
    batches = jnp.resize(index, (-(-len(index) // size), size))
    found = jax.lax.map(jax.checkpoint(jax.vmap(fn)), batches)
    return jax.tree.map(lambda own: own.reshape(-1, *own.shape[2:])[: len(index)], found)


def diagonals(kernels: Sequence[Kernel], L: Functionals) -> tuple[Array, Array]:
    """K's diagonal; and what it would be if no two of a functional's sites cancelled."""

    def own(r: Array) -> tuple[Array, Array]:
        sites, weights = L.one(r)

        def from_site(j: int, i: Array) -> Array:
            single = [each._replace(points={j: take_rows(each.points[j], i[None])}) for each in sites]
            found = _all_outputs(kernels, sites, single, {j: weights[j][i[None]]}, False)
            return jnp.concatenate([jnp.sum(weights[k] * found[k], (1, 2)) for k in weights])

        terms = jnp.concatenate(
            [jax.vmap(lambda i, j=j: from_site(j, i))(jnp.arange(len(v))) for j, v in weights.items()]
        )
        return jnp.maximum(jnp.sum(terms), 0), jnp.sum(jnp.abs(terms))

    alone = L._replace(sites=tuple(jax.eval_shape(L.one, jnp.int32(0))[0]))
    return in_batches(own, jnp.arange(L.weights.size, dtype=jnp.int32), row_cost(L, alone))


def on_used_axes(weights: Weights, point: PyTree) -> tuple[Weights, PyTree]:
    """With derivatives only in the coordinates that have any weight; and those, as a batch of points."""
    leaves, structure = jax.tree.flatten(point)
    used = np.zeros(d := sum(leaf.size for leaf in leaves), bool)
    for k, _, _, own in weights.parts():
        if k:
            touched = np.ones(d**k, bool) if is_traced(own) else np.asarray(own).any((0, 1, 2, 3))
            used[np.concatenate(np.nonzero(touched.reshape((d,) * k)))] = True
    axes = np.flatnonzero(used) if used.any() else np.zeros(1, int)

    def narrow(k: int, own: Array) -> Array:
        kept = np.arange(d**k).reshape((d,) * k)[np.ix_(*[axes] * k)].ravel()
        return rearrange(lambda xp, w: w[..., kept], own) if k else own

    parts = np.split(np.eye(d)[axes], np.cumsum([leaf.size for leaf in leaves])[:-1], 1)
    directions = [v.reshape(len(axes), *leaf.shape) for v, leaf in zip(parts, leaves, strict=True)]
    blocks = tuple({k: narrow(k, own) for k, own in block.items()} for block in weights.blocks)
    return Weights(blocks), jax.tree.unflatten(structure, directions)
