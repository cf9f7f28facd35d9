"""Values of a kernel that leave the range of the working precision."""

import jax

from ..core import PyTree, if_concrete, surely, working_dtype
from ..core.errors import PrecisionWarning, warn
from ..core.padding import rearrange
from .base import Kernel


@if_concrete
def overflows(kernel: Kernel, result: PyTree) -> bool:
    """Whether a result holds inf or nan. That of a bounded kernel is not read, so nothing waits for it."""
    # Both extremes are nan if any entry is, and finding them needs no array as large as the result.
    beyond = lambda xp, a: ~(xp.isfinite(a.min(initial=0)) & xp.isfinite(a.max(initial=0)))
    return not kernel._stationary() and any(surely(rearrange(beyond, a)) for a in jax.tree.leaves(result))


def warn_if_overflowed(kernel: Kernel, result: PyTree) -> None:
    if overflows(kernel, result):
        own = "" if kernel._proven() else " In a kernel of your own, also look for a division by 0."
        warn(
            f"The result holds inf or nan, because the kernel overflows {working_dtype()} on these points. "
            f"Scale X to about unit size.{own}",
            PrecisionWarning,
        )
