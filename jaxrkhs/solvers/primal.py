"""The Newton direction of a fit on centres, by conjugate gradients in the features.

With K = ΦΦᵀ, the step moves the function's m coordinates by x, where (I + ΦᵀDΦ) x = Φᵀ(a − α). A product with
that matrix is one pass over the rows, and a sample of the rows is enough to precondition it. So nothing of
size n × m is stored or factorised.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ..core.arithmetic import dot, safe_divide
from ..core.arrays import epsilon
from ..core.module import Module
from ..linalg.blocks import times_transpose
from ..linalg.lowrank import Preconditioner
from ..linalg.nystrom import Restricted
from ..linalg.small import inverse_root, outer_square
from .direction import MAX_PRODUCTS, Accuracy, Direction
from .problem import Data
from .stages import Stage


class Sketch(Module):
    """How to sample the Hessian: in full for the leading features, and on the diagonal for the others."""

    noise: Array  # A uniform variate for each point.
    size: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)


def blank_preconditioner(operator: Restricted, sketch: Sketch) -> Preconditioner:
    zeros = lambda *shape: jnp.zeros(shape, sketch.noise.dtype)
    return Preconditioner(
        zeros(len(operator.diagonal)) - 1, zeros(operator.extra + 1), zeros(*[sketch.rank + 1] * 2)
    )


def sample_hessian(data: Data, sketch: Sketch, S: Array) -> Preconditioner:
    operator, n = data.operator, len(sketch.noise)
    # A point that few centres are near has a high leverage.
    D, sizes = S[:n] ** 2, safe_divide(operator.diagonal, operator.row_size)[:n] ** 2
    # Priority sampling: the stiffest rows all count as they are, and each of the others stands for many.
    priority, index = jax.lax.top_k(D * sizes / sketch.noise, min(sketch.size + 1, n))
    cut, index = priority[-1] * (sketch.size < n), index[: sketch.size]
    root = jnp.sqrt(jnp.maximum(D[index], safe_divide(cut, sizes[index])))
    rows = root[:, None] * operator.slab.take(index)
    # The intercept is a feature with no penalty. At this scale, penalising it like the others does no harm.
    unit = data.intercept * safe_divide(30, jnp.sqrt(jnp.sum(D)))
    features = jnp.concatenate([unit * root[None], dot(operator.T[: sketch.rank], rows.T)])
    hessian = outer_square(features)
    tail = dot(operator.T[sketch.rank :], rows[:: max(len(rows) // 256, 1)].T)
    diagonal = jnp.concatenate([jnp.diagonal(hessian), jnp.mean(tail**2, 1) * len(rows)])
    # The lift keeps the factorisation definite in spite of rounding.
    core = inverse_root(hessian + jnp.diag(64 * epsilon(D) * diagonal[: len(hessian)]))
    return Preconditioner(S, 1 + diagonal, core.at[:, 0].multiply(unit))


class _State(NamedTuple):
    x: Array  # The intercept's move comes first.
    dz: Array
    residual: Array
    search: Array
    size: Array
    gradient: Array
    steps: Array
    done: Array


def primal_direction(
    data: Data,
    preconditioner: Preconditioner,
    alpha: Array,
    a: Array,
    D: Array,
    accuracy: Accuracy,
    stage: Stage,
) -> tuple[Direction, _State]:
    operator, (_, diagonal, core) = data.operator, preconditioner
    T, m = operator.T, operator.extra
    join = lambda first, rest: jnp.concatenate([(data.intercept * first)[None], rest])

    def precondition(v: Array) -> Array:
        head = times_transpose(core, dot(core, v[: len(core)]))
        return jnp.concatenate([head, (v / diagonal)[len(core) :]])

    def iterate(s: _State) -> _State:
        c = times_transpose(T, s.search[1:])

        def visit(c: Array, shift: Array, K: Array, D: Array) -> tuple[Array, Array]:
            dz = dot(K, c) + shift
            return dz, times_transpose(K, D * dz)

        dz, pulled = operator.slab.sweep(Partial(visit, c, s.search[0]), D[:-m])
        image = join(dot(D[:-m], dz), s.search[1:] + dot(T, pulled))
        length = s.size / dot(s.search, image)
        usable = (length > 0) & jnp.isfinite(length)
        advance = lambda x, dx: jnp.where(usable, x + length * dx, x)
        x, residual = advance(s.x, s.search), advance(s.residual, -image)
        preconditioned = precondition(residual)
        size, promised = dot(residual, preconditioned), dot(x, s.gradient)

        # The objective feels the preconditioned residual, but the gap feels the plain one.
        misfit, allowed = dot(residual[1:], residual[1:]), accuracy.allowed(data.lam * promised)
        closing = data.lam * size <= allowed
        enough = jnp.where(closing, data.lam * misfit <= allowed, size <= accuracy.relative * promised)
        floor = (16 * epsilon(D)) ** 2 * dot(s.gradient, s.gradient)
        done = enough | ~usable | (misfit <= floor) | (s.steps >= MAX_PRODUCTS)
        search = preconditioned + safe_divide(size, s.size) * s.search
        return _State(x, advance(s.dz, dz), residual, search, size, s.gradient, s.steps + 1, done)

    gradient = join(jnp.sum(a), operator.pull((a - alpha)[:-m]) - dot(operator.F, alpha[-m:]))
    search = precondition(gradient)
    zeros = jnp.zeros_like(gradient), jnp.zeros_like(a[:-m])
    first = _State(*zeros, gradient, search, dot(gradient, search), gradient, jnp.int32(1), jnp.bool(False))
    x, dz, *_ = last = stage.run(iterate, first)

    c = times_transpose(T, x[1:])
    delta, K_delta = (
        jnp.concatenate([0 * dz, c]),
        jnp.concatenate([dz - x[0], operator.kept * dot(operator.inner, c)]),
    )
    return Direction(delta, K_delta, x[:1], a - D * jnp.concatenate([dz, 0 * c])), last
