"""How much work a device is given between two returns to the host.

Each return leaves an accelerator idle. But Ctrl-C ends only Python's wait for a program, and all later work
queues behind that program. So work is handed out in parts of about half a second. Where one part ends has no
effect on the result.
"""

import time

import jax
import numpy as np

from ..core import is_eager
from ..problem import RidgeProblem

_SECONDS = 0.5
_GROWTH = 8  # From one part to the next, at most.
# Entries of K for the first part: a few seconds of streaming on a CPU, and a fraction of one on a small GPU.
ENTRIES, _ACCELERATION = 2**31, 16
_FEW_PRODUCTS = 4  # On a CPU. Resuming a solve needs a second compilation, which only parts this short repay.
_STEP_PRODUCTS = 32  # About as many as a Newton step takes.
_MOST_STEPS = 16  # In a first part. On a small K their cost is that of launching them.


class Pace:
    """The count of steps or products for the next part."""

    def __init__(self, count: int, problem: RidgeProblem) -> None:
        self.count, self._since = np.int32(max(count, 1)), time.perf_counter()
        # The processes of a mesh must agree, and their clocks do not.
        self._timed = all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(problem))

    def update(self) -> None:
        """Call it once a part has finished."""
        before, self._since = self._since, time.perf_counter()
        if self._timed:
            factor = _SECONDS / max(self._since - before, _SECONDS / _GROWTH)
            self.count = np.int32(np.clip(factor * self.count, 1, 2**20))


def is_accelerated() -> bool:
    return jax.default_backend() != "cpu"


def steps_at_once(problem: RidgeProblem) -> Pace | None:
    """None if the host is to take each step."""
    steps = min(_products(problem) // _STEP_PRODUCTS, _MOST_STEPS) if is_accelerated() else 0
    return Pace(steps, problem) if steps and is_eager(problem) else None


def products_at_once(problem: RidgeProblem) -> Pace | None:
    """None if conjugate gradients are to run to their end."""
    count, most = _products(problem), _STEP_PRODUCTS if is_accelerated() else _FEW_PRODUCTS
    return Pace(count, problem) if count <= most and is_eager(problem) else None


def _products(problem: RidgeProblem) -> int:
    return (_ACCELERATION if is_accelerated() else 1) * ENTRIES // sum(span.entries for span in problem.spans)
