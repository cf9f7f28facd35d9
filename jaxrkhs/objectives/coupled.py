"""Losses that see all the rows at once."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    Batch,
    Module,
    PyTree,
    by_row,
    count_rows,
    row_spec,
    safe_divide,
    show_shapes,
    take_rows,
    to_device,
)
from ..core.capture import Captured, capture, with_numbers_as_data
from ..core.named import call_on_rows
from ..core.padding import with_zeros
from ..core.userfunction import explain_tracing, with_fewest_integers
from .arguments import as_targets, check_signature, warn_if_coarse
from .term import DataTerm, Derivatives


class Coupled(Module):
    """A loss that ties rows together. `fn(y, f)` sees all of y and f, and returns J's whole data term.

    If it is smooth and convex, the fit gets a gap. It must be finite at f = 0.
    """

    fn: Any
    _takes_weights: ClassVar[bool] = False
    _floor: ClassVar[float | None] = None  # Below the loss. It is given only if that is known to be convex.

    def __init__(self, fn: Callable[..., Any]) -> None:
        check_signature(fn)
        self.fn = fn

    def __call__(self, y: PyTree, f: Array) -> Array:
        return self.fn(y, f)

    def _holds_code(self) -> bool:
        return True

    def _targets(self, y: Batch, n: int, outputs: int | None) -> PyTree:
        """y as checked host arrays."""
        rows = None if y is None else as_targets(self.fn, y, n, outputs)
        if hasattr(y, "columns") and not all(isinstance(name, str) for name in y.columns):
            rows = np.asarray(y)
        warn_if_coarse(rows)
        return rows

    def _padded(self, y: PyTree, n: int) -> tuple[PyTree, int]:
        """y with further rows that get no share, if the loss takes weights; and the number of rows."""
        return y, n

    def _value(self, y: PyTree, f: Array, share: Array) -> Array:
        """`share` sums to 1."""
        return call_on_rows(self.fn, None, y, f)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recorder:
    """Records the loss on a number of rows. Compiled code never calls it, so all count as equal."""

    record: Callable[[int], Captured] = dataclasses.field(compare=False)


class CoupledTerm(DataTerm):
    """Every row has the whole loss as its value. `bend` has the curvature, which is not by rows."""

    programs: dict[int, Captured]  # By the number of rows that have a share.
    parameters: PyTree
    y: PyTree
    share: Array
    recorder: _Recorder | None  # None if the loss takes weights, so that one program will do.
    floor: float | None = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.share), *self.programs[max(self.programs)].program.inputs[-1].shape[1:]

    def __call__(self, f: Array) -> Derivatives:
        value, slope, _ = self._derivatives(f, jnp.zeros_like(f))
        return Derivatives(jnp.where(self.share > 0, value, 0), slope, jnp.zeros_like(f))

    def value(self, f: Array) -> Array:
        return self._derivatives(f, f)[0]

    def bend(self, f: Array, v: Array) -> Array:
        """The change in the slopes as f moves along v."""
        return self._derivatives(f, v)[2]

    def _derivatives(self, f: Array, v: Array) -> tuple[Array, Array, Array]:
        n, share = max(self.programs), safe_divide(self.share, jnp.sum(self.share))

        def on(size: int) -> PyTree:
            rows = slice(n) if size == n else jnp.argsort(share == 0, stable=True)[:size]
            whole = [with_zeros(own, max(n, len(own))) for own in (share, f, v)]
            value, *vectors = self.programs[size](self.parameters, *take_rows((self.y, *whole), rows))
            return value, *(jnp.zeros_like(whole[1]).at[rows].set(own)[: len(self.share)] for own in vectors)

        sizes = sorted(self.programs)
        choice = jnp.sum(jnp.count_nonzero(share) > np.array(sizes[:-1]))
        value, slope, bent = jax.lax.switch(choice, [partial(on, size) for size in sizes])
        return value, safe_divide(slope, by_row(share, f)), safe_divide(bent, by_row(share, f))

    def for_sizes(self, sizes: Iterable[int]) -> Self:
        """The same, ready to have a share in only that many of its rows."""
        if self.recorder is None:
            return self
        try:
            more = {size: self.recorder.record(size) for size in set(sizes) - set(self.programs)}
        except (TypeError, ValueError, IndexError) as error:
            raise TypeError(
                f"loss must work on a fold of the rows, and fails there: {error}\n"
                "Put everything that varies by row into y, as a dict of arrays."
            ) from error
        return dataclasses.replace(self, programs=self.programs | more)


def record_coupled(loss: Coupled, y: Batch, weighted: bool, share: Array, f: Any) -> CoupledTerm:
    """`f` has the shape of one row's prediction."""
    if weighted and not loss._takes_weights:
        raise TypeError(
            "weights cannot apply to a Coupled loss, which forms its own mean. Put them into y, as a dict "
            "of arrays, and use them there."
        )
    arrays, rest = eqx.partition(loss, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(arrays)
    leaves = [to_device(leaf) for leaf in leaves]

    def value(leaves: list[Array], y: PyTree, share: Array, f: Array) -> Array:
        result = eqx.combine(jax.tree.unflatten(structure, leaves), rest)._value(y, f, share)
        if result is None or jnp.size(result) != 1:
            raise ValueError(
                f"loss returned {result if result is None else f'shape {jnp.shape(result)}'}. A Coupled loss "
                "must return one number for all the rows, such as their mean."
            )
        return jnp.reshape(result, ()).astype(f.dtype)

    def shapes(y: PyTree, n: int) -> PyTree:
        rows = y, jax.ShapeDtypeStruct((), f.dtype), f
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape), leaf.dtype), rows)

    def record(n: int) -> Captured:
        examples = leaves, *shapes(row_spec(targets), n)
        with explain_tracing("loss"):
            own = capture(value, *examples).program.rules - {"jax"}
            fn = value if own else with_numbers_as_data(value, *examples)
            return capture(partial(_derivatives, fn), *examples, examples[-1])

    rows, n = loss._padded(loss._targets(y, count_rows(share), *f.shape or (None,)), count_rows(share))
    trace = lambda y: jax.eval_shape(lambda *args: value(*args), leaves, *shapes(y, n))
    with jax.numpy_rank_promotion("allow"):
        targets = jax.tree.map(to_device, rows, with_fewest_integers(trace, rows)[1])
    if {f.shape, *(leaf.shape for leaf in jax.tree.leaves(row_spec(targets)))} >= {(), (1,)}:
        try:
            with jax.numpy_rank_promotion("raise"):
                trace(row_spec(targets))
        except ValueError as error:
            raise ValueError(
                f"y has shape {show_shapes(targets)} and f has shape {(n, *f.shape)}, so loss would "
                "broadcast a column against a vector. Give both one shape, as with y.ravel()."
            ) from error
    return CoupledTerm(
        {n: record(n)},
        leaves,
        targets,
        share,
        None if loss._takes_weights else _Recorder(record),
        loss._floor,
    )


def _derivatives(value: Callable[..., Array], *args: PyTree) -> tuple[Array, Array, Array]:
    """The value, the gradient, and the Hessian times a vector."""
    *rest, f, v = args
    fn = partial(value, *rest)
    slope, pull = jax.vjp(jax.grad(fn), f)
    return fn(f), slope, pull(v)[0]
