"""A list of n functions ℓ_i(f) as one function of a row's data and f.

Functions that differ only in their constants share one program, and those constants become the data. So
the time to compile grows with the number of distinct formulas, not with n.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Numbers, PyTree, Tensor, if_concrete, namespace, to_device
from ..core.errors import warn
from ..core.jaxprs import Traced, form, lift, literals


def merge_losses(
    losses: Sequence[Callable[..., Numbers]], y: Batch, n: int, f: jax.ShapeDtypeStruct
) -> tuple[Callable[[PyTree, Array], Array], PyTree]:
    """A function of (one row of the data, f), and the data."""
    if y is not None:
        raise TypeError(
            "loss is a list, whose functions take only f and hold their own targets. Pass y=None."
        )
    if len(losses) != n:
        raise ValueError(f"X has {n} rows, but loss has {len(losses)} functions. Give one for each point.")
    groups: dict[Hashable, tuple[Any, dict[int, list[Any]]]] = {}
    for row, fn in enumerate(losses):
        closed = _trace(fn, row, f)
        _, members = groups.setdefault(form(closed, values=False), (closed, {}))
        members[row] = [*(atom.val for atom in literals(closed.jaxpr)), *closed.consts]

    kinds, branches, tables = np.zeros(n, np.int32), [], []
    for kind, (closed, members) in enumerate(groups.values()):
        kinds[list(members)] = kind
        first = next(iter(members.values()))
        # The other kinds' rows get the first member's constants, so that every branch is well defined.
        columns = zip(*(members.get(row, first) for row in range(n)), strict=True)
        table = {i: _stack(column) for i, column in enumerate(columns) if _varies(column)}
        branches.append(_branch(lift(closed.jaxpr), first, kind))
        tables.append(table)
    if n > 1 and tables == [{}] and len(set(map(id, losses))) > 1:
        warn(
            "All the functions in loss are the same. A lambda in a loop sees its variable's last value; "
            "bind each one, as in lambda f, t=t: (f - t) ** 2. "
            "Or their constants differ by less than their rounding.",
            UserWarning,
        )
    return lambda row, f: jax.lax.switch(row[0], branches, row[1], f), (to_device(kinds, np.int32), tables)


def _trace(fn: Callable[..., Numbers], row: int, f: jax.ShapeDtypeStruct) -> Any:
    try:
        with jax.default_matmul_precision("highest"):
            closed = jax.make_jaxpr(lambda f: jnp.asarray(fn(f)))(f)
    except TypeError as error:
        if type(error) is not TypeError:
            raise
        raise TypeError(f"loss[{row}] failed: {error}. Each entry is called with f alone.") from error
    if closed.out_avals[0].size != 1:
        raise ValueError(f"loss[{row}] returned shape {closed.out_avals[0].shape}. Return one number.")
    return closed


def _branch(jaxpr: Traced, first: list[Tensor], kind: int) -> Callable[[PyTree, Array], Array]:
    inputs = [*jaxpr.constvars, *jaxpr.invars]

    def evaluate(tables: PyTree, f: Array) -> Array:
        given = [jnp.asarray(tables[kind].get(i, c), inputs[i].aval.dtype) for i, c in enumerate(first)]
        (result,) = jax.core.eval_jaxpr(jaxpr, given, f)
        return jnp.asarray(result).reshape(()).astype(f.dtype)

    return evaluate


def _varies(column: Sequence[Tensor]) -> bool:
    equal = if_concrete(np.array_equal)
    return not all(value is column[0] or equal(value, column[0]) for value in column)


def _stack(column: Sequence[Tensor]) -> Array:
    xp = namespace(column)
    table = xp.stack([xp.asarray(value) for value in column])
    return to_device(table, jax.dtypes.canonicalize_dtype(table.dtype))
