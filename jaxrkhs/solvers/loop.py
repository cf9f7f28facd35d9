"""The loop that every method shares. It owns stopping, the history and the progress bar."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, Scalar, fetch, namespace, rehearsal, while_loop
from ..core.division import release, resident, scatter
from ..core.progress import advance_bar, progress_bar
from ..problem import Iterate, RidgeProblem, Status, certify
from .log import Log
from .stopping import PROGRESS, Goals, Judge, Verdict, cautious_gap, judge

RUNNING = np.int32(Status.MAX_STEPS)  # The status of a method that can go on.
_BLAMELESS = 1e-3  # Rounding below this share of the required gap is not what stalled a method.


class Method(Protocol):
    """A way to solve a `RidgeProblem`. Both functions are pure, and must work on traced values too.

    A state is a NamedTuple of arrays whose shapes and dtypes never change. It has at least `best`, the
    `Iterate` to return, and `status`, which is `RUNNING` until the method gives up.
    """

    stride: int  # The steps that one call of `step` takes.

    def init(self, problem: RidgeProblem, start: Iterate) -> PyTree: ...

    def step(self, problem: RidgeProblem, state: PyTree, verdict: Judge, count: Scalar) -> PyTree:
        """Take `count` steps, at most `stride`. `verdict(iterate).target` is the gap to aim at."""


class Outcome(NamedTuple):
    best: Iterate
    status: Any
    steps: Any
    required: Any  # The gap that counts as converged.
    lam: Array
    log: Log


def watch_progress(
    old: Iterate, best: Iterate, gained: Array, stalls: Array, patience: int
) -> tuple[Array, Array]:
    """For a method's own use: the steps in a row that neither `gained` nor cut the gap, and its status."""
    stalls = jnp.where((best.gap < PROGRESS * old.gap) | gained, 0, stalls + 1)
    return stalls, jnp.where(stalls >= patience, Status.PRECISION, RUNNING).astype(jnp.int32)


@rehearsal
def compile_step(method: Method, problem: RidgeProblem) -> None:
    state = method.init(problem, certify(problem, *problem.zero))
    method.step(problem, state, lambda best: Verdict(*[best.gap] * 4), 1)


def run(
    method: Method, problem: RidgeProblem, start: Iterate, goals: Goals, progress: bool | None
) -> Outcome:
    survey, judged = fetch(problem.survey)[1], dict[str, Any]()

    def verdict(best: Iterate) -> Verdict:
        if judged.get("best") is not best:  # A step asks several times.
            judged.update(best=best, verdict=judge(goals, survey, best))
        return judged["verdict"]

    def record(log: Log, steps: Scalar, best: Iterate) -> Log:
        return log.add(steps, best, cautious_gap(survey, best, verdict(best).required))

    def going(carry: PyTree) -> Array:
        state, steps, log = carry
        now, (_, status) = verdict(state.best), fetch(state.status)
        ended = now.finished | (now.converged & log.is_slow)
        return ~ended & (steps < goals.max_steps) & (status == RUNNING)

    def step(carry: PyTree) -> PyTree:
        state, steps, log = carry
        count = namespace(steps).minimum(method.stride, goals.max_steps - steps).astype(np.int32)
        state = method.step(problem, state, verdict, count)
        advance_bar(bar, count, state.best.gap, verdict(state.best).target)
        return state, steps + count, record(log, steps + count, state.best)

    with progress_bar(progress, "steps") as bar, resident():
        problem = scatter(problem)
        first = method.init(problem, start), np.int32(0), record(Log.blank(), 0, start)
        state, steps, log = while_loop(going, step, first)
    last, best = verdict(state.best), release(state.best)
    xp, (status, noise, beta, slope, _) = fetch((state.status, best.noise, best.beta, survey.slope, last))
    rounding = xp.maximum(noise, np.finfo(noise.dtype).eps * xp.max(xp.abs(beta * slope[None])))
    stuck = (status == Status.PRECISION) & (rounding < _BLAMELESS * last.required)
    status = xp.where(last.converged, Status.CONVERGED, xp.where(stuck, Status.STUCK, status))
    return Outcome(best, status.astype(np.int32), steps, last.required, problem.lam, log)
