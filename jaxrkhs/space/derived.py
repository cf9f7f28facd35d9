"""A function that is made of derivatives of the kernel, as well as of its values."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..core import Batch, Numbers, PyTree, count_rows, fetch, is_traced, jit, show, to_device
from ..core.checks import as_parameter
from ..core.padding import crop, rearrange, repeat_rows, size_for, take, with_zeros
from ..kernels import Kernel, Points
from ..kernels.overflow import warn_if_overflowed
from ..operators.observed.design import ObservedDesign
from ..operators.observed.functionals import Weights
from ..operators.observed.jets import Jets, Sites, jets
from .explicit import Explicit
from .function import Function, gradients, in_same_space, same_values
from .wide import at_any_points, in_models_precision

Part = tuple[Sites, Jets]  # Weights on the derivatives of k(z, ·) at some sites z.


class Derived(Function):
    """f = Σ_j alpha[j] k(centers[j], ·), plus weighted derivatives of k(z, ·) in z."""

    _derivatives: tuple[Part, ...] = eqx.field(repr=False)

    def __init__(self, kernel: Kernel, points: Points, alpha: Batch, derivatives: tuple[Part, ...]) -> None:
        super().__init__(kernel, points, alpha)
        self._derivatives = derivatives

    def _with(self, kernel: Kernel, points: Points, alpha: Batch) -> Derived:
        return Derived(kernel, points, alpha, self._derivatives)

    def _padded(self, X: Points) -> Points:
        return repeat_rows(
            X, size_for(X, sum(count_rows(own) for _, weights in _parts(self) for own in weights.values()))
        )

    @at_any_points
    def _values(self, X: Points) -> Array:
        values = crop(_at(self.kernel, _parts(self), self._padded(X)), count_rows(X))
        warn_if_overflowed(self.kernel, values)
        return values if self.alpha.ndim > 1 else take(values, (..., 0))

    @in_models_precision
    def _slopes(self, X: Points) -> PyTree:
        outputs = jnp.eye(self.alpha.shape[1]) if self.alpha.ndim > 1 else jnp.ones(1)
        return gradients(Partial(_mixed, self.kernel, _parts(self)), self._padded(X), outputs)

    @in_models_precision
    def _inner(self, other: Function) -> Array:
        if isinstance(other, Explicit):
            return other._inner(self)
        return _inner(self.kernel, _parts(self), _parts(other, in_same_space(self, other)))

    @in_models_precision
    def _terms(self) -> float:
        """Estimated with random signs."""
        rng = np.random.default_rng(0)
        scramble = lambda own: to_device(np.asarray(own) * rng.choice([-1, 1], own.shape))
        parts = [(sites, jax.tree.map(scramble, weights)) for sites, weights in _parts(self)]
        return float(_inner(self.kernel, parts, parts))

    @in_models_precision
    def __add__(self, other: Function) -> Function:
        if not isinstance(other, Function) or isinstance(other, Explicit):
            return NotImplemented
        total, more = Function.__add__(self, other), getattr(other, "_derivatives", ())
        return Derived(self.kernel, total._points, total.alpha, _merged(self._derivatives, more))

    def __radd__(self, other: object) -> Function:
        return self + other if isinstance(other, Function) else super().__radd__(other)

    @in_models_precision
    def __mul__(self, factor: Numbers) -> Function:
        if callable(factor):
            return NotImplemented
        scale = as_parameter(factor, "The factor c in c * f", sign="finite")
        scaled = tuple(
            (sites, jax.tree.map(lambda own: scale * own, weights)) for sites, weights in self._derivatives
        )
        return Derived(self.kernel, self._points, scale * self.alpha, scaled)

    def __repr__(self) -> str:
        orders = tuple(sorted({k for _, weights in self._derivatives for k in weights}))
        return f"{super().__repr__()[:-1]}, derivatives={show(orders)})"


def _merged(first: tuple[Part, ...], second: tuple[Part, ...]) -> tuple[Part, ...]:
    """Weights on the same sites are added, which keeps the digits of a small difference."""
    if not same_values([sites for sites, _ in first], [sites for sites, _ in second]):
        return first + second
    return tuple(
        (sites, jax.tree.map(jnp.add, a, b)) for (sites, a), (_, b) in zip(first, second, strict=True)
    )


def _parts(f: Function, alpha: Any = None) -> list[Part]:
    alpha = f.alpha if alpha is None else alpha
    plain = Sites({0: f._points}, None), {0: rearrange(lambda xp, a: a.reshape(len(a), -1, 1), alpha)}
    parts = [plain, *getattr(f, "_derivatives", ())]
    return parts if is_traced(f, alpha) else list(map(_padded_part, parts))


def _padded_part(part: Part) -> Part:
    sites, weights = part
    sizes = {k: size_for(own) for k, own in sites.points.items()}
    points = {k: repeat_rows(own, sizes[k]) for k, own in sites.points.items()}
    return sites._replace(points=points), {k: with_zeros(own, sizes[k]) for k, own in weights.items()}


@jit
def _at(kernel: Kernel, parts: list[Part], X: Points) -> Array:
    """With a column for each output."""
    values = [jets(kernel, Sites({0: X}, None), *part)[0] for part in parts]
    return sum(values[1:], values[0])[:, :, 0]


def _mixed(kernel: Kernel, parts: list[Part], X: Points, outputs: Array) -> Array:
    return jnp.sum(_at(kernel, parts, X) * outputs[None], 1)


@jit
def _inner(kernel: Kernel, left: list[Part], right: list[Part]) -> Array:
    pairs = [(weights, jets(kernel, sites, *part)) for sites, weights in left for part in right]
    return jnp.sum(jnp.stack([jnp.sum(weights[k] * found[k]) for weights, found in pairs for k in weights]))


def representers(design: ObservedDesign, alpha: Array) -> list[Function]:
    """Σ α_r L_r k, for each kernel."""
    found, pushed = [], Weights.push(*fetch((design.weights, alpha))[1])
    for j, (kernel, sites) in enumerate(zip(design.kernels, design.points, strict=True)):
        weights = {k: own[:, j : j + 1] if design.listed else own for k, own in pushed.items()}
        points = sites.points[min(weights)]
        outputs = () if design.listed or not design.outputs else (design.outputs,)
        plain = (
            weights.pop(0).reshape(-1, *outputs) if 0 in weights else np.zeros((count_rows(points), *outputs))
        )
        part = (
            Sites({k: sites.points[k] for k in weights}, sites.directions),
            jax.tree.map(to_device, weights),
        )
        found.append(Derived(kernel, points, plain, (part,)) if weights else Function(kernel, points, plain))
    return found
