"""A user's basis as data: a list of arithmetic steps, each from a fixed table. It has no loop or call.

The steps are read off the traced function. What does not depend on the point becomes a constant, and any step
that only moves numbers about becomes a `take`. So the table is short, and the same for every version of JAX.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..core import Module, PyTree, eagerly, to_device
from ..core.errors import Refusal
from ..core.jaxprs import Traced, alone, called_program, inner_programs, opened, value_of

_MOST_STEPS, _MOST_ENTRIES = 2**14, 2**22  # Of a formula, and of one step's result for one point.

_ELEMENTWISE = """abs acos acosh add asin asinh atan atan2 atanh cbrt ceil clamp cos cosh div eq erf erf_inv
erfc exp exp2 expm1 floor ge gt is_finite le lgamma log log1p logistic lt max min mul ne neg pow rem rsqrt
select_n sign sin sinh sqrt square stop_gradient sub tan tanh"""
_TYPES = {"f": float, "b": bool, "i": np.int32, "u": np.uint32}


def _take(*operands: Array) -> Array:
    *arrays, index = operands
    return jnp.concatenate([array.ravel() for array in arrays])[index]


def _gather(dimensions: PyTree, sizes: PyTree, operand: Array, index: Array, *fill: Array) -> Array:
    """Beyond the ends it takes any `fill`, and otherwise the nearest entries."""
    take = partial(
        lax.gather,
        start_indices=index,
        dimension_numbers=lax.GatherDimensionNumbers(*dimensions),
        slice_sizes=sizes,
    )
    found = take(operand, mode="clip")
    if not fill:
        return found
    return jnp.where(take(jnp.ones(operand.shape, bool), mode="fill", fill_value=False), found, fill[0])


def _last(fn: Callable[..., Array], *args: Any) -> Array:
    """fn(operand, *parameters), from the parameters and then the operand."""
    return fn(args[-1], *args[:-1])


# Each step's function, and the names of the parameters that come before its operands.
_STEPS: dict[str, tuple[Any, ...]] = {
    **{name: (getattr(lax, name),) for name in _ELEMENTWISE.split()},
    **{name: (getattr(lax, f"bitwise_{name}"),) for name in ("and", "or", "not", "xor")},
    **{
        f"reduce_{name}": (partial(_last, getattr(jnp, name)), "axes")
        for name in ("sum", "prod", "max", "min")
    },
    **{name: (partial(_last, getattr(lax, name)), "axis", "reverse") for name in ("cumsum", "cumprod")},
    "reduce_and": (partial(_last, jnp.all), "axes"),
    "reduce_or": (partial(_last, jnp.any), "axes"),
    **{f"{name}_to": (getattr(lax, name),) for name in ("eq", "le", "lt")},
    "add_any": (lax.add,),
    "polynomial": (lambda x, *a: reduce(lambda total, own: total * x + own, a[::-1], jnp.zeros_like(x)),),
    "integer_pow": (partial(_last, lax.integer_pow), "y"),
    "round": (lambda method, x: lax.round(x, lax.RoundingMethod(method)), "rounding_method"),
    "convert_element_type": (lambda kind, x: x.astype(_TYPES[kind]), "new_dtype"),
    "dot_general": (lambda axes, a, b: lax.dot_general(a, b, axes, precision="highest"), "dimension_numbers"),
    "dynamic_slice": (lambda sizes, x, *starts: lax.dynamic_slice(x, starts, sizes), "slice_sizes"),
    "gather": (_gather, "dimension_numbers", "slice_sizes"),
    "take": (_take,),
}
# Steps that move numbers about, with the positions of any operands that say where.
_MOVES = {
    **dict.fromkeys(
        ("broadcast_in_dim", "concatenate", "copy", "name", "pad", "reshape", "rev", "slice"), slice(0)
    ),
    **dict.fromkeys(("split", "squeeze", "stack", "tile", "transpose", "unstack"), slice(0)),
    **{"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)},
    **{"scatter": slice(1, 2)},
}


class Formula(Module):
    """Values are numbered: the point's arrays, then each step's result. The constants count down from −1."""

    steps: tuple[Any, ...] = eqx.field(static=True)  # Each is a name, its parameters, and its operands.
    constants: tuple[Array, ...]
    result: int = eqx.field(static=True)

    def __call__(self, x: PyTree) -> Array:
        values = jax.tree.leaves(x)
        read = lambda i: values[i] if i >= 0 else self.constants[-1 - i]
        if len(self.steps) > _MOST_STEPS:
            raise ValueError(f"its basis has over {_MOST_STEPS} steps")
        for name, parameters, operands in self.steps:
            values.append(_STEPS[name][0](*parameters, *map(read, operands)))
            if values[-1].size > _MOST_ENTRIES:
                raise ValueError(f"a step of its basis has over {_MOST_ENTRIES} entries for one point")
        return read(self.result)


@eagerly
def as_formula(fn: Callable[[PyTree], Array], point: PyTree) -> Formula:
    """`point` has the shapes of one point."""
    writer = _Writer(len(inputs := jax.tree.leaves(point)))
    (result,) = writer.run(_traced(fn, point), list(range(len(inputs))))
    result = writer.number(result)
    return Formula(tuple(writer.steps), tuple(writer.constants), result)


def _traced(fn: Callable[..., Any], *shapes: PyTree) -> Traced:
    with jax.disable_jit():  # It unrolls loops.
        return jax.make_jaxpr(lambda *args: fn(*args))(*shapes)


class _Writer:
    """A value is its number, if it depends on the point, and otherwise an array."""

    def __init__(self, inputs: int) -> None:
        self.inputs, self.steps, self.constants = inputs, list[Any](), list[Array]()

    def number(self, value: Any) -> int:
        if isinstance(value, int):
            return value
        self.constants.append(to_device(value, jax.dtypes.canonicalize_dtype(_TYPES[value.dtype.kind])))
        return -len(self.constants)

    def write(self, name: str, parameters: PyTree, operands: list[Any]) -> int:
        self.steps.append((name, _plain(parameters), tuple(map(self.number, operands))))
        return self.inputs + len(self.steps) - 1

    def run(self, program: Traced, args: list[Any]) -> list[Any]:
        jaxpr, constants = opened(program), map(np.asarray, getattr(program, "consts", ()))
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
        read = partial(value_of, known=known)
        for equation in jaxpr.eqns:
            known.update(
                zip(
                    equation.outvars,
                    self.step(jaxpr, equation, list(map(read, equation.invars))),
                    strict=True,
                )
            )
        return list(map(read, jaxpr.outvars))

    def step(self, jaxpr: Traced, equation: Any, given: list[Any]) -> list[Any]:
        name, varies = equation.primitive.name, lambda values: any(isinstance(v, int) for v in values)
        if not varies(given):
            return jax.core.eval_jaxpr(alone(jaxpr, equation), [], *given)
        if name in _MOVES and not varies(given[_MOVES[name]]):
            moved = [i for i in range(len(given)) if i not in range(len(given))[_MOVES[name]]]
            places, start = list(given), 0
            for i in moved:
                shape = equation.invars[i].aval.shape
                places[i] = np.arange(start, start := start + math.prod(shape), dtype=np.int32).reshape(shape)
            found = jax.tree.leaves(equation.primitive.bind(*map(jnp.asarray, places), **equation.params))
            return [self.write("take", (), [*(given[i] for i in moved), index]) for index in found]
        if name == "gather" and equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            given = [*given, np.asarray(equation.params["fill_value"], equation.outvars[0].aval.dtype)]
        if name == "cond":
            branches = zip(*(self.run(own, given[1:]) for own in inner_programs(equation)), strict=True)
            return [self.write("select_n", (), [given[0], *own]) for own in branches]
        if name == "call_hi_primitive":  # JAX defines it by simpler operations.
            shapes = (jax.ShapeDtypeStruct(own.aval.shape, own.aval.dtype) for own in equation.invars)
            return self.run(_traced(partial(equation.primitive.to_lojax, **equation.params), *shapes), given)
        if name in _STEPS:
            return [self.write(name, [equation.params[key] for key in _STEPS[name][1:]], given)]
        if called := called_program(equation):
            return self.run(called, given)
        raise Refusal(
            f"basis uses the operation {name!r}, which a file cannot hold. Write it with arithmetic, "
            "comparisons and jnp.where; or use pickle, which stores the function itself."
        )


def _plain(value: Any) -> Any:
    """Parameters as numbers, letters and tuples of them."""
    if isinstance(value, np.dtype):
        return value.kind
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value if isinstance(value, bool) else int(value)
