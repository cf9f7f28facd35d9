"""The loop that every method shares. It owns stopping, the history and the progress bar."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from tqdm import tqdm

from ..core.arrays import to_device
from ..objectives.survey import Survey
from .gap import Iterate
from .solution import History, Status

_HISTORY = 128


class Method(Protocol):
    """A state has `best`, an `Iterate`, and `status`, which is MAX_STEPS while the method can go on."""

    stride: int

    def init(self, start: Iterate) -> Any: ...

    def step(self, state: Any, target: Callable[[Iterate], float], count: int) -> Any:
        """Take `count` steps, at most `stride`. A gap of `target(iterate)` would end the fit."""


class Stopping(NamedTuple):
    """A fit has converged at `tol`, and then goes on towards a goal for as long as it makes progress."""

    tol: float
    goals: tuple[float, float] | None  # While no row is at a kink, and while some are. None stops at tol.
    max_steps: int


class Outcome(NamedTuple):
    best: Iterate
    status: Status
    steps: int
    required: float  # The gap that counts as converged.
    history: History


def run(method: Method, start: Iterate, survey: Survey, stopping: Stopping, progress: bool | None) -> Outcome:
    survey, eps = jax.device_get(survey), float(np.finfo(start.alpha.dtype).eps)
    initial, floor = float(survey.start), float(survey.floor)
    size = initial - floor if np.isfinite(floor) else float(survey.span) * float(survey.slope)
    # In a trivial problem, all that separates the start from the floor is the rounding of the constant.
    allowance = 2 * (size + float(start.rounding)) if survey.trivial else 32 * eps * size

    def scale(best: Iterate) -> float:
        return max(
            float(best.objective) - floor if np.isfinite(floor) else initial - float(best.objective), 0
        )

    def target(best: Iterate) -> float:
        if stopping.goals is None:
            return stopping.tol * scale(best)
        # Outliers can inflate a robust loss so far that f = 0 is within tol, so the gain counts too.
        gain = max(initial - float(best.objective), 0)
        return stopping.goals[bool(best.kinked)] * min(scale(best), 10 * gain)

    state, steps, records = method.init(start), 0, []
    shown: dict[str, Any] = {"disable": None, "delay": 3} if progress is None else {"disable": not progress}
    with tqdm(desc="fit", unit=" steps", leave=bool(progress), **shown) as bar:
        while True:
            best, gap = state.best, float(state.best.gap)
            records.append((steps, float(best.objective), gap))
            required = stopping.tol * scale(best) + allowance
            converged = gap <= required < np.inf
            slow = len(records) > 10 and gap > 0.8 * records[-11][2]
            enough = max(target(best), 2 * (float(best.noise) + float(best.rounding)))
            halted = steps >= stopping.max_steps or int(state.status) != Status.MAX_STEPS
            if halted or (converged and (slow or survey.trivial or gap <= enough)):
                break
            count = min(method.stride, stopping.max_steps - steps)
            state, steps = method.step(state, target, count), steps + count
            bar.set_postfix_str(f"gap {gap:.1e}, aiming at {target(best):.1e}", refresh=False)
            bar.update(count)
    status = Status.CONVERGED if converged else Status(int(state.status))
    if (
        status == Status.PRECISION
        and max(float(best.noise), eps * abs(float(best.intercept * survey.slope))) < 1e-3 * required
    ):
        status = Status.STUCK
    return Outcome(best, status, steps, required, _history(records))


def _history(records: list[tuple[int, float, float]]) -> History:
    table = np.full((_HISTORY, 3), [-1, np.nan, np.nan])
    kept = np.linspace(0, len(records) - 1, min(len(records), _HISTORY)).round().astype(int)
    table[: len(kept)] = np.array(records)[kept]
    return History(to_device(table[:, 0], np.int32), to_device(table[:, 1]), to_device(table[:, 2]))
