"""Whether K is quicker to store or to recompute, by a count.

A clock would make equal calls give different digits. The unit is the time to read one stored entry on a CPU.
An accelerator reads its memory so fast that storing always pays.
"""

from typing import NamedTuple

import jax

from ..core import count_rows
from ..core.devices import default_device
from ..kernels import Kernel, Points
from .grid import make_grid

# An entry's first write, which has to fault in its page; a profile; and each number in a point's features.
_WRITE, _PROFILE, _FEATURE = 14, 2.6, 0.05
# Beyond this many entries, few of the pages have been in use lately, and a write costs about twice as much.
_COLD = 2**29
_TRIANGLE = 0.6  # Of the entries, what a product computes if it uses symmetry.
_FEW_ROWS = 6000  # Below this K takes little time and memory either way.


class Demand(NamedTuple):
    """About how many products with the whole of K a solver needs, if that is stored and if it is not."""

    stored: float
    streamed: float


def storing_pays(kernel: Kernel, X: Points, demand: Demand) -> bool:
    if count_rows(X) < _FEW_ROWS or default_device().platform != "cpu":
        return True
    grid = jax.eval_shape(make_grid, kernel, X, None)
    if not kernel._proven() or kernel._width(grid.columns) > 1:  # Its cost is unknown.
        return True
    entry = _PROFILE * _formulas(kernel) + _FEATURE * grid.features
    write = _WRITE * (2 if count_rows(X) ** 2 > _COLD else 1)
    return write + entry + demand.stored < _TRIANGLE * entry * demand.streamed


def _formulas(kernel: Kernel) -> int:
    return sum(map(_formulas, kernel._parts())) or 1
