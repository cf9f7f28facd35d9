"""A test that a kernel has the derivatives that are asked of it.

Functions of its space have derivatives of order k if those of the kernel are continuous at x = z, up to order
k in each argument. Autodiff cannot see a kink there, and would return any number. The test is also made
wherever the user's own code switches from one formula to another.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import PyTree, count_rows, epsilon, fetch, jit_briefly, surely, take_rows
from ...kernels import Kernel, Points
from ...kernels.points import resolve
from .functionals import Functionals
from .switches import switching_points

_SITES = 8  # That are tested, for each order.
_STEP = 16  # In roundings of the points.
_SEAM = 1e-3  # By this share, two approximations to one smooth function may differ where they meet.
_JUMP = 1e-2  # Over that step, the highest derivative may change by this share of its size.


def check_smoothness(kernels: tuple[Kernel, ...], L: Functionals) -> Any:
    """Raise if a kernel is too rough. If that is traced, return whether they all are smooth enough."""
    valid: Any = True
    for j, (kernel, sites) in enumerate(zip(kernels, L.sites, strict=True)):
        for order in sorted(sites.points.keys() - {0}):
            points = sites.points[order]
            tests: dict[str, PyTree] = {"at x = z": None} if order >= kernel._smoothness() else {}
            if (places := switching_points(kernel, points.fullest)) is not None:
                tests["where a map or a formula of your own switches"] = places
            for where, own in tests.items():
                smooth = fetch(_is_continuous(kernel, points, own, sites.directions, order=order))[1]
                if surely(rough := (_used(L, j, order) & ~smooth).any()):
                    raise ValueError(
                        f"kernel is too rough for a derivative of order {order}, which observe or a "
                        f"constraint takes: the derivatives of {kernel!r} jump, or are nan, {where}. Use a "
                        "smoother one: Matern has order 1 with nu=1.5 and order 2 with nu=2.5, and RBF has "
                        "all. In a kernel or a map of your own, avoid roots, abs, relu and floor."
                    )
                valid &= ~rough
    return valid


def _used(L: Functionals, j: int, order: int) -> Any:
    """Along which directions kernel j is differentiated to that order."""
    width, (xp, weights) = L.sites[j].width, fetch([own for k, _, _, own in L.weights.parts() if k == order])
    used = xp.stack([xp.split(own != 0, len(L.sites), 3)[j].any((0, 1, 2, 3)) for own in weights]).any(0)
    used = used.reshape((width,) * order)
    return xp.stack([xp.moveaxis(used, i, 0).reshape(width, -1).any(1) for i in range(order)]).any(0)


@jit_briefly
def _is_continuous(
    kernel: Kernel, points: Points, places: PyTree, directions: PyTree, *, order: int
) -> Array:
    """Along each direction, at the `places`; or with None, at a few of the points."""
    X = resolve(kernel, points, points)
    if not (between := places is not None):
        places = take_rows(X, np.linspace(0, count_rows(X) - 1, _SITES).astype(np.int32))

    def along(v: PyTree, x: PyTree) -> Array:
        at = lambda t: jax.tree.map(lambda own, v: own + t * v, x, v)
        sizes = jax.tree.map(lambda X, v: jnp.max(jnp.abs(X * v[None])), X, v)
        size = jnp.max(jnp.stack(jax.tree.leaves(sizes)))
        steps = _STEP * epsilon(size) * jnp.where(size > 0, size, 1) * jnp.array([0, -1, 1], size.dtype)
        fn, found = lambda s, t: kernel.evaluate(at(s), at(t)), []
        for i in range(2 * order + 1):
            found.append(jax.vmap(fn, (None, 0))(0 * size, steps))
            fn = partial(_slope, fn, i % 2)
        table = jnp.stack(found)
        own = jnp.sqrt(jnp.abs(table[::2, 0]))
        scale = own[np.arange(len(table)) // 2] * own[(np.arange(len(table)) + 1) // 2]
        # Each of the others may change as the next one says, and by its rounding.
        slack = _SEAM if between else epsilon(size) ** 0.5
        smooth = 4 * steps[2] * jnp.max(jnp.abs(table[1:]), 1) + slack * scale[:-1]
        allowed = jnp.append(smooth, _JUMP * scale[-1]) + epsilon(size) * jnp.max(scale)
        outside = between & ~jnp.isfinite(table[0]).all()  # The kernel's domain may end between the points.
        return outside | jnp.all(jnp.abs(table - table[:, :1]) <= allowed[:, None])

    return jax.lax.map(lambda v: jax.vmap(partial(along, v))(places).all(), directions)


def _slope(fn: Callable[[Array, Array], Array], second: int, s: Array, t: Array) -> Array:
    own = (lambda t: fn(s, t)) if second else (lambda s: fn(s, t))
    return jax.jvp(own, (t if second else s,), (jnp.ones_like(s),))[1]
