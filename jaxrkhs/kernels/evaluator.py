"""A user's kernel on blocks of pairs, by the form that was read from its graph."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, Scalar, count_rows, dot, epsilon
from ..reading.forms import REDUCTIONS, Fold, Form
from ..reading.graph import Node
from ..reading.replay import run
from .base import Skip
from .distances import FEW_FEATURES, Normed, about_centre, cancels, expanded, fold_features

Values = dict[Node, Array]

# A block of up to this many terms is computed pair by pair, which is the quickest to compile.
_FEW_TERMS = 2**22
# Where a profile's slope is measured. Its argument may be in any unit, so they span the range of float32.
_PLACES = np.append(0, 2.0 ** np.arange(-125, 127, 0.5))


class _Expansion(NamedTuple):
    """A distance as sign · Σ w (s · difference)², with each w exactly 1 or 0, so that K is exactly symmetric.

    Only w has the parameters' derivatives. Like all features, the last two are repeated for each point.
    """

    centred: Normed  # Times s.
    weighted: Array  # Times w too.
    sign: Array  # 0 if there are terms of both signs, which can cancel wherever the points lie.
    steepness: Array


class _Features(NamedTuple):
    kept: list[Array]
    expansions: list[_Expansion]


class Evaluator:
    """Its methods are those of a `Kernel`, and take that kernel's leaves first."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.distances = [f for f in form.folds if f.node in form.profiles and f.size > FEW_FEATURES]
        # As calls, they are traced and batched once, however often a program uses them.
        self.evaluate, self.features = jax.jit(self._evaluate), jax.jit(self._features)
        self.matrix = jax.jit(self._matrix, static_argnums=3)
        self.weigh = jax.jit(lambda leaves: [self._weigh(self._given(leaves), own) for own in self.distances])

    def _given(self, *args: PyTree) -> Values:
        """The inputs, for the leaves and any points."""
        pairs = zip(self.form.graph.inputs, jax.tree.leaves(args), strict=False)
        return {node: own if own.dtype == node.dtype else own.astype(node.dtype) for node, own in pairs}

    def _output(self, given: Values) -> Array:
        (output,) = self.form.graph.outputs
        return jax.lax.convert_element_type(run([output], given)[0], output.dtype)

    def _evaluate(self, leaves: list[Array], x: PyTree, z: PyTree) -> Array:
        return self._output(self._given(leaves, x, z))

    def _features(self, leaves: list[Array], X: PyTree, reference: PyTree) -> _Features:
        keep = jax.vmap(lambda x: run(self.form.kept, self._given(leaves, x)))
        kept, expansions = keep(X), []
        for fold, (scale, weights, *numbers) in zip(self.distances, self.weigh(leaves), strict=True):
            i = self.form.kept.index(fold.rows[0])
            points = about_centre(_flat(fold, kept[i]), _flat(fold, keep(reference)[i])) * scale[None]
            weighted, repeated = weights[None] * points, (jnp.full(len(points), own) for own in numbers)
            expansions.append(_Expansion(Normed(points, jnp.sum(weighted * points, 1)), weighted, *repeated))
        return _Features(kept, expansions)

    def _weigh(self, given: Values, fold: Fold) -> tuple[Array, Array, Array, Scalar]:
        """The s, w, sign and steepness of an `_Expansion`."""
        difference = fold.difference
        assert difference is not None
        term, frozen = lambda at: run([fold.term], given | {difference: at})[0], jax.lax.stop_gradient
        ones = np.ones(fold.term.shape, fold.term.dtype)
        far = 2.0**60 * ones  # At 1, a term may underflow.
        step = jnp.where((jnp.abs(term(ones)) < 1e-30) & jnp.isfinite(term(far)), far, ones)
        found = frozen(term(step))
        scale, signs = jnp.where(found == 0, 1, jnp.sqrt(jnp.abs(found)) / step), jnp.sign(found)
        sign = jnp.where(signs.min() >= 0, 1, jnp.where(signs.max() <= 0, -1, 0)).astype(scale.dtype)
        weights = sign * ((moving := term(1 / scale)) - frozen(moving) + signs)
        profiles, fixed = self.form.profiles[fold.node], {node: frozen(own) for node, own in given.items()}
        steepness = math.inf if profiles is None else _steepness(profiles, fold.node, sign, fixed)
        return scale.ravel(), weights.ravel(), sign, steepness

    def _matrix(self, leaves: list[Array], A: _Features, B: _Features, careful: bool) -> Array:
        form, given = self.form, self._given(leaves)
        sides = [*form.kept, *(form.twins[node] for node in form.kept)]
        entries, found = count_rows(A) * count_rows(B), {}
        for fold in (own for own in form.folds if entries * max(own.size, 8) > _FEW_TERMS):
            if fold in self.distances and not careful:
                a, b = (own.expansions[self.distances.index(fold)] for own in (A, B))
                # A distance that is lost in rounding must not be 0, where a root of it would lose its slope.
                least = epsilon(a.sign) / 4 * a.centred.norm2[:, None]
                found[fold.node] = a.sign[0] * expanded(
                    a.centred._replace(points=a.weighted), b.centred, least
                )
            else:
                values = dict(zip(sides, A.kept + B.kept, strict=True))
                found[fold.node] = _folded(fold, given, values, verbatim=fold.node not in form.profiles)

        def entry(x: list[Array], z: list[Array], sums: list[Array]) -> Array:
            sums = [own.reshape(node.shape) for node, own in zip(found, sums, strict=True)]
            return self._output(given | dict(zip([*sides, *found], x + z + sums, strict=True)))

        return jax.vmap(jax.vmap(entry, (None, 0, 0)), (0, None, 0))(A.kept, B.kept, list(found.values()))

    def cancels(self, A: _Features, B: _Features, skip: Skip) -> Array | None:
        pairs = zip(A.expansions, B.expansions, strict=True)
        flags = [(a.sign[0] == 0) | cancels(a.centred, b.centred, a.steepness[0], skip) for a, b in pairs]
        return jnp.any(jnp.stack(flags)) if flags else None


def _steepness(profiles: list[Node], distance: Node, sign: Array, given: Values) -> Array:
    """The largest slope of a profile in the distance, over the profile's size; or inf if that is unclear."""
    at = lambda r2: [own.ravel() for own in run(profiles, given | {distance: r2.reshape(distance.shape)})]
    places = _PLACES.astype(sign.dtype)
    values = jnp.concatenate(jax.vmap(at)(sign * places), 1)
    rises = jnp.abs(values[1:] - values[:-1]) - 8 * epsilon(values) * jnp.abs(values[:-1])
    # Far out, a profile may be inf · 0.
    size = jnp.minimum(jnp.abs(values[0]), jnp.nanmax(jnp.abs(values - values[:1]), 0))
    steepness = jnp.max(jnp.nanmax(rises / np.diff(places)[:, None], 0) / size)
    return jnp.where(steepness > 0, steepness, math.inf)


def _flat(fold: Fold, values: Array) -> Array:
    """Each point's values, with one for each term."""
    return jax.vmap(lambda own: jnp.broadcast_to(own, fold.term.shape).ravel())(values)


def _folded(fold: Fold, given: Values, sides: Values, verbatim: bool) -> Array:
    """Unless `verbatim`, the terms may round otherwise than the user's."""
    rows, columns = ([_flat(fold, sides[node]) for node in nodes] for nodes in (fold.rows, fold.columns))
    shared = dict(zip(fold.shared, run(fold.shared, given), strict=True))
    each = {node: _flat(fold, value[None])[0] for node, value in shared.items() if node.shape}
    nodes, ops = [*fold.rows, *fold.columns, *each], {} if verbatim else {"div": lambda a, b: a * (1 / b)}
    term = lambda *args: run([fold.term], shared | dict(zip(nodes, args, strict=True)), **ops)[0]
    if fold.is_product and fold.size > FEW_FEATURES:
        return dot(term(*rows, jnp.ones_like(rows[0]), *(own[None] for own in each.values())), columns[0].T)
    combine, neutral = REDUCTIONS[fold.node.op]
    reduction = combine, np.array(neutral, fold.node.dtype)
    return fold_features(term, reduction, rows, columns, list(each.values()), verbatim)
