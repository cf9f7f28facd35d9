"""A user's observe(f, x) as numbers: the points at which it reads f, and a weight on each derivative there.

`observe` is traced with a stand-in for f, which leaves a mark wherever it or a derivative of it is evaluated.
The traced program is then run with numbers of our choice at the marks. It is linear in those, so its Jacobian
holds the weights.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree

from ...core import (
    PyTree,
    count_rows,
    fetch,
    in_precision,
    is_traced,
    jit_pass,
    poisoned,
    show_shapes,
    to_device,
    working_dtype,
)
from ...core.capture import Captured, capture
from ...core.checks import first_bad_row, is_coarse
from ...core.errors import PrecisionWarning, TooLargeError, warn
from ...core.jaxprs import Traced, alone, called_program, inner_programs, opened, value_of
from ...core.memory import require_room
from ...core.named import Columns, call_on_rows
from ...core.padding import crop, repeat_rows, size_for
from ...core.tracing import eagerly
from ...core.userfunction import explain_tracing, with_fewest_integers
from ...reading.formula import TRACED, VARIABLE, Formula, varies
from ...reading.graph import Node
from ...reading.interpreter import degree

MOST_ORDER = 4  # Each order makes K's formula four times as long.
_MARK = "jaxrkhs.derivative."
_NEARLY = 1e-4  # Of its terms, by how much an observation may differ from its linear form.
_TRIALS = 1, -1, 1e-3, -1e4  # Multiples of a random f, at which an observation must be linear.
_REMEDY = (
    "Observe the linear parts as a vector, such as jnp.array([f(x), jax.grad(f)(x)]), and combine them in "
    "the loss."
)

Visit = Callable[[int, Array], Array]  # From a mark's order and points, to that derivative at each.


class Stencil(NamedTuple):
    """n rows that each observe q numbers, from the derivatives of c outputs at s points in d coordinates."""

    points: dict[int, PyTree]  # By the derivative's order. The leaves have shape (n, s, ...).
    weights: dict[int, Array]  # Of shape (n, q, s, c, d ** order).
    shape: tuple[int, ...]  # Of one row's observation.


def find_stencil(observe: Callable[..., Any], rows: PyTree, columns: Columns, outputs: int | None) -> Stencil:
    """`rows` are checked host arrays. A row of a 1-D array is a number, or else a vector of length 1."""
    if not callable(observe):
        raise TypeError(
            f"observe is {observe!r}. Pass a function observe(f, x), such as lambda f, x: jax.grad(f)(x)."
        )
    with explain_tracing("observe"):
        try:
            captured, dtypes = with_fewest_integers(partial(_record, observe, columns, outputs), rows)
        except (TypeError, IndexError, ValueError) as error:
            if getattr(rows, "ndim", None) != 1:
                raise
            try:
                return find_stencil(observe, rows[:, None], columns, outputs)
            except (TypeError, IndexError, ValueError):
                raise error from None
    wide = any(leaf.dtype.itemsize > working_dtype().itemsize for leaf in jax.tree.leaves(rows))
    if wide and not is_traced(captured, rows):
        # The points then keep the digits that the cast would drop, as those of a plain fit do.
        with suppress(TypeError), in_precision(np.float64):
            return jax.device_get(eagerly(find_stencil)(observe, rows, columns, outputs))
    if any(map(is_coarse, jax.tree.leaves(rows))):
        warn(
            f"observe sees X rounded to {working_dtype()}, which changes it by over 0.1% of its range. "
            "Subtract an offset from X first.",
            PrecisionWarning,
        )
    rows = jax.tree.map(to_device, rows, dtypes)
    sizes = jax.tree.leaves(jax.eval_shape(_on_rows, captured, rows))
    need = 3 * sum(leaf.size for leaf in sizes) * working_dtype().itemsize
    require_room(
        "The weights that observe puts on derivatives of f take", "Use fewer rows or columns.", device=need
    )
    run = _on_rows if is_traced(captured, rows) else eagerly(_on_rows)
    n = count_rows(rows)
    found = run(captured, rows if is_traced(captured, rows) else repeat_rows(rows, size_for(rows)))
    points, weights, value, finite, linear = jax.tree.map(lambda leaf: crop(leaf, n), found)
    _, (finite, linear) = fetch((finite, linear))
    if (row := first_bad_row(~finite)) is not None:
        raise ValueError(
            f"observe gives nan or inf in row {row}. Look for a division by 0 or a root of a negative number."
        )
    if (row := first_bad_row(~linear)) is not None:
        raise ValueError(f"observe is not linear in f, in row {row}. {_REMEDY} A constant belongs in y.")
    return Stencil(
        points, {k: poisoned(own, ~(finite & linear).all()) for k, own in weights.items()}, value.shape[1:]
    )


@jit_pass
def _on_rows(captured: Captured, rows: PyTree) -> PyTree:
    return jax.vmap(captured)(rows)


def _record(observe: Callable[..., Any], columns: Columns, outputs: int | None, row: PyTree) -> Captured:
    unravels: dict[str, Any] = {}

    def f(x: PyTree) -> Array:
        flat, unravel = ravel_pytree(point := _as_point(x, columns))
        unravels.setdefault(show_shapes(point), unravel)
        value = _derivative(0, outputs or 1)(flat)
        return value if outputs else value[0]

    def observed(row: PyTree) -> Array:
        unravels.clear()
        if (result := call_on_rows(partial(observe, f), columns, row)) is None:
            raise TypeError("observe returned None. It must return a number or a vector, such as f(x).")
        return jnp.asarray(result, float)

    def one(row: PyTree) -> PyTree:
        with jax.disable_jit():  # So that loops are unrolled, and each of their marks stands by itself.
            closed = jax.make_jaxpr(observed)(row)
        if len(unravels) > 1:
            raise ValueError(
                f"observe calls f on points of the shapes {list(unravels)}. f takes one point; for "
                "many, use jax.vmap(f)."
            )
        if _is_bent(closed, row):
            raise ValueError(
                f"observe is not linear in f: it clips, compares or bends a value of f. {_REMEDY}"
            )
        run = lambda visit: _run(closed.jaxpr, [*closed.consts, *jax.tree.leaves(row)], visit)[0]
        points, *rest = _linearise(run, outputs or 1)
        return {k: jax.vmap(*unravels.values())(own) for k, own in points.items()}, *rest

    return capture(one, row)


def _as_point(x: PyTree, columns: Columns) -> PyTree:
    """As a kernel takes it. A table's row is a vector, and a number is a vector of length 1."""
    if isinstance(x, dict) and columns and set(dict.keys(x)) == set(columns):
        x = [x[column] for column in columns]
    return _plain(x) if isinstance(x, dict | tuple) else jnp.atleast_1d(_plain(x))


def _plain(x: PyTree) -> PyTree:
    if isinstance(x, dict):
        return {key: _plain(field) for key, field in dict.items(x)}
    return (
        jax.tree.map(_plain, x, is_leaf=lambda field: field is not x)
        if isinstance(x, tuple)
        else jnp.asarray(x, float)
    )


def _derivative(order: int, outputs: int) -> Callable[[Array], Array]:
    """The stand-in for that derivative of f. Its mark holds the point, and then room for the result."""
    if order > MOST_ORDER:
        raise TooLargeError(f"observe takes a derivative of order {order}, and the limit is {MOST_ORDER}.")

    @jax.custom_jvp
    def derivative(x: Array) -> Array:
        marked = jnp.concatenate([x, jnp.zeros(outputs * len(x) ** order, x.dtype)])
        return checkpoint_name(marked, f"{_MARK}{order}.{len(x)}")[len(x) :].reshape(
            outputs, *[len(x)] * order
        )

    following = lambda x, dx: jnp.tensordot(_derivative(order + 1, outputs)(x), dx, 1)
    derivative.defjvp(lambda primals, tangents: (derivative(*primals), following(*primals, *tangents)))
    return derivative


def _is_mark(equation: Any) -> bool:
    return equation.primitive.name == "name" and equation.params["name"].startswith(_MARK)


def _has_mark(equation: Any) -> bool:
    return _is_mark(equation) or any(_has_mark(own) for part in inner_programs(equation) for own in part.eqns)


class _Marked(Formula):
    """Its variables are the values at the marks."""

    def step(self, jaxpr: Traced, equation: Any, operands: list[Node]) -> list[Node]:
        if _is_mark(equation):
            return [self.op("add", self.fresh(VARIABLE, operands[0]), operands[0])]
        if equation.primitive.name == "scan":  # Its first turn is read.
            (body,) = inner_programs(equation)
            kinds = (VARIABLE if varies(u) and u not in self.mixed else TRACED for u in operands)
            found = self.call(body, list(map(self.fresh, kinds, (own.aval for own in opened(body).invars))))
            return [self.add("opaque", [u], own.aval) for u, own in zip(found, equation.outvars, strict=True)]
        # Where it is unclear which elements hold f, the trials alone decide.
        name, results = equation.primitive.name, super().step(jaxpr, equation, operands)
        mixed = any(u in self.mixed for u in operands) and not called_program(equation)
        unclear = mixed or name.startswith(("scatter", "dynamic_update", "pad"))
        return [
            self.fresh(TRACED, u) if unclear and varies(u) and u not in self.mixed else u for u in results
        ]


def _is_bent(closed: Traced, row: PyTree) -> bool:
    """Whether the program is plainly no polynomial in f. Trials tell a polynomial's degree, wherever made."""
    formula = _Marked()
    outputs = formula.call(closed, [formula.fresh(TRACED, leaf) for leaf in jax.tree.leaves(row)])
    return degree(outputs[0]) == np.inf


def _run(jaxpr: Traced, args: list[Array], visit: Visit) -> list[Array]:
    """The jaxpr's outputs. Marks that they do not depend on are not visited."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))
    read = lambda atom: jnp.asarray(value_of(atom, known))
    call = lambda part, args: _run(opened(part), [*getattr(part, "consts", ()), *args], visit)
    needed, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if needed & set(map(id, equation.outvars)):
            needed |= set(map(id, equation.invars))
            equations.append(equation)
    for equation in reversed(equations):
        given, kind = list(map(read, equation.invars)), equation.primitive.name
        if not _has_mark(equation):
            results = jax.core.eval_jaxpr(alone(jaxpr, equation), [], *given)
        elif _is_mark(equation):
            order, d = map(int, equation.params["name"].removeprefix(_MARK).split("."))
            values = visit(order, (points := given[0][..., :d]).reshape(-1, d))
            results = [jnp.concatenate([points, values.reshape(*points.shape[:-1], -1)], -1)]
        elif kind == "cond":
            branches = zip(*(call(part, given[1:]) for part in inner_programs(equation)), strict=True)
            results = [jnp.stack(own)[given[0]] for own in branches]
        elif called := called_program(equation):
            results = call(called, given)
        else:
            raise TypeError(
                f"observe calls f within {kind}. It must read f at a fixed number of points; use jax.vmap(f)."
            )
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _linearise(run: Callable[[Visit], Array], outputs: int) -> PyTree:
    """One row's points and weights; a sample of its observation; and whether that is finite, and linear."""
    rng, dtype, marks, jets = np.random.default_rng(0), working_dtype(), [], []

    def first(order: int, points: Array) -> Array:
        marks.append((order, points))
        jets.append(to_device(rng.uniform(0.5, 1.5, (len(points), outputs, points.shape[1] ** order))))
        return jets[-1]

    def again(jets: list[Array]) -> tuple[Array, list[Array]]:
        given, places = iter(jets), []
        return run(lambda _, points: places.append(points) or next(given)).ravel(), places  # type: ignore[func-returns-value]

    value = run(first)
    if not marks or not value.size:
        raise ValueError("observe does not depend on f. It must return a number or a vector, such as f(x).")
    slopes = jax.jacrev(lambda jets: again(jets)[0])(jets)

    def is_linear(factor: Any, signs: list[Any]) -> Array:
        trial = [factor * sign * jet for sign, jet in zip(signs, jets, strict=True)]
        found, places = again(trial)
        terms = jnp.concatenate(
            [(w * jet[None]).reshape(len(w), -1) for w, jet in zip(slopes, trial, strict=True)], 1
        )
        fixed = [jnp.all(new == old) for new, (_, old) in zip(places, marks, strict=True)]
        close = jnp.abs(found - jnp.sum(terms, 1)) <= _NEARLY * jnp.sum(jnp.abs(terms), 1)
        return jnp.all(close) & jnp.all(jnp.stack(fixed))

    signs = [rng.choice([-1, 1], (len(_TRIALS), *jet.shape)).astype(dtype) for jet in jets]
    for own in signs:
        own[:2] = 1
    linear = jax.vmap(is_linear)(np.array(_TRIALS, dtype), signs).all()
    finite = jnp.all(jnp.stack([jnp.isfinite(own).all() for own in (value, *slopes, *(p for _, p in marks))]))
    of_order = lambda k, arrays: [own for own, (order, _) in zip(arrays, marks, strict=True) if order == k]
    orders = {order for order, _ in marks}
    points = {k: jnp.concatenate(of_order(k, [own for _, own in marks])) for k in orders}
    return points, {k: jnp.concatenate(of_order(k, slopes), 1) for k in orders}, value, finite, linear
