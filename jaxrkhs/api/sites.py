"""Where the terms and the constraints of a fit read f, as its kernels take those points."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import Batch, PyTree, count_rows, fetch, in_callers_precision, is_traced, to_device
from ..core.batches import batch_length, take_batch
from ..core.checks import as_rows
from ..core.named import Columns
from ..core.times import TIMES
from ..kernels import Kernel, KernelLike, Points, as_kernel, listed_points, prepare, prepare_like
from ..kernels.base import encoded_rows
from ..kernels.inputs.tables import column_names, in_order_of, is_numeric, named_columns
from ..kernels.points import concatenate
from ..operators.observed.functionals import Weights, on_used_axes
from ..operators.observed.jets import Sites
from ..operators.observed.stencil import Stencil, find_stencil
from .terms import NoSuchField, Observe


class _Table:
    """An array with names for its columns."""

    def __init__(self, values: np.ndarray, columns: Sequence[Any]) -> None:
        self.values, self.columns, self.shape = values, list(columns), values.shape

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        return self.values

    def __getitem__(self, key: Any) -> Any:
        return self.values[:, self.columns.index(key)]


class Block(NamedTuple):
    """A term or a constraint."""

    name: str
    sites: dict[int, Batch]  # By the order of the derivative, as a user would pass them.
    weights: dict[int, Any]  # As in a `Stencil`.
    rows: int
    shape: tuple[int, ...]  # Of one row's observation.


def read_block(
    name: str, kernels: list[Any], X: Batch, observe: Observe | None, outputs: int | None, first: Batch
) -> Block:
    """`first` is the X of the fit, whose order of columns holds for all."""
    X, c = in_order_of(listed_points(kernels, X), first), outputs or 1
    if observe is None:
        n = batch_length(X, "X")
        identity = to_device(np.broadcast_to(np.eye(c)[:, None, :, None], (n, c, 1, c, 1)))
        return Block(
            name, {0: numeric_columns(kernels, X, first)}, {0: identity}, n, (outputs,) if outputs else ()
        )
    if any(as_kernel(kernel)._encodes() for kernel in kernels):
        return _of_items(name, X, observe, outputs)
    rows = as_rows(X := numeric_columns(kernels, X, first), "X", TIMES)
    columns = column_names(X) or column_names(_named(rows, column_names(first)))
    with in_callers_precision():
        stencil = find_stencil(observe, rows, columns, outputs)
    sites = {k: _named(in_order_of(_flattened(own), rows), columns) for k, own in stencil.points.items()}
    return Block(name, sites, jax.tree.map(to_device, stencil.weights), count_rows(rows), stencil.shape)


def _flattened(points: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), fetch(points)[1])


def numeric_columns(kernels: list[Any], X: Batch, first: Batch) -> Batch:
    """Of a table, in the order of `first`. Kernels that read columns by name let the others hold anything."""
    keys = [as_kernel(kernel)._reads() for kernel in kernels]
    read = {key for own in keys for key in own or ()}
    if not hasattr(X, "columns") or None in keys or not all(isinstance(key, str) for key in read):
        return X
    order = [name for name in column_names(first) or () if name in X.columns]
    names = [*order, *(name for name in X.columns if name not in order)]
    return X[[name for name in names if name in read or is_numeric(X[name])]]


def _named(points: PyTree, columns: Columns) -> Batch:
    fits = columns and getattr(points, "shape", ())[1:] == (len(columns),) and not is_traced(points)
    return _Table(np.asarray(points), columns) if columns and fits else points


def _of_items(name: str, X: Batch, observe: Observe, outputs: int | None) -> Block:
    """Strings and graphs cannot be traced, so `observe` is given their numbers."""
    n = batch_length(X, "X")
    numbers: PyTree = {"item": np.arange(n)}
    head = X[0] if isinstance(X, list | np.ndarray) else None
    if isinstance(head, list | tuple | np.ndarray) and all(
        isinstance(v, str) or hasattr(v, "nodes") for v in head
    ):
        if any(len(row) != len(head) for row in X):
            raise ValueError("The rows of X hold different numbers of strings or graphs. Give each as many.")
        numbers = tuple({"item": np.arange(n) * len(head) + i} for i in range(len(head)))
        X = [v for row in X for v in row]
    try:
        with in_callers_precision():
            stencil: Stencil | None = find_stencil(observe, numbers, None, outputs)
    except (KeyError, AttributeError, NoSuchField):
        stencil = None
    if stencil is None or set(stencil.points) != {0} or not isinstance(stencil.points[0], dict):
        raise TypeError(
            "kernel encodes its inputs, as one on levels, strings or graphs does, so observe cannot look "
            "into them or differentiate f. It can pass f a row of X, or one item of a row that lists strings "
            "or graphs. For slopes beside levels, put their one-hot columns under Linear() instead."
        )
    sites = take_batch(X, np.asarray(stencil.points[0]["item"]).astype(int).ravel())
    return Block(name, {0: sites}, jax.tree.map(to_device, stencil.weights), n, stencil.shape)


class Observations(NamedTuple):
    blocks: list[Block]
    weights: Weights
    directions: Batch  # The coordinates in which any derivative is taken, as a batch of points.

    @classmethod
    def of(cls, blocks: list[Block]) -> "Observations":
        derived = [(k, block) for block in blocks for k in block.weights if k]
        if not derived:
            return cls(blocks, Weights(tuple(block.weights for block in blocks)), None)
        like = derived[0][1].sites[derived[0][0]]
        point = jax.tree.map(
            lambda leaf: np.zeros(leaf.shape[1:], np.float32),
            like.values if isinstance(like, _Table) else like,
        )
        d = sum(leaf.size for leaf in jax.tree.leaves(point))
        for k, block in derived:
            names = column_names(block.sites[k])
            if block.weights[k].shape[-1] != d**k or names not in (None, column_names(like)):
                raise ValueError(
                    f"The X of {block.name} has other columns than an earlier one. Give all the same."
                )
        weights, directions = on_used_axes(Weights(tuple(block.weights for block in blocks)), point)
        return cls(blocks, weights, _named(directions, getattr(like, "columns", None)))

    def sites(self, kernel: KernelLike) -> tuple[Kernel, Sites]:
        """The kernel, bound to the points."""
        found: dict[int, list[Points]] = {}
        bound: Any = None
        like = None
        for block in self.blocks:
            for k, own in sorted(block.sites.items()):
                if like is None:
                    bound, like = prepare(kernel, own)
                    found[k] = [like]
                else:
                    found.setdefault(k, []).append(
                        prepare_like(bound, own, like, f"The X of {block.name}", "the X of the fit")
                    )
        assert bound and like
        points = {k: functools.reduce(concatenate, own) for k, own in found.items()}
        if self.directions is None:
            return bound, Sites(points, None)
        if any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(like.values)):
            raise TypeError(f"f has no derivative, because the inputs of {bound!r} are discrete.")
        rows = encoded_rows(bound, named_columns(bound._reads(), self.directions, "X"), "X")
        directions = jax.tree.unflatten(
            jax.tree.structure(like.values), map(to_device, jax.tree.leaves(rows))
        )
        return bound, Sites(points, directions)
