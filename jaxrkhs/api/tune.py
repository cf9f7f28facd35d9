"""`tune`: check the arguments, learn the hyperparameters, and fit with them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh

from ..core import Batch, Key, Numbers, callers_dtype, retyped, to_device, with_leaves
from ..core.batches import take_batch
from ..core.checks import as_count, as_parameter, make_rng, require_optimiser
from ..core.devices import on_one_device
from ..core.division import dividing
from ..core.dtypes import in_float64_unless_traced
from ..core.threads import few_threads
from ..core.tracing import require_eager
from ..kernels import Kernels
from ..objectives.coupled import Coupled
from ..objectives.losses import Expectile, Loss, LossLike, Pinball
from ..objectives.penalties import PenaltyLike, Ridge, as_penalty, ridge_weight
from ..objectives.recording import record_loss
from ..objectives.term import DataTerm, RowTerm, row_derivatives
from ..operators.observed.design import ObservedDesign
from ..problem import Problem, Solution, Tuning
from ..solvers.stopping import Optimiser, Settings
from ..tuning.criterion import Criterion, Setup
from ..tuning.dense import Evidence, LeaveOneOut
from ..tuning.holdout import (
    FOLDS,
    GUIDING_FOLDS,
    CrossValidation,
    count_samples,
    for_folds,
    subset_rows,
    take_subset,
)
from ..tuning.joint import Joint
from ..tuning.learn import learn
from ..tuning.outputs import SharedEvidence, has_several_outputs
from ..tuning.parameters import Parameters
from ..tuning.prior import Belief, Prior
from .arguments import Arguments, additions, checked
from .fit import solutions
from .placement import all_rows, budget_for, require_agreement
from .splits import is_count, read_folds
from .terms import Constraint, Observe, Term


@on_one_device
@in_float64_unless_traced
def tune(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    *,
    loss: LossLike,
    penalty: PenaltyLike,
    criterion: str = "cv",
    optimizer: Optimiser | None = None,
    freeze: str | Iterable[str] = (),
    bounds: Mapping[str, Any] | None = None,
    prior: Belief | None = None,
    subset: Batch = None,
    folds: Batch = None,
    score: LossLike | None = None,
    loss_parameters: Mapping[str, Numbers] | None = None,
    max_steps: int | None = None,
    weights: Batch = None,
    intercept: bool | Sequence[bool] = False,
    observe: Observe | None = None,
    terms: Sequence[Term] = (),
    constraints: Sequence[Constraint] = (),
    basis: Any = None,
    outputs: int | None = None,
    centers: Batch = None,
    tol: float | None = None,
    key: Key = None,
    memory: float | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Solution:
    """Learn the kernel's parameters and the penalty's weight by gradient, then fit all the data with them.

    Args:
        criterion: "cv", "loo", "evidence" or "joint".
        optimizer: any optax optimiser. It moves the logarithms of positive parameters. The default has
            no learning rate.
        freeze: names to hold fixed, from `rk.parameters(kernel)` and "penalty". A name covers all below it.
        bounds: (low, high) by name, with None for no limit.
        prior: for "evidence", a function of the dict of learnt parameters that gives minus their log
            density. It is added to the score.
        subset: tune on this many random rows, or on these rows.
        folds: for "cv", as in `cross_predict`; 5 by default.
        score: for "cv" and "loo", the loss on held-out rows; by default `loss`.
        loss_parameters: starting values of the loss's own parameters, to learn those too: fields of a
            built-in loss, or keyword arguments of a function. It needs `score`.
        max_steps: of the optimiser.
        centers: every fit and the criterion use the same ones. They are not learnt.

    The other arguments are those of `fit`.

    Returns:
        The refitted `Solution`. Its `tuning` holds the learnt `parameters`, the `score` and its `history`.
    """
    settings = checked(Settings(None, tol, None, key, memory, progress))
    max_steps = None if max_steps is None else as_count(max_steps, "max_steps", least=0)
    require_optimiser(optimizer, "optimizer")
    _check_choices(criterion, folds, score, loss_parameters, prior)
    budget_for(kernel, X, outputs, centers, mesh, None)
    exposed, loss_leaves, limits = _expose(loss, loss_parameters or {})
    arguments = Arguments(
        kernel,
        X,
        y,
        exposed,
        weights,
        intercept,
        outputs,
        centers,
        mesh,
        key,
        **additions(observe, terms, constraints, basis),
    )
    problem = arguments.pose()
    folds = FOLDS if folds is None else folds
    if problem.design.is_shared and (not is_count(folds) or np.iterable(subset)):
        raise ValueError("With several processes, folds and subset cannot list rows. Pass each as a number.")
    require_eager("tune", problem, Q := as_penalty(penalty))
    whole = problem.variables(Ridge(lam) if (lam := ridge_weight(Q)) else Q)
    y, weights = all_rows(mesh, y, weights)
    arguments = arguments._replace(y=y, weights=weights)
    rows = subset_rows(whole, subset, make_rng(key))
    sample, scorer, part = _on_subset(arguments, problem, whole, score, rows)
    features = criterion != "joint" and not (criterion == "evidence" and has_several_outputs(sample))
    used, n = sample.padded(memory, features), count_samples(sample)
    scorer = scorer and scorer.with_idle_rows(used.loss.terms[0].shape[0] - n, n)

    split: Any = None
    if criterion in ("cv", "joint"):
        split = read_folds(folds if criterion == "cv" else GUIDING_FOLDS, whole, arguments, rows)
        used, scorer = for_folds(used, scorer, split)
    held = [freeze] if isinstance(freeze, str) else list(freeze)
    held += ["penalty"] * (criterion == "joint" and isinstance(whole.penalty, Ridge))
    bounds = limits | dict(bounds) if isinstance(bounds, Mapping) else bounds or limits
    learnt = Parameters(used, loss_leaves, held, bounds)
    beliefs = Prior(learnt, prior)
    weight = part * (count_samples(whole) if weights is None else float(np.sum(np.asarray(weights, float))))
    setup = Setup(learnt, settings, scorer, weight, part)
    with dividing(used.design.division):
        measure: Criterion = {
            "cv": lambda: CrossValidation(setup, split),
            "loo": lambda: LeaveOneOut(setup),
            "evidence": lambda: (SharedEvidence if has_several_outputs(used) else Evidence)(setup, beliefs),
            "joint": lambda: Joint(setup, whole, split),
        }[criterion]()
        search = criterion, folds, optimizer is None, max_steps, learnt.moving, learnt.low, learnt.high
        require_agreement(used, settings, search, scorer, beliefs.first)
        with few_threads(math.prod(used.loss.shape)):
            found = learn(measure, optimizer, max_steps, progress)
    values = {name: retyped(own, callers_dtype()) for name, own in learnt.values(found.theta).items()}
    final = with_leaves(whole, Parameters(whole, loss_leaves, held, bounds).moving, list(values.values()))
    final = (measure.rescale(final) if isinstance(measure, Joint) else final)._replace(frame=problem.frame)
    tuning = Tuning(
        values, *(to_device(own, callers_dtype()) for own in (found.reading.score, found.history))
    )
    return dataclasses.replace(solutions(final, arguments, settings)[0], tuning=tuning)


def _on_subset(
    arguments: Arguments, problem: Problem, whole: Problem, score: LossLike | None, rows: np.ndarray | None
) -> tuple[Problem, DataTerm | None, float]:
    """The problem and the score on those rows, and the rows' share of the whole."""
    scored = lambda own, problem: None if score is None else _record_score(score, own.y, own.weights, problem)
    if rows is None:
        return whole, scored(arguments, problem), 1.0
    part = float(np.asarray(whole.loss.terms[0].share, float)[rows].sum())
    if (
        not isinstance(whole.design, ObservedDesign)
        and isinstance(whole.loss, RowTerm)
        and not isinstance(score, Coupled)
    ):
        return *take_subset(whole, scored(arguments, problem), rows, part), part
    # These must be posed anew. The further terms keep their weight against the penalty.
    cut: Any = {
        name: None if (v := getattr(arguments, name)) is None else take_batch(v, rows)
        for name in ("X", "y", "weights")
    }
    if isinstance(arguments.loss, list | tuple):
        cut["loss"] = [arguments.loss[i] for i in rows]
    own = arguments._replace(
        terms=[dataclasses.replace(t, scale=np.asarray(t.scale) / part) for t in arguments.terms], **cut
    )
    return (sample := own.pose()).variables(whole.penalty), scored(own, sample), part


def _check_choices(
    criterion: str, folds: Batch, score: object, loss_parameters: object, prior: object
) -> None:
    if criterion not in ("cv", "loo", "evidence", "joint"):
        raise ValueError(f'criterion is {criterion!r}. Pass "cv", "loo", "evidence" or "joint".')
    uses = ("folds", folds, ["cv"]), ("score", score, ["cv", "loo"]), ("prior", prior, ["evidence"])
    for name, value, users in uses:
        if value is not None and criterion not in users:
            raise ValueError(
                f'criterion="{criterion}" has no use for {name}. Leave it out, or use criterion="{users[0]}".'
            )
    if loss_parameters and score is None:
        raise ValueError(
            "loss_parameters needs a separate score, since a loss can be made small by its own parameters "
            'alone. Pass one, such as score=rk.losses.Absolute(), with criterion="cv" or "loo".'
        )


def _expose(loss: Any, given: Mapping[str, Numbers]) -> tuple[Any, dict[str, int], dict[str, Any]]:
    """The loss with the given parameters as leaves; their positions among its leaves; and their ranges."""
    if not given:
        return loss, {}, {}
    values = {name: as_parameter(value, name, sign="finite", vector=True) for name, value in given.items()}
    values = {name: to_device(np.asarray(value)) for name, value in values.items()}
    if type(loss) is Coupled:
        loss = Coupled(jax.tree_util.Partial(loss.fn, **values))
    elif not isinstance(loss, Loss | Coupled):
        loss = jax.tree_util.Partial(loss, **values)
    elif unknown := set(values) - set(fields := vars(loss)):
        raise ValueError(f"loss_parameters names {sorted(unknown)}, but {loss!r} has {sorted(fields)}.")
    else:
        loss = type(loss)(**(fields | values))  # type: ignore[arg-type]
        values = {name: getattr(loss, name) for name in values}
    leaves = list(map(id, jax.tree.leaves(eqx.filter(loss, eqx.is_inexact_array))))
    limits = {"loss.tau": (1e-3, 1 - 1e-3)} if isinstance(loss, Pinball | Expectile) else {}
    return loss, {name: leaves.index(id(value)) for name, value in values.items()}, limits


def _record_score(score: LossLike, y: Batch, weights: Batch, problem: Problem) -> DataTerm:
    shape = problem.loss.terms[0].shape
    n, outputs = count_samples(problem), shape[1] if len(shape) == 2 else None
    try:
        rows = record_loss(score, y, weights, n, outputs)
    except (TypeError, ValueError) as error:
        raise type(error)(f"score is not a valid loss: {error}") from error
    places = (to_device(np.full(rows.shape, f)) for f in (0.013, -1.7, 290))
    if not any(np.any(np.asarray(row_derivatives(rows, f).slope)) for f in places):
        raise ValueError("score has no slope, so it gives no gradient. Use a smooth one, such as Logistic().")
    return rows
