"""A long compiled loop, run a stage at a time.

Ctrl-C ends Python's wait for a program but not the program, and all later work queues behind it. So on a
large K, conjugate gradients return to the host every few products.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from ..core.arrays import is_traced
from ..core.compiling import is_staging
from .problem import Data

T = TypeVar("T")

# Entries of K in a stage: a few seconds of streaming on a CPU. A count, and not a time, so that all the
# processes of a mesh agree.
ENTRIES = 2**31


class Stage(NamedTuple):
    """Where the loop was, or None at its start; and how many products it may take, or None for all."""

    state: Any = None
    quota: Any = None

    def run(self, iterate: Callable[[Any], Any], first: Any) -> Any:
        """Iterate a state that has `steps` and `done`."""
        start = first if self.state is None else self.state
        within = lambda s: True if self.quota is None else s.steps < start.steps + self.quota
        return jax.lax.while_loop(lambda s: ~s.done & within(s), iterate, start)


def in_stages(data: Data, call: Callable[[T | None, Stage], tuple[T, Any]]) -> T:
    """`call` gets its last result and a stage, and returns a result and the loop's state."""
    parts = data.operator.parts
    entries = sum(len(K.diagonal) * (K.extra or len(K.diagonal)) for K in parts)
    quota = ENTRIES * (1 if jax.default_backend() == "cpu" else 64) // entries
    # Going on needs a second compilation, which only a large problem repays.
    if quota > 4 or is_traced(data) or is_staging():
        return call(None, Stage())[0]
    stage = Stage(None, np.int32(max(quota, 1)))
    result, state = call(None, stage)
    while state is not None and not state.done:
        result, state = call(result, stage._replace(state=state))
    return result
