"""`two_sample_test` and `independence_test`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import Batch, Key
from ..core.batches import require_aligned
from ..core.checks import as_count, make_rng
from ..core.devices import on_one_device
from ..core.times import keeping_times
from ..core.tracing import require_eager
from ..inference.hypotheses.candidates import Candidates, candidates
from ..inference.hypotheses.matrices import Contrast, Matrix
from ..inference.hypotheses.shifts import inner, permute
from ..inference.hypotheses.verdict import Verdict, judge
from ..kernels import Kernel, Kernels

_MOST_PERMUTATIONS = 10**6


@on_one_device
@keeping_times
def two_sample_test(
    X: Batch,
    Z: Batch,
    kernel: Kernels | None = None,
    *,
    permutations: int = 2000,
    key: Key = None,
    progress: bool | None = None,
) -> Verdict:
    """A permutation test of whether the rows of X and of Z come from one distribution. K is not stored.

    Args:
        kernel: a kernel, or a list of them to combine. By default, RBF kernels of many bandwidths, with each
            column in units of its own spread. The p-value allows for trying them all.
        permutations: the least p-value is 1 / (permutations + 1).
        key: a JAX key or an integer seed. The default is fixed.

    Returns:
        `.pvalue`; the `.kernel` that gave the most evidence; and as `.statistic`, its unbiased estimate of
        MMD², which can be negative.
    """
    count, rng = _read("two_sample_test", permutations, (X, Z, kernel, key)), make_rng(key)
    side = candidates(kernel, "kernel", {"X": X, "Z": Z}, rng)
    pvalue, (best, _), total = _test(
        side.matrices(), [Contrast.of(*side.sizes)], [side], count, rng, progress
    )
    return Verdict(total, pvalue, side.kernels[best])


@on_one_device
@keeping_times
def independence_test(
    X: Batch,
    Y: Batch,
    kernels: Any = None,
    *,
    permutations: int = 2000,
    key: Key = None,
    progress: bool | None = None,
) -> Verdict:
    """A permutation test of whether each row of X is independent of the same row of Y. K is not stored.

    Args:
        kernels: a pair, for X and for Y, each like `kernel` in `two_sample_test`; or one kernel for both.
        permutations: the least p-value is 1 / (permutations + 1).
        key: a JAX key or an integer seed. The default is fixed.

    Returns:
        `.pvalue`; as `.kernel`, the pair that gave the most evidence; and as `.statistic`, its
        HSIC = tr(HKHL) / n², where H centres the rows.
    """
    count, rng = _read("independence_test", permutations, (X, Y, kernels, key)), make_rng(key)
    if len(pair := kernels if isinstance(kernels, list | tuple) else [kernels] * 2) != 2:
        raise ValueError(f"kernels has {len(pair)} entries. Pass two, for X and for Y; each may be a list.")
    require_aligned(X=X, Y=Y)
    sides = candidates(pair[0], "kernels", {"X": X}, rng), candidates(pair[1], "kernels", {"Y": Y}, rng)
    (n,), (m,) = (side.sizes for side in sides)
    if n != m:
        raise ValueError(
            f"X has {n} rows and Y has {m}, but they must be paired. To compare two samples, use "
            "rk.two_sample_test."
        )
    pvalue, (i, j), total = _test(sides[0].matrices(), sides[1].matrices(), sides, count, rng, progress)
    return Verdict(total / n**2, pvalue, (sides[0].kernels[i], sides[1].kernels[j]))


def _test(
    left: Sequence[Matrix],
    right: Sequence[Matrix],
    sides: Sequence[Candidates],
    permutations: int,
    rng: np.random.Generator,
    progress: bool | None,
) -> tuple[float, tuple[int, int], float]:
    """The p-value, the pair of matrices that gave the most evidence, and their inner product."""
    found = permute(left, right, marks := sides[0].marks, permutations, rng, progress)
    pvalue, best = judge(found, *sides)
    i, j = (*best, 0)[:2]
    return (
        pvalue,
        (i, j),
        float(found.statistics[0, i, j]) if found.whole else inner(left[i], right[j], len(marks)),
    )


def _read(name: str, permutations: int, arguments: Any) -> int:
    if isinstance(arguments[0], Kernel):
        raise TypeError(f"X is a kernel. {name} takes the rows first, and then an optional kernel.")
    require_eager(name, arguments, instead="rk.mmd")
    if (count := as_count(permutations, "permutations")) > _MOST_PERMUTATIONS:
        raise ValueError(f"permutations is {count}, and the limit is {_MOST_PERMUTATIONS}. Pass fewer.")
    return count
