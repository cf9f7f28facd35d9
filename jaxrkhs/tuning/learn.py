"""From a criterion to its optimum: the start, the descent, and a guard against fitting noise."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import working_dtype
from ..core.errors import ConvergenceWarning, warn
from ..solvers.solve import examine_loss
from .criterion import Bias, Criterion, Reading, Schedule
from .descent import Result, descend
from .holdout import CrossValidation
from .joint import Joint
from .starts import choose_start


def learn(judge: Criterion, optimizer: Any, max_steps: int | None, progress: bool | None) -> Result:
    setup, knobs, joint = judge.setup, judge.knobs, isinstance(judge, Joint)
    steps = (1000 if joint or optimizer else 200) if max_steps is None else max_steps
    survey = examine_loss(knobs.model.loss, setup.intercept).survey

    def minimise(bias: Bias) -> Result:
        # Rprop reads only the signs of the gradient, so its fits need few digits.
        rough = bias._replace(rough=isinstance(judge, CrossValidation) and optimizer is None and steps > 0)
        read, theta = _remembering(judge, rough), knobs.encode(knobs.model)
        if steps:  # The training objective is no guide to a start, since it rewards memorising.
            guide = _remembering(CrossValidation(setup, 2), bias) if joint else read
            theta = choose_start(knobs, guide, survey, setup.part)
        schedule = Schedule(optimizer, 30) if optimizer else judge.default(theta, steps)
        theta = np.append(theta, np.zeros(judge.extra))
        found = descend(read, knobs, theta, schedule, steps, progress)
        if rough != bias and np.isfinite((exact := judge(found.theta, bias)).score):
            history = [exact.score if score == found.reading.score else score for score in found.history]
            return found._replace(reading=exact, history=history)
        return found

    found = minimise(Bias())
    if not np.isfinite(found.reading.score):
        raise ValueError(
            "The criterion is not finite at these parameters. Raise the penalty, or use float64."
        )
    if steps and not joint and _fits_noise(judge, found):
        found = minimise(Bias(caution=1.0))
    # The default optimisers shorten their own steps.
    settled = found.settled and not (optimizer and found.overshot)
    if not settled and (len(found.history) <= steps or (max_steps is None and not joint)):
        warn(
            f"tune had not settled after {len(found.history) - 1} steps, and keeps the best of them. Raise "
            "max_steps; if the optimizer's steps overshoot, lower its learning rate.",
            ConvergenceWarning,
        )
    return found


def _fits_noise(judge: Criterion, found: Result) -> bool:
    """Whether the fit nearly memorises, and yet beats f = 0 by no more than a search can do by luck."""
    (value, score, scale, _), rows = found.reading, np.count_nonzero(np.asarray(judge.knobs.model.loss.share))
    if not (value - score) / Bias().caution > scale / 2:
        return False
    null = judge(found.theta, Bias(silenced=True))
    # For normal noise this is the gain in log-likelihood.
    return bool(np.isfinite(null.score) and rows / 2 * (null.score - score) / null.scale < np.log(rows))


def _remembering(judge: Criterion, bias: Bias) -> Callable[[np.ndarray], Reading]:
    dtype = working_dtype()
    cached = functools.lru_cache(64)(lambda key: judge(np.frombuffer(key, dtype).astype(float), bias))
    return lambda theta: cached(theta.astype(dtype).tobytes())
