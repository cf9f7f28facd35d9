"""Time float32 RBF matrices and products K·v, with lengthscale √d on standard normal points."""

import itertools
import os
import statistics
import sys
import time
from typing import Any

# Leave room on a GPU for the other libraries.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import numpy as np

from . import peers
from .harness import PeakMemory, Row, arguments, bandwidth, report, timed


def error(result: Any, X: np.ndarray, Z: np.ndarray, v: np.ndarray | None) -> float:
    """The largest error in an entry of K, or in K·v as a fraction of its largest entry, against float64."""
    result = np.asarray(result.cpu() if hasattr(result, "cpu") else result)
    x, z = (a.astype(float) / a.shape[1] ** 0.5 for a in (X, Z))
    worst = 0.0
    for i in range(0, len(x), 512):
        rows = x[i : i + 512]
        K = np.exp(rows @ z.T - 0.5 * (rows**2).sum(1)[:, None] - 0.5 * (z**2).sum(1)[None])
        worst = max(worst, float(np.abs(result[i : i + 512] - (K if v is None else K @ v)).max()))
    return worst if v is None else worst / float(np.abs(result).max())


def compare(task: str, n: int, d: int, same: bool, methods: list[str], repeats: int) -> list[Row]:
    rng = np.random.default_rng(0)
    X, Z, v = (rng.normal(size=shape).astype(np.float32) for shape in ((n, d), (n, d), n))
    inputs = X, None if same else Z, v if task == "matvec" else None
    found = [peer for name in methods if (peer := peers.ALL[name](*inputs, d**0.5))]

    rows, firsts = [], []
    for peer in found:
        firsts.append(timed(peer.calls[0])[0])
        with PeakMemory(peer.memory) as peak:
            result = timed(peer.calls[0])[1]
        row = {"task": task, "n": n, "d": d, "Z": "X" if same else "other", "method": peer.name}
        rows.append(
            row | {"peak_MB": round(peak.megabytes), "error": error(result, X, X if same else Z, inputs[2])}
        )
        del result

    # Taking turns spreads the machine's drift over all methods. The pause lets idle threads stop spinning.
    times: list[list[list[float]]] = [[[] for _ in peer.calls] for peer in found]
    for turn in range(repeats):
        for peer, variants in zip(found, times, strict=True):
            for call, seconds in zip(peer.calls, variants, strict=True):
                if turn < 2 or seconds[-1] < 3:
                    time.sleep(0.2)
                    seconds.append(timed(call)[0])
    runs = [min(map(statistics.median, variants)) for variants in times]
    for row, first, run, variants in zip(rows, firsts, runs, times, strict=True):
        compile_s = max(first - statistics.median(variants[0]), 0.0)
        row |= {"compile_s": compile_s, "run_s": run, "vs_first": run / runs[0]}
        # Above 1, K·v is faster than reading a stored matrix could be.
        row["of_bandwidth"] = 4 * n * n / run / bandwidth()
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--n", type=int, nargs="+", default=[2048, 10240])
    parser.add_argument("--d", type=int, nargs="+", default=[3, 10, 100, 784])
    parser.add_argument("--tasks", nargs="+", choices=["gram", "matvec"], default=["gram", "matvec"])
    parser.add_argument("--methods", nargs="+", choices=list(peers.ALL), default=list(peers.ALL))
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args(argv)
    rows = []
    for task, n, d, same in itertools.product(args.tasks, args.n, args.d, (True, False)):
        print(f"{task}, n = {n}, d = {d}, Z {'=' if same else '≠'} X", file=sys.stderr)
        rows += compare(task, n, d, same, args.methods, args.repeats)
    report("gram", rows, args.out, lambda r: f"{r['task']}, n={r['n']}, d={r['d']}, Z={r['Z']}")


if __name__ == "__main__":
    main()
