"""Work in float64, within the jit, vmap or grad of a caller that has float32.

JAX would round the insides of such work when it lowers, batches or transposes them. So the work is one
primitive, each of whose rules turns float64 on again. No float64 array enters or leaves it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .aliases import PyTree, T
from .arrays import with_leaves
from .division import current_division, dividing
from .dtypes import in_float64, retyped
from .tracing import frozen, hoisted, is_traced, split_traced

_Flat = Callable[..., Sequence[Array]]

_sealed = Primitive("in_float64")
_sealed.multiple_results = True


class _Bits(NamedTuple):
    """A traced float64 array, with two words for each number. XLA removes the casts to and fro."""

    words: Array


def sealed(fn: Callable[[], T]) -> T:
    """fn(), traced in float64 and with no derivative. Only `widely` can read the results that keep that."""
    return traced_widely(lambda: jax.tree.map(_packed, fn()), constant=True)


def traced_widely(fn: Callable[[], T], constant: bool = False) -> T:
    """fn(), traced in float64, with derivatives in what it closes over, unless it is `constant`.

    Its traced results must have float32.
    """
    fills = []

    def flat() -> list[Array]:
        values, fill = split_traced(fn())
        fills.append(fill)
        return values

    with in_float64():
        program, read = hoisted(flat)
    return fills[0](_bind(lambda *read: program(read), frozen(read) if constant else read, constant))


def widely(fn: Callable[..., T], variables: PyTree, given: PyTree) -> T:
    """fn(variables, given) in float64, with derivatives of any order in the variables.

    `given` may come from `sealed`. The result has float32.
    """
    (moving, fill), (fixed, rest) = split_traced(variables), split_traced(given)
    count, structures = len(moving), []

    def flat(*values: Array) -> list[Array]:
        own = retyped(fill(retyped(values[:count], np.dtype(np.float64))))
        known = jax.tree.map(_unpacked, rest(values[count:]), is_leaf=lambda node: isinstance(node, _Bits))
        leaves, structure = jax.tree.flatten(retyped(fn(own, known), np.dtype(np.float32)))
        structures.append(structure)
        return leaves

    results = _bind(flat, [*moving, *fixed], constant=False)
    return jax.tree.unflatten(structures[0], results)


def _bind(fn: _Flat, arrays: list[Array], constant: bool) -> Sequence[Array]:
    if (division := current_division()) is None:
        return _sealed.bind(*arrays, fn=fn, constant=constant)

    def divided(_: Array, *arrays: Array) -> Sequence[Array]:
        with dividing(division):
            return fn(*arrays)

    # jit finds its devices among the operations that it can see.
    mark = jax.lax.with_sharding_constraint(jnp.zeros((), np.float32), division.sharding(None))
    return _sealed.bind(mark, *arrays, fn=divided, constant=constant)


def _packed(leaf: Any) -> Any:
    if is_traced(leaf) and leaf.dtype == np.float64:
        return _Bits(jax.lax.bitcast_convert_type(leaf, np.uint32))
    return leaf.astype(np.int32) if is_traced(leaf) and leaf.dtype == np.int64 else leaf


def _unpacked(node: Any) -> Any:
    return jax.lax.bitcast_convert_type(node.words, np.float64) if isinstance(node, _Bits) else node


def _among(fn: _Flat, arrays: Sequence[Array], chosen: list[int]) -> _Flat:
    """`fn` of the chosen arguments alone."""
    return lambda *values: list(fn(*with_leaves(arrays, chosen, values)))


def _apply(*arrays: Array, fn: _Flat, **_: bool) -> Sequence[Array]:
    with in_float64():
        return fn(*arrays)


def _shapes(*avals: Any, fn: _Flat, **_: bool) -> Any:
    with in_float64():
        closed = jax.make_jaxpr(lambda *arrays: fn(*arrays))(*avals)
    return closed.out_avals, closed.effects


def _lower(*args: Any, **params: Any) -> Any:
    with in_float64():
        return mlir.lower_fun(_apply)(*args, **params)


def _derivative(arrays: Sequence[Array], tangents: Sequence[Any], fn: _Flat, **params: bool) -> Any:
    """It keeps nothing from the values' own pass, so `fn` should cost little beside its derivative."""
    moving, count = [i for i, dot in enumerate(tangents) if type(dot) is not ad.Zero], len(arrays)
    values = _sealed.bind(*arrays, fn=fn, **params)
    floats = [i for i, value in enumerate(values) if jnp.issubdtype(value.dtype, jnp.inexact)]

    def change(*both: Array) -> Sequence[Array]:
        own = _among(fn, both[:count], moving)
        dots = jax.jvp(own, [both[i] for i in moving], list(both[count:]))[1]
        return [dots[i] for i in floats]

    dots = dict(
        zip(floats, _sealed.bind(*arrays, *(tangents[i] for i in moving), fn=change, **params), strict=True)
    )
    return values, [dots.get(i, ad.Zero(jax.typeof(v).to_tangent_aval())) for i, v in enumerate(values)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, fn: _Flat, **params: bool) -> Any:
    shapes = {i: v.aval for i, v in enumerate(arrays) if ad.is_undefined_primal(v)}
    known = [v for i, v in enumerate(arrays) if i not in shapes]
    count = len(known)

    def transposed(*both: Array) -> Sequence[Array]:
        given = iter(both[:count])
        own: Any = [0 if i in shapes else next(given) for i in range(count + len(shapes))]
        return jax.linear_transpose(_among(fn, own, list(shapes)), *shapes.values())(list(both[count:]))

    found = iter(_sealed.bind(*known, *map(ad.instantiate_zeros, cotangents), fn=transposed, **params))
    return [next(found) if i in shapes else None for i in range(len(arrays))]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], fn: _Flat, constant: bool) -> Any:
    """A constant that all the members share, such as K, is not copied for each.

    Any other result is, since its derivatives may differ between them.
    """
    placed: list[int | None] = []

    def probe(*own: Array) -> None:
        placed.extend(None if constant and getattr(v, "batch_dim", None) is None else 0 for v in fn(*own))

    with in_float64():
        jax.eval_shape(jax.vmap(probe, tuple(axes)), *arrays)
    many = jax.vmap(lambda *own: tuple(fn(*own)), tuple(axes), tuple(placed))
    return _sealed.bind(*arrays, fn=many, constant=constant), placed


_sealed.def_impl(_apply)
_sealed.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_sealed, _lower)
ad.primitive_jvps[_sealed] = _derivative
ad.primitive_transposes[_sealed] = _transpose
batching.primitive_batchers[_sealed] = _batch
