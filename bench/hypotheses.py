"""The level, the power and the speed of the two-sample and independence tests."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

import jaxrkhs as rk

from .harness import Compilation, PeakMemory, Row, arguments, jax_memory, report, timed

Draw = Callable[[Generator, int], Any]
TESTS = {"two-sample": rk.two_sample_test, "independence": rk.independence_test}
BANDWIDTHS = 2.0 ** np.arange(-6, 4)  # The columns have about unit spread.

normal: Draw = lambda rng, n: rng.normal(size=(n, 2))
NULLS: dict[str, Draw] = {
    "normal": normal,
    "Cauchy": lambda rng, n: rng.standard_cauchy((n, 2)),
    "rounded": lambda rng, n: normal(rng, n).round(),
    "counts": lambda rng, n: rng.poisson(1.5, n),
    "binary": lambda rng, n: rng.random(n) < 0.3,
}


def thinned(rng: Generator, n: int, d: int, ripple: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Points in a cube, whose density is proportional to 1 + ripple."""
    points = rng.uniform(-np.pi, np.pi, (4 * n + 100, d))
    return points[2 * rng.random(len(points)) < 1 + ripple(points)][:n]


def rippled(rng: Generator, n: int, height: float, waves: int) -> tuple:
    return rng.uniform(-np.pi, np.pi, n), thinned(rng, n, 1, lambda x: height * np.sin(waves * x[:, 0]))[:, 0]


def chequered(rng: Generator, n: int, height: float, waves: int) -> tuple:
    return tuple(thinned(rng, n, 2, lambda x: height * np.sin(waves * x).prod(1)).T)


def paired(rng: Generator, n: int, respond: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> tuple:
    x, noise = normal(rng, n).T
    return x, respond(x, noise)


# Each is just strong enough for the best bandwidth to find it in most draws of 200 rows.
ALTERNATIVES: dict[tuple[str, str], Draw] = {
    ("two-sample", "shift"): lambda rng, n: (normal(rng, n), normal(rng, n) + 0.2),
    ("two-sample", "scale"): lambda rng, n: (normal(rng, n), 1.2 * normal(rng, n)),
    ("two-sample", "fine ripple"): partial(rippled, height=0.7, waves=10),
    ("two-sample", "coarse ripple"): partial(rippled, height=0.55, waves=4),
    ("independence", "shift"): partial(paired, respond=lambda x, noise: 0.19 * x + noise),
    ("independence", "scale"): partial(paired, respond=lambda x, noise: np.exp(0.15 * x) * noise),
    ("independence", "fine ripple"): partial(chequered, height=1, waves=3),
    ("independence", "coarse ripple"): partial(chequered, height=0.75, waves=2),
}


def pvalues(test: str, draw: Draw, options: Any, draws: int, kernel: Any = None) -> np.ndarray:
    """Every kernel sees the same draws."""
    settings = {"permutations": options.permutations, "progress": False}
    samples = (draw(np.random.default_rng(seed), options.n) for seed in range(draws))
    return np.array(
        [TESTS[test](*pair, kernel, key=key, **settings).pvalue for key, pair in enumerate(samples)]
    )


def level(options: Any) -> Iterator[Row]:
    for test in options.tests:
        for name, draw in NULLS.items():
            found = pvalues(
                test, lambda rng, n, draw=draw: (draw(rng, n), draw(rng, n)), options, options.null_draws
            )
            yield {"task": name, "method": test, "rejected": np.mean(found <= 0.05), "least_p": found.min()}


def power(options: Any) -> Iterator[Row]:
    for (test, name), draw in ALTERNATIVES.items():
        if test in options.tests:
            kernels = [None, *map(rk.RBF, BANDWIDTHS)]
            ours, *each = (np.mean(pvalues(test, draw, options, options.draws, k) <= 0.05) for k in kernels)
            row = {"task": name, "method": test, "rejected": ours, "best_single": max(each)}
            yield row | {"its_bandwidth": BANDWIDTHS[np.argmax(each)], "shortfall": max(each) - ours}


def speed(options: Any) -> Iterator[Row]:
    """With 2,000 permutations and 10 columns. `rows` counts both samples, or the pairs."""
    clock = Compilation()
    for test in options.tests:
        for rows in options.rows:
            X, Z = np.random.default_rng(0).normal(size=(2, rows // (1 + (test == "two-sample")), 10))
            call = partial(TESTS[test], X, Z, progress=False)
            with PeakMemory(jax_memory()) as memory:
                first, _ = timed(call)
            row = {"task": f"{rows} rows", "method": test, "first_s": first, "compile_s": clock.take()}
            seconds = np.median([timed(call)[0] for _ in range(5 if first < 20 else 1)])
            yield row | {"run_s": float(seconds), "peak_MB": memory.megabytes}


PARTS = {"level": (level, "rejected"), "power": (power, "rejected"), "speed": (speed, "run_s")}


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=list(TESTS))
    parser.add_argument("--n", type=int, default=200, help="rows of each sample, for the level and the power")
    parser.add_argument("--permutations", type=int, default=499, help="for the level and the power")
    parser.add_argument("--null-draws", type=int, default=500)
    parser.add_argument("--draws", type=int, default=1000, help="for the power")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 20_000], help="for the speed")
    options = parser.parse_args(argv)
    for name in options.parts:
        run, value = PARTS[name]
        report(f"hypotheses-{name}", list(run(options)), options.out, lambda row: row["task"], value)


if __name__ == "__main__":
    main()
