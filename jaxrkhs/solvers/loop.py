"""The loop that every method shares. It owns stopping, the history and the progress bar."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, Scalar, fetch, is_traced, jit, namespace, rehearsal, to_device, while_loop
from ..core.division import release, resident, scatter
from ..core.progress import advance_bar, progress_bar
from ..problem import Iterate, RidgeProblem, Status, certify
from .log import Log
from .pace import steps_at_once
from .status import RUNNING, Facts, of_ridge_fit
from .stopping import PROGRESS, Goals, Judge, Verdict, judge


class Method(Protocol):
    """A way to solve a `RidgeProblem`. Both functions are pure, and must work on traced values too.

    A state is a NamedTuple of arrays whose shapes and dtypes never change. It has at least `best`, the
    `Iterate` to return, and `status`, which is `RUNNING` until the method gives up. If the method is a
    pytree, an accelerator takes many of its steps in one program.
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
    facts: Facts | None = None  # For the final status. Until then, `status` is that of the method.


def watch_progress(
    old: Iterate, best: Iterate, gained: Array, stalls: Array, patience: int
) -> tuple[Array, Array]:
    """For a method's own use: the steps in a row that neither `gained` nor cut the gap, and its status."""
    stalls = jnp.where((best.gap < PROGRESS * old.gap) | gained, 0, stalls + 1)
    return stalls, jnp.where(stalls >= patience, Status.PRECISION, RUNNING).astype(jnp.int32)


def compile_step(method: Method, problem: RidgeProblem) -> None:
    if not steps_at_once(problem):
        _rehearse_step(method, problem)


@rehearsal
def _rehearse_step(method: Method, problem: RidgeProblem) -> None:
    state = method.init(problem, certify(problem, *problem.zero))
    method.step(problem, state, lambda best: Verdict(*[best.gap] * 4), 1)


class _Carry(NamedTuple):
    state: PyTree
    steps: Any
    log: Log


class _Loop:
    def __init__(self, method: Method, problem: RidgeProblem, goals: Goals) -> None:
        self.method, self.problem, self.goals = method, problem, goals
        self.survey, self._judged = fetch(problem.survey)[1], dict[str, Any]()

    def verdict(self, best: Iterate) -> Verdict:
        if self._judged.get("best") is not best:  # A step asks several times.
            self._judged.update(best=best, verdict=judge(self.goals, self.survey, best))
        return self._judged["verdict"]

    def record(self, log: Log, steps: Scalar, best: Iterate) -> Log:
        return log.add(steps, best)

    def going(self, carry: _Carry) -> Array:
        now, (_, status) = self.verdict(carry.state.best), fetch(carry.state.status)
        ended = now.finished | (now.converged & carry.log.is_slow)
        return ~ended & (carry.steps < self.goals.max_steps) & (status == RUNNING)

    def step(self, carry: _Carry) -> _Carry:
        state, steps, log = carry
        count = namespace(steps).minimum(self.method.stride, self.goals.max_steps - steps).astype(np.int32)
        state = self.method.step(self.problem, state, self.verdict, count)
        return _Carry(state, steps + count, self.record(log, steps + count, state.best))

    def finish(self, carry: _Carry, bar: Any) -> _Carry:
        def shown(new: _Carry, old: _Carry) -> _Carry:
            advance_bar(bar, new.steps - old.steps, new.state.best.gap, self.verdict(new.state.best).target)
            return new

        compilable = not (
            jax.tree_util.all_leaves([self.method]) or is_traced(self.method, self.goals, carry)
        )
        if not compilable or not (pace := steps_at_once(self.problem)):
            return while_loop(self.going, lambda old: shown(self.step(old), old), carry)
        goals, limit = self.goals, 0
        while carry.steps == limit and self.going(carry):
            limit = min(goals.max_steps, int(carry.steps + pace.count))
            bounded = goals._replace(max_steps=limit, cap=to_device(goals.cap))
            state, *rest = _burst(self.method, self.problem, bounded, carry, within_gain=goals.within_gain)
            carry = shown(_Carry(state, *fetch(rest)[1]), carry)
            pace.update()
        return carry


@jit
def _burst(
    method: Method, problem: RidgeProblem, goals: Goals, carry: _Carry, *, within_gain: float
) -> _Carry:
    loop = _Loop(method, problem, goals._replace(within_gain=within_gain))
    return while_loop(loop.going, loop.step, carry)


def run(
    method: Method, problem: RidgeProblem, start: Iterate, goals: Goals, progress: bool | None
) -> Outcome:
    with progress_bar(progress, "steps") as bar, resident():
        loop = _Loop(method, scatter(problem), goals)
        first = _Carry(method.init(loop.problem, start), np.int32(0), loop.record(Log.blank(), 0, start))
        state, steps, log = loop.finish(first, bar)
    last, best = loop.verdict(state.best), release(state.best)
    status = of_ridge_fit(state.status, last, best, problem._replace(survey=loop.survey))
    return Outcome(best, status, steps, last.required, problem.lam, log)
