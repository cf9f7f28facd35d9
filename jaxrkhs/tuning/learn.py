"""From a criterion to its optimum: the start, the descent, a guard against fitting noise, and warnings."""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..core.errors import ConvergenceWarning, warn
from ..core.progress import progress_bar
from ..objectives.probe.examine import examine_loss
from ..problem import Status
from ..solvers.stopping import Optimiser
from .criterion import Bias, Criterion, Schedule
from .descent import Result, descend
from .holdout import CrossValidation
from .joint import Joint
from .starts import choose_start
from .walls import Reader, explain


class _Search(NamedTuple):
    found: Result
    walls: set[Status]  # The faults that it ended against.
    approximate: Status | None = None  # Why its score is still that of rough fits, if it is.


def learn(
    criterion: Criterion, optimizer: Optimiser | None, max_steps: int | None, progress: bool | None
) -> Result:
    joint = isinstance(criterion, Joint)
    steps = (1000 if joint or optimizer else 200) if max_steps is None else max_steps
    with progress_bar(progress, "steps", "tune") as bar:
        search = _search(criterion, Bias(), optimizer, steps, bar)
        if not np.isfinite(search.found.reading.score):
            raise ValueError("The criterion is not finite at these parameters. Raise the penalty.")
        if steps and not joint and _fits_noise(criterion, search.found):
            search = _search(criterion, Bias(caution=1.0), optimizer, steps, bar)

    found, walls, approximate = search
    # The default optimisers shorten their own steps.
    settled = found.settled and not (optimizer and found.overshot)
    taken, score = len(found.history) - 1, f"{found.reading.score:.5g}"
    if walls:
        cause, remedy = explain(walls, criterion.setup.settings.tol)
        warn(
            f"tune's search was stopped by {cause} at a score of {score}, which was still falling. {remedy}",
            ConvergenceWarning,
        )
    elif not settled and (taken < steps or (max_steps is None and not joint)):
        warn(
            f"tune had not settled after {taken} steps, and keeps the best of them. Raise "
            "max_steps; if the optimizer's steps overshoot, lower its learning rate.",
            ConvergenceWarning,
        )
    if approximate is not None:
        cause, remedy = explain([approximate], criterion.setup.settings.tol)
        warn(
            f"tune's score, {score}, is approximate: it is that of rough trial fits, since scoring again at "
            f"full accuracy was stopped by {cause}. {remedy}",
            ConvergenceWarning,
        )
    return found


def _search(criterion: Criterion, bias: Bias, optimizer: Optimiser | None, steps: int, bar: tqdm) -> _Search:
    setup, learnt = criterion.setup, criterion.learnt
    # Rprop reads only the signs of the gradient, so its fits need few digits.
    rough = isinstance(criterion, CrossValidation) and optimizer is None and steps > 0
    read, theta = Reader(criterion, bias._replace(rough=rough)), learnt.encode(learnt.problem)
    if steps:  # The training objective is no guide to a start, since it rewards memorising.
        guide = read
        if isinstance(criterion, Joint):
            guide = Reader(CrossValidation(setup, criterion.split), bias)
        survey = examine_loss(learnt.problem.loss, learnt.problem.intercept).survey
        theta = choose_start(learnt, guide, survey, setup.part)
    schedule = Schedule(optimizer, 30) if optimizer else criterion.default(theta, steps)
    found = descend(read, learnt, np.append(theta, np.zeros(criterion.extra)), schedule, steps, bar)
    search = _Search(found, read.walls(found.theta, found.reading))
    if not rough:
        return search
    if not np.isfinite((exact := criterion(found.theta, bias)).score):
        return search._replace(approximate=exact.fault)
    history = [exact.score if score == found.reading.score else score for score in found.history]
    return search._replace(found=found._replace(reading=exact, history=history))


def _fits_noise(criterion: Criterion, found: Result) -> bool:
    """Whether the fit nearly memorises, and yet beats f = 0 by no more than a search can do by luck."""
    (value, score, scale, *_), rows = found.reading, criterion.rows
    if not (value - score) / Bias().caution > scale / 2:
        return False
    null = criterion(found.theta, Bias(silenced=True))
    # For normal noise this is the gain in log-likelihood.
    return bool(np.isfinite(null.score) and rows / 2 * (null.score - score) / null.scale < np.log(rows))
