"""Values of a kernel that leave the range of the working precision."""

import jax

from ..core import PyTree, if_concrete, surely, working_dtype
from ..core.errors import PrecisionWarning, warn
from ..core.padding import rearrange
from .base import Kernel


@if_concrete
def overflows(kernel: Kernel, result: PyTree) -> bool:
    """Whether a result holds inf or nan. That of a bounded kernel is not read, so nothing waits for it."""
    if kernel._stationary() and kernel._proven():
        return False
    # The sum of squares is the quickest pass over a result, but it may overflow by itself.
    suspect = lambda xp, a: ~xp.isfinite(xp.vdot(a, a))
    # Both extremes are nan if any entry is, and finding them needs no array as large as the result.
    beyond = lambda xp, a: ~(xp.isfinite(a.min(initial=0)) & xp.isfinite(a.max(initial=0)))
    return any(
        surely(rearrange(suspect, a)) and surely(rearrange(beyond, a)) for a in jax.tree.leaves(result)
    )


def warn_if_overflowed(kernel: Kernel, result: PyTree) -> None:
    if overflows(kernel, result):
        own = "" if kernel._proven() else " In a kernel of your own, also look for a division by 0."
        warn(
            f"The result holds inf or nan, because the kernel overflows {working_dtype()} on these points. "
            f"Scale X to about unit size.{own}",
            PrecisionWarning,
        )
