"""What kind of loss the user has written, which decides the method."""

import enum
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ...core import eagerly, fetch, namespace, rehearsal, to_device
from ...core.checks import first_bad_row
from ...core.padding import take
from ...reading.rules import NO
from ..prox import shift_line
from ..search import line_search
from ..term import DataTerm, RowTerm, ScalarTerm, VectorTerm, mean_loss, row_values, sides
from .convexity import NotFiniteAtZero, centres, faults, is_convex, is_convex_at_its_places, require_usable
from .coupling import Findings, probe_outputs
from .minimum import best_constant, kinked_scales, lowest_mean, scales, typical_move
from .places import row_places
from .reading import Reading, read_loss
from .survey import Survey, lowest_points, survey
from .valleys import Valleys, explore


class Kind(enum.IntEnum):
    """In order of how little can be promised."""

    CONVEX = 0
    NONCONVEX = 1
    NONSMOOTH = 2  # Convex, but infinite beyond an edge that ties several outputs together.
    DISCONTINUOUS = 3  # It rises by jumps, of which its slope says nothing.


class Diagnosis(NamedTuple):
    loss: DataTerm
    kind: Kind
    survey: Survey
    valleys: Any = None  # `Valleys`, or the like for several terms.
    parts: tuple["Diagnosis", ...] = ()  # One for each output, if the loss is a sum over them.
    terms: tuple[Any, ...] = ()  # One for each of the survey's pieces; None for a constraint.
    intercept: bool = False  # Whether the survey allowed for one.
    reading: Reading = Reading()

    @property
    def proved(self) -> Any:
        """Whether the loss's formula shows that it is convex."""
        each = [term.own.reading.proved for term in self.terms if term] or [self.reading.proved]
        return self.kind == Kind.CONVEX and reduce(operator.and_, each)

    @property
    def may_be_kinked(self) -> bool:
        """A smooth formula may turn so sharply that it acts as a kink."""
        return self.reading.kinked != NO or bool(self.survey.sharp)


@eagerly
def diagnose(
    loss: DataTerm, intercept: bool, visited: tuple[np.ndarray, ...] = (), reading: Reading | None = None
) -> Diagnosis:
    """Without a proof, sample the loss in the usual places, at its own, and wherever a fit has `visited`."""
    reading = reading or read_loss(loss)
    examine: Any = _diagnose_vector if isinstance(loss, VectorTerm) else _diagnose_scalar
    return examine(loss, intercept, visited, reading)._replace(reading=reading)


def _diagnose_scalar(
    loss: ScalarTerm, intercept: bool, visited: tuple[np.ndarray, ...], reading: Reading
) -> Diagnosis:
    _compile_probes(loss, sampled=not reading.proved)
    require_usable(loss)
    if reading.proved:
        return Diagnosis(loss, Kind.CONVEX, survey(loss, intercept, reading.has_kinks))
    usual = [*centres(loss), *visited]
    if all(is_convex(loss, centre) for centre in usual) and is_convex_at_its_places(loss):
        found = survey(loss, intercept)
        # A loss that looks flat may have valleys too narrow for the first probe.
        if not found.trivial or not (terrain := explore(loss, intercept)).stepped:
            return Diagnosis(loss, Kind.CONVEX, found)
    else:
        terrain = explore(loss, intercept)
    kind = Kind.DISCONTINUOUS if terrain.stepped else Kind.NONCONVEX
    return Diagnosis(loss, kind, _survey_by(terrain.valleys, loss, terrain.floor, intercept), terrain.valleys)


@rehearsal
def _compile_probes(loss: ScalarTerm, *, sampled: bool) -> None:
    column, number = loss.share, loss.share[0]
    line_search(loss, column, column, column, number, shift_line(column, number))
    if sampled:
        faults(loss, column)
    sides(loss, column, column)


def is_confirmed(diagnosis: Diagnosis, z: np.ndarray) -> bool:
    """Whether what was assumed of the loss also holds round the predictions z."""
    loss, kind, _, _, parts, *_ = diagnosis
    if diagnosis.proved and not parts:
        return True
    if isinstance(loss, ScalarTerm):
        return kind != Kind.CONVEX or is_convex(loss, z)
    assert isinstance(loss, VectorTerm)
    found = probe_outputs(loss, z)
    if parts:
        return not found.coupled and all(map(is_confirmed, parts, z.T))
    return kind != Kind.CONVEX or not found.nonconvex


def _survey_by(valleys: Valleys, loss: ScalarTerm, floor: float, intercept: bool) -> Survey:
    """The scales of the surrogate, with the values of the loss itself."""
    surrogate, share = valleys.loss(loss.share), np.asarray(loss.share, float)
    assert isinstance(surrogate, ScalarTerm)
    found, steepest = survey(surrogate, intercept), np.maximum(valleys.left, valleys.right)
    if weight := share @ (steepest > 0):
        width = float(share * (steepest > 0) @ valleys.width / weight)
        distance, slope = min(float(found.distance), 2 * width), share @ steepest / weight
        found = found._replace(distance=to_device(distance), slope=to_device(slope))
    start = mean_loss(loss, to_device(np.full(len(share), found.constant)))
    yes, no = to_device(True, bool), to_device(False, bool)
    return found._replace(start=start, floor=to_device(floor), sharp=yes, trivial=no, quadratic=no)


def beside_zero(loss: VectorTerm) -> Array:
    """Not 0 itself, where one output's undefined slope would spoil those of the others."""
    return to_device(np.full((len(loss.share), loss.outputs), 64 * np.finfo(loss.share.dtype).tiny ** 0.5))


def outside_domain(loss: RowTerm) -> np.ndarray:
    """The rows that need an anchor. A formula of several outputs may fail at 0 alone, and be usable."""
    places = [
        np.zeros(loss.shape),
        *([-np.asarray(beside_zero(loss))] if isinstance(loss, VectorTerm) else []),
    ]
    return np.all([~np.isfinite(row_values(loss, to_device(f))) for f in places], 0)


def probe_everywhere(loss: VectorTerm, visited: tuple[np.ndarray, ...] = ()) -> Findings:
    """Round 0, the targets, and any predictions that a fit has `visited`."""
    n, c = loss.shape
    alike = [leaf for leaf in jax.tree.leaves((loss.y, loss.context)) if leaf.shape in ((n,), (n, c))]
    targets = [to_device(np.broadcast_to(np.asarray(v).reshape(n, -1), (n, c))) for v in alike[:2]]
    around: list[Any] = [beside_zero(loss), *targets, *visited]
    return Findings(*np.any([probe_outputs(loss, centre, True) for centre in around], 0))


def _diagnose_vector(
    loss: VectorTerm, intercept: bool, visited: tuple[np.ndarray, ...], reading: Reading
) -> Diagnosis:
    n, c = len(loss.share), loss.outputs
    everywhere = lambda constant: to_device(np.broadcast_to(constant, (n, c)))
    directions = list(map(to_device, np.eye(c)))
    origin = beside_zero(loss)
    if (row := first_bad_row(outside_domain(loss))) is not None:
        raise NotFiniteAtZero(f"loss is not finite for {loss.describe(row, 0)}.")
    for direction in directions:
        require_usable(loss.section(origin, direction))
    coupled, nonconvex, kinked, walled, sloped = probe_everywhere(loss, visited)
    if reading.proved:
        nonconvex, kinked = False, kinked or reading.has_kinks
    elif not (coupled and nonconvex):
        for rows, centre in zip(*row_places(loss), strict=True):
            there = probe_outputs(loss.on_rows(rows), to_device(centre))
            coupled, nonconvex = coupled or there.coupled, nonconvex or there.nonconvex
    if not coupled:
        return diagnose_separable(loss, intercept, visited, partial(diagnose, reading=reading.of_a_part()))

    if sloped and not (nonconvex or walled):
        return Diagnosis(loss, Kind.CONVEX, (survey_kinked if kinked else survey_coupled)(loss, intercept))

    constant = best_constant(loss) if intercept else to_device(np.zeros(c))
    start, floor, valleys = mean_loss(loss, everywhere(constant)), to_device(-np.inf), None
    if not sloped:
        kind, (valleys, floor) = Kind.DISCONTINUOUS, _one_against_all(loss)
        parts = diagnose(valleys.loss(loss.share), intercept).parts
    else:
        kind = Kind.NONCONVEX if nonconvex else Kind.NONSMOOTH
        few, base = _sample(loss, everywhere(np.asarray(constant) + np.asarray(origin)[0]))
        # Outputs tie at a constant, and then no single one can move without meeting a kink.
        if kinked or walled:
            jitter = np.random.default_rng(0).normal(size=base.shape) * float(typical_move(few, base))
            allowed = np.isfinite(np.asarray(row_values(few, to_device(np.asarray(base) + jitter))))
            base = to_device(np.asarray(base) + jitter * allowed[:, None])
        parts = tuple(diagnose(few.section(base, direction), False) for direction in directions)
    each, no = _stacked(parts), to_device(False, bool)
    found = Survey(constant, start, floor, to_device(each.distance), to_device(each.slope), no, no, no)
    return Diagnosis(loss, kind, found, valleys)


def survey_coupled(loss: VectorTerm, intercept: bool) -> Survey:
    """Of a smooth convex loss that ties its outputs together."""
    _compile_survey(loss, intercept=intercept)
    return _survey_coupled(loss, intercept=intercept)


def _survey_coupled(loss: VectorTerm, *, intercept: bool) -> Survey:
    constant = best_constant(loss) if intercept else to_device(np.zeros(loss.outputs))
    floor, no = lowest_mean(loss, constant), to_device(False, bool)
    start, distance, slope = scales(loss, beside_zero(loss), constant)
    return Survey(constant, start, floor, distance, slope, no, no, no)


_compile_survey = rehearsal(_survey_coupled)


def survey_kinked(loss: VectorTerm, intercept: bool) -> Survey:
    """Of a convex loss with kinks that tie its outputs together. Its floor is left to its piece."""
    constant = best_constant(loss) if intercept else to_device(np.zeros(loss.outputs))
    start, distance, slope = kinked_scales(loss, beside_zero(loss), constant)
    yes, no = to_device(True, bool), to_device(False, bool)
    return Survey(constant, start, to_device(-np.inf), distance, slope, yes, no, no)


def diagnose_separable(
    loss: VectorTerm, intercept: bool, visited: tuple[np.ndarray, ...], examine: Callable[..., Diagnosis]
) -> Diagnosis:
    xp, origin, directions = namespace(loss), beside_zero(loss), np.eye(loss.outputs)
    # With the other outputs at their minima, their losses do not swamp the digits of this one's.
    lowest = [lowest_points(loss.section(origin, to_device(e))) for e in directions]
    base = xp.stack(lowest, 1) + np.asarray(origin)
    sections = (loss.section(to_device(base * (1 - e[None])), to_device(e)) for e in directions)
    parts = tuple(examine(own, intercept, tuple(z[:, j] for z in visited)) for j, own in enumerate(sections))
    each, rest = _stacked(parts), xp.asarray(mean_loss(loss, to_device(base)), float)
    start = mean_loss(loss, to_device(xp.broadcast_to(each.constant, base.shape)))
    floor = rest + xp.sum(xp.asarray(each.floor) - rest)
    flags = (to_device(flag, bool) for flag in (each.sharp.any(), each.trivial.all(), each.quadratic.all()))
    found = Survey._make(
        [*map(to_device, (each.constant, start, floor, each.distance, each.slope)), *flags, ()]
    )
    kind, valleys = max(part.kind for part in parts), None
    if kind == Kind.DISCONTINUOUS:
        own = [part.valleys or explore(part.loss, intercept).valleys for part in parts]  # type: ignore[arg-type]
        valleys = Valleys(*(np.stack(field, 1) for field in zip(*own, strict=True)))
    return Diagnosis(loss, kind, found, valleys, parts)


def _stacked(parts: tuple[Diagnosis, ...]) -> Survey:
    xp, surveys = fetch([part.survey for part in parts])
    return jax.tree.map(lambda *fields: xp.stack(fields), *surveys)


def _sample(loss: VectorTerm, base: Array) -> tuple[VectorTerm, Array]:
    """The loss on few enough rows that measuring the scales of every output is quick."""
    share = np.asarray(loss.share, float)
    if len(share) <= 512:
        return loss, base
    rows = np.random.default_rng(0).choice(len(share), 512, p=share / share.sum())
    return loss.on_rows(rows).with_share(to_device(np.full(512, 1 / 512))), take(base, rows)


def _one_against_all(loss: VectorTerm) -> tuple[Valleys, Array]:
    """For a loss that reads which output is largest: raise the cheapest choice, and lower the others."""
    n, c = len(loss.share), loss.outputs
    costs = np.stack([row_values(loss, to_device(np.tile(e, (n, 1)))) for e in np.eye(c)], 1).astype(float)
    regret = costs - costs.min(1, keepdims=True)
    if not (np.isfinite(regret).all() and regret.any()):
        raise ValueError(
            "loss has no slope, and does not depend on which output is largest, so nothing can guide the "
            "fit. Fit a loss that has a slope, and keep this one for scoring."
        )
    ones, gain = np.ones((n, c)), regret.sum(1, keepdims=True) / (c - 1)
    floor = to_device(np.asarray(loss.share) @ costs.min(1))
    return Valleys(ones, -ones, gain * (regret == 0), regret, ones), floor
