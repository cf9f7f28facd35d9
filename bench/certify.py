"""Whether the gap bounds the excess, on seeded convex problems: python -m bench.certify.

Our model and cvxpy's are scored by one objective in extended precision. Ours is scored twice, from its α and
b and from the predictions that it returns, and the worse score counts. The excess over cvxpy's score is then
at most the true one, so each fault that is reported is real. The exit status is 1 if there is any.
"""

import argparse
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jaxrkhs as rk

from .problems import Long, draw, peer

TOL, LEAST_CONVERGED = 1e-3, 0.98
# A process can hold only so much compiled code.
_BATCH = 1250


class Verdict(NamedTuple):
    seed: int
    status: str
    faults: tuple[str, ...]
    tightness: float  # The excess as a fraction of the gap.
    sharp: bool  # Whether cvxpy's score is within 1% of the tolerance of ours, or better.


def check(seed: int) -> Verdict:
    """In the working precision."""
    problem = draw(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rk.ConvergenceWarning)
        solution = problem.fit()
    warned = any(issubclass(each.category, rk.ConvergenceWarning) for each in caught)
    gap, converged, predictions = float(solution.gap), bool(solution.converged), solution(problem.X)
    with warnings.catch_warnings(action="ignore"):
        values, norm = problem.expand(solution.alpha)
        readings = values + Long(np.asarray(solution.intercept)), np.asarray(predictions).astype(Long)
        scores, theirs = [problem.objective(each, norm) for each in readings], peer(problem)
    excess, floor, eps = max(scores) - theirs, problem.floor(), np.finfo(solution.gap.dtype).eps
    tolerance = TOL * (max(scores) - floor) + 32 * eps * (problem.start() - floor)
    faults = {
        "gap below the excess": not excess <= gap,
        "CONVERGED outside the tolerance": converged and not max(excess, gap) <= tolerance,
        "failure without a warning": not converged and not warned,
    }
    found = tuple(name for name, present in faults.items() if present)
    sharp = bool(theirs - scores[0] <= tolerance / 100)
    return Verdict(seed, solution.status.name, found, float(excess / max(gap, 1e-300)), sharp)


def _check_all(job: tuple[str, range]) -> list[Verdict]:
    dtype, seeds = job
    jax.config.update("jax_enable_x64", dtype == "float64")
    verdicts = []
    for seed in tqdm(seeds, dtype, leave=False, disable=None):
        verdicts.append(verdict := check(seed))
        for fault in verdict.faults:
            tqdm.write(f"{dtype}, seed {seed}: {fault}", sys.stderr)
    return verdicts


def summarise(dtype: str, verdicts: Iterable[Verdict]) -> bool:
    """Print the counts, and say whether they pass."""
    verdicts = list(verdicts)
    statuses, n = Counter(each.status for each in verdicts), len(verdicts)
    print(f"{dtype}, {n} problems:", ", ".join(f"{name} {count}" for name, count in statuses.most_common()))
    print(f"  cvxpy was accurate enough to judge {sum(each.sharp for each in verdicts)}")
    print(f"  the largest excess was {max(each.tightness for each in verdicts):.4f} of its gap")
    print(f"  faults: {sum(len(each.faults) for each in verdicts)}", flush=True)
    return statuses["CONVERGED"] >= LEAST_CONVERGED * n and not any(each.faults for each in verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="problems in each precision")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--dtype", nargs="+", choices=["float32", "float64"], default=["float32", "float64"])
    parser.add_argument("--processes", type=int, default=2)
    options, start, passed = parser.parse_args(), time.perf_counter(), []
    seeds = range(options.first, options.first + options.count)
    jobs = max(options.processes, -(-len(seeds) // _BATCH))
    with multiprocessing.get_context("spawn").Pool(options.processes, maxtasksperchild=1) as pool:
        for dtype in options.dtype:
            batches = pool.map(_check_all, [(dtype, seeds[i::jobs]) for i in range(jobs)], 1)
            passed.append(summarise(dtype, sorted(each for batch in batches for each in batch)))
    print(f"{time.perf_counter() - start:.0f} s")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
