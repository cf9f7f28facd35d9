"""A user's loss, recorded with its derivatives as it reads its variables now."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from ..core import (
    Batch,
    Numbers,
    PyTree,
    callers_dtype,
    frozen,
    in_callers_precision,
    is_traced,
    jit_pass,
    poisoned,
    retyped,
    row_spec,
    show_shapes,
    to_device,
    working_dtype,
)
from ..core.capture import Captured, capture, with_numbers_as_data
from ..core.checks import first_bad_row
from ..core.named import call_on_rows
from ..core.padding import size_for
from ..core.store import Store
from ..core.tracing import eagerly
from ..core.userfunction import explain_tracing, with_fewest_integers
from .arguments import as_shares, as_targets, check_signature, warn_if_coarse
from .coupled import Coupled, record_coupled
from .losses import Loss, LossLike
from .losslist import merge_losses
from .term import DataTerm, RowTerm, ScalarTerm, VectorTerm

Value = Callable[[PyTree, PyTree, Array], Array]  # Of the parameters, one row's (y, context), and f.


def record_loss(loss: LossLike, y: Batch, weights: Batch, n: int, outputs: int | None) -> DataTerm:
    """Check the arguments, and make a `ScalarTerm` of them; or a `VectorTerm`, if there are `outputs`."""
    if callers_dtype() != working_dtype():
        # A loss may insist on float32, as when it mixes its own arrays with f in `jax.lax`.
        with suppress(TypeError, ValueError):
            if not leaves_xla(term := _record(loss, y, weights, n, outputs)):
                return term
    with in_callers_precision():
        term = _record(loss, y, weights, n, outputs)
    return retyped(term)


def leaves_xla(term: DataTerm) -> bool:
    """Whether it calls back to Python, which happens in a thread with the caller's precision."""
    parts = jax.tree.leaves(term, is_leaf=lambda node: isinstance(node, Captured))
    return any(isinstance(part, Captured) and part.program.calls_back for part in parts)


def _record(loss: LossLike, y: Batch, weights: Batch, n: int, outputs: int | None) -> DataTerm:
    f = jax.ShapeDtypeStruct(() if outputs is None else (outputs,), working_dtype())
    share = as_shares(weights, n)
    with explain_tracing("loss"):
        if isinstance(loss, Coupled):
            return record_coupled(loss, y, weights is not None, share, f)
        if not isinstance(loss, list | tuple):
            return _record_function(loss, y, share, f)
        merged, context = merge_losses(loss, y, n, f)
        return make_term(lambda _, row, f: one_number(merged(row[1], f)), [], None, share, context, f)


def _record_function(loss: LossLike, y: Batch, share: Array, f: jax.ShapeDtypeStruct) -> RowTerm:
    check_signature(loss)
    arrays, rest = eqx.partition(loss, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(arrays)
    leaves = [to_device(leaf) for leaf in leaves]

    def value(leaves: list[Array], row: PyTree, f: Array) -> Array:
        fn = eqx.combine(jax.tree.unflatten(structure, leaves), rest)
        result = call_on_rows(fn, None, row[0], f)
        return one_number(jnp.sum(result) if isinstance(loss, Loss) else result, row[0])

    trace = lambda y: jax.eval_shape(lambda *args: value(*args), leaves, (y, None), f)
    rows = as_targets(loss, y, len(share), *f.shape or (None,))
    try:
        _, dtypes = with_fewest_integers(trace, rows)
    except (TypeError, AttributeError) as as_fields:
        if not hasattr(y, "columns") or not isinstance(rows, dict):
            raise
        # The loss may take a table's row as a vector, or its only column as a number.
        columns = [rows[name] for name in y.columns]
        rows = np.stack(columns, 1) if len(columns) > 1 else columns[0]
        try:
            _, dtypes = with_fewest_integers(trace, rows)
        except (TypeError, IndexError, AttributeError) as error:
            raise (error if isinstance(error, jax.errors.JAXTypeError) else as_fields) from None
    result = make_term(value, leaves, jax.tree.map(to_device, rows, dtypes), share, None, f)
    if any(dtype.kind in "iu" for dtype in jax.tree.leaves(dtypes)):
        result = _with_indices_in_range(result)
    warn_if_coarse(rows)
    return result


def one_number(result: Numbers | None, y: PyTree = None) -> Array:
    if result is None or jnp.size(jnp.asarray(result)) != 1 or jnp.iscomplexobj(result):
        got = "None" if result is None else f"{jnp.result_type(result)} of shape {np.shape(result)}"
        whose = "" if y is None else f", whose y has shape {show_shapes(y)}"
        raise ValueError(
            f"loss returned {got} for one sample{whose}. It must return one real number: sum over any "
            "outputs, and put anything that varies by row into y, as a dict of arrays."
        )
    return jnp.asarray(result).reshape(()).astype(working_dtype())


def make_term(
    value: Value, parameters: PyTree, y: PyTree, share: Array, context: PyTree, f: jax.ShapeDtypeStruct
) -> RowTerm:
    row = row_spec((y, context))
    traced = capture(with_numbers_as_data(value, parameters, row, f), parameters, row, f)
    # Differentiating takes longer than a small fit, and under jit it is done once for each program. But a
    # user's rule for a derivative may read anything round it, so it has to run within the user's function.
    rules = traced.program.rules
    own = value if rules - {"jax"} else traced
    differentiate = partial(_derivatives if rules else _derivatives_once, own, reverse="vjp" in rules)
    derivatives = capture(partial(differentiate, None), parameters, row, f)
    if not f.shape:
        return ScalarTerm(derivatives, parameters, y, share, context)

    def section(shared: PyTree, row: PyTree, t: Array) -> tuple[Array, Array, Array]:
        (parameters, direction), (y, (context, base)) = shared, row
        return differentiate((base, direction), parameters, (y, context), t)

    sections = capture(section, (parameters, f), (row[0], (row[1], f)), jax.ShapeDtypeStruct((), f.dtype))
    return VectorTerm(derivatives, parameters, y, share, context, sections)


def _derivatives(
    value: Value, line: tuple[Array, Array] | None, parameters: PyTree, row: PyTree, f: Array, reverse: bool
) -> tuple[Array, Array, Array]:
    """The value and two derivatives in f; with a `line`, in the distance f along it."""

    def forward(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return jax.jacfwd(fn) if f.shape else lambda f: jax.jvp(fn, (f,), (jnp.ones_like(f),))[1]

    fn = lambda f: value(parameters, row, f if line is None else line[0] + f * line[1])
    # Forward mode ignores a NaN in the unused branch of a jnp.where, but cannot pass a custom_vjp,
    # and its cost grows with the outputs.
    second: Any = jax.jacrev if reverse else forward
    first: Any = jax.grad if f.size > 8 else second
    return fn(f), first(fn)(f), second(first(fn))(f)


_derivatives_once = Store(_derivatives).jit(static_argnames="reverse")


@jit_pass
def _strays(loss: RowTerm) -> Array:
    f = loss.derivatives.program.inputs[-1]
    value = lambda y: loss.derivatives(loss.parameters, (y, None), jnp.zeros(f.shape, f.dtype))[0]
    errors = jax.vmap(lambda y: checkify.checkify(value, checkify.index_checks)(y)[0])(loss.y)
    flags = [leaf for leaf in jax.tree.leaves(errors) if leaf.dtype == bool]
    return jnp.any(jnp.stack([loss.share < 0, *flags]), 0) & (loss.share > 0)


def _with_indices_in_range(loss: RowTerm) -> RowTerm:
    """JAX takes the last entry in place of any beyond it, so labels from 1 to c would silently merge."""
    if not is_traced(fixed := frozen(loss)):
        _require_indices_in_range(fixed)
        return loss
    return loss.with_share(poisoned(loss.share, _strays(fixed).any()))


@eagerly
def _require_indices_in_range(loss: RowTerm) -> None:
    n = len(loss.share)
    if (row := first_bad_row(np.asarray(_strays(loss.with_idle_rows(size_for(loss.y) - n, n))))) is not None:
        raise ValueError(
            f"loss indexes an array out of bounds in {loss.describe(row, 0)}. Number the classes from 0, "
            "as np.unique(y, return_inverse=True) does, and give each of them an output."
        )
