"""The loop that every method shares. It owns stopping, the history and the progress bar."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core.arrays import working_dtype
from ..core.control import fetch, while_loop
from ..core.progress import advance_bar, progress_bar
from ..objectives.survey import Survey
from .iterate import Iterate
from .solution import Status
from .stopping import Goals, Verdict, cautious_gap, judge

_HISTORY = 128


class Method(Protocol):
    """A state has `best`, an `Iterate`, and `status`, which is MAX_STEPS while the method can go on."""

    @property
    def stride(self) -> int: ...

    def init(self, start: Iterate) -> Any: ...

    def step(self, state: Any, verdict: Callable[[Iterate], Verdict], count: Any) -> Any:
        """Take `count` steps, at most `stride`."""


class Log(NamedTuple):
    """Rows of (step, objective, gap). When the table is full, every other row makes room."""

    table: Any
    recent: Any  # The last gaps.
    records: Any
    spacing: Any

    @classmethod
    def blank(cls) -> "Log":
        table = np.full((_HISTORY, 3), [-1, np.nan, np.nan], working_dtype())
        return cls(table, np.full(11, np.inf, table.dtype), np.int32(0), np.int32(1))

    def add(self, steps: Any, best: Iterate, shown: Any = None) -> "Log":
        """`shown` is the gap for the table, if it is not the iterate's own."""
        row = steps, best.objective, best.gap if shown is None else shown
        xp, ((table, recent, count, spacing), row, gap) = fetch((self, row, best.gap))
        row, full = xp.asarray(row, table.dtype), count > (_HISTORY - 1) * spacing
        table = xp.where(full, xp.concatenate([table[::2], Log.blank().table[::2]]), table)
        spacing = xp.where(full, 2 * spacing, spacing)
        table = xp.where(np.arange(_HISTORY)[:, None] == -(-count // spacing), row[None], table)
        return Log(table, xp.append(recent[1:], gap.astype(table.dtype)), count + 1, spacing)

    def is_slow(self, records: int) -> Any:
        return self.recent[-1] > 0.8 * self.recent[-1 - records]


class Outcome(NamedTuple):
    best: Iterate
    status: Any
    steps: Any
    required: Any  # The gap that counts as converged.
    lam: Any
    log: Log


def run(
    method: Method, start: Iterate, survey: Survey, lam: Any, goals: Goals, progress: bool | None
) -> Outcome:
    survey, judged = fetch(survey)[1], dict[str, Any]()

    def verdict(best: Iterate) -> Verdict:
        if judged.get("best") is not best:
            judged.update(best=best, verdict=judge(goals, survey, best))
        return judged["verdict"]

    def record(log: Log, steps: Any, best: Iterate) -> Log:
        return log.add(steps, best, cautious_gap(survey, best, verdict(best).required))

    def going(carry: tuple[Any, Any, Log]) -> Any:
        state, steps, log = carry
        now, (_, status) = verdict(state.best), fetch(state.status)
        ended = now.finished | (now.converged & log.is_slow(10))
        return ~ended & (steps < goals.max_steps) & (status == Status.MAX_STEPS)

    def step(carry: tuple[Any, Any, Log]) -> tuple[Any, Any, Log]:
        state, steps, log = carry
        count = fetch(steps)[0].minimum(method.stride, goals.max_steps - steps).astype(np.int32)
        state = method.step(state, verdict, count)
        advance_bar(bar, count, state.best.gap, verdict(state.best).target)
        return state, steps + count, record(log, steps + count, state.best)

    with progress_bar(progress, "steps") as bar:
        state, steps, log = while_loop(
            going, step, (method.init(start), np.int32(0), record(Log.blank(), 0, start))
        )
    last, best = verdict(state.best), state.best
    xp, (status, noise, b, slope, _) = fetch((state.status, best.noise, best.intercept, survey.slope, last))
    rounding = xp.maximum(noise, np.finfo(noise.dtype).eps * xp.max(xp.abs(b * slope)))
    status = xp.where((status == Status.PRECISION) & (rounding < 1e-3 * last.required), Status.STUCK, status)
    status = xp.where(last.converged, Status.CONVERGED, status).astype(np.int32)
    return Outcome(best, status, steps, last.required, lam, log)
