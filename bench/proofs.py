"""Random formulas as losses: no proof of convexity may be false, and no planted dip may get a gap.

python -m bench.proofs [--formulas 10000] [--dips 1000]
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk
from jaxrkhs.objectives.probe.reading import read_loss
from jaxrkhs.objectives.recording import record_loss

Formula = Callable[[Any, Any, Any], Any]  # Of NumPy or jax.numpy, a target and a prediction.

TARGETS = np.array([-1.5, 0.25, 2.0])
_SIDE = np.concatenate(
    [np.geomspace(1e-4, 0.01, 50), np.linspace(0.011, 8, 2000), np.geomspace(8.1, 1e4, 300)]
)
GRID = np.concatenate([-_SIDE[::-1], [0], _SIDE]).astype(np.longdouble)

CURVES: list[Callable[[Any, Any, float], Any]] = [
    lambda xp, u, c: xp.abs(u),
    lambda xp, u, c: u**2,
    lambda xp, u, c: u**3,
    lambda xp, u, c: u * xp.abs(u),
    lambda xp, u, c: xp.abs(u) ** (abs(c) + 0.25),
    lambda xp, u, c: u**c,
    lambda xp, u, c: xp.exp(u / 2),
    lambda xp, u, c: xp.cosh(u / 2),
    lambda xp, u, c: xp.logaddexp(c, u),
    lambda xp, u, c: xp.log1p(xp.exp(u)),
    lambda xp, u, c: -xp.log(1 - 1 / (1 + xp.exp(xp.minimum(u, 40) if c > 1 else u))),
    lambda xp, u, c: -xp.log(u),
    lambda xp, u, c: xp.sqrt(abs(c) + u**2),
    lambda xp, u, c: xp.sqrt(u),
    lambda xp, u, c: c / u,
    lambda xp, u, c: xp.tanh(u),
    lambda xp, u, c: xp.sign(u) * u,
    lambda xp, u, c: xp.maximum(u, c),
    lambda xp, u, c: xp.minimum(u, c),
    lambda xp, u, c: xp.clip(u, -abs(c), 1),
    lambda xp, u, c: xp.where(u > c, u, xp.inf),
    lambda xp, u, c: xp.where(xp.isnan(v := -xp.log(u)), c, v),
    lambda xp, u, c: c * u,
    lambda xp, u, c: u + c,
    lambda xp, u, c: -u,
]
PAIRS: list[Callable[[Any, Any, Any], Any]] = [
    lambda xp, u, v: u + v,
    lambda xp, u, v: u + v,
    lambda xp, u, v: u - v,
    lambda xp, u, v: u * v,
    lambda xp, u, v: xp.maximum(u, v),
    lambda xp, u, v: xp.minimum(u, v),
    lambda xp, u, v: xp.logaddexp(u, v),
    lambda xp, u, v: xp.where(u > v, u, v),
]
TOTALS: list[Callable[[Any, Any], Any]] = [
    lambda xp, u: u.sum(-1),
    lambda xp, u: u.max(-1),
    lambda xp, u: u.min(-1),
    lambda xp, u: u[..., 0] - u[..., 1],
    lambda xp, u: u[..., 0] * u[..., 1],
    lambda xp, u: xp.sqrt((u**2).sum(-1)),
    lambda xp, u: (u ** xp.arange(2, 5)).sum(-1),
    lambda xp, u: (xp.abs(u) ** 3).sum(-1) ** 0.5,
    lambda xp, u: xp.sqrt(xp.abs(u)).sum(-1) ** 2,
    lambda xp, u: u.max(-1) + xp.log(xp.exp(u - u.max(-1, keepdims=True)).sum(-1)),
    lambda xp, u: xp.log(xp.exp(u - u.max(-1, keepdims=True)).sum(-1)),
]
LEAVES: list[Formula] = [lambda xp, y, f: y - f] * 4 + [lambda xp, y, f: f, lambda xp, y, f: 1 - y * f]


def draw(rng: np.random.Generator, depth: int, leaf: Formula) -> Formula:
    """Its constants are exact in float32."""
    pick, number = lambda table: table[rng.integers(len(table))], lambda: int(rng.integers(-8, 13)) / 4
    if not depth:
        return leaf
    u, kind, c = draw(rng, depth - 1, leaf), rng.random(), number()
    if kind < 0.5:
        curve = pick(CURVES)
        return lambda xp, y, f: curve(xp, u(xp, y, f), c)
    if kind < 0.75:
        v, pair = (
            draw(rng, int(rng.integers(depth)), pick([leaf, pick(LEAVES)]) if leaf in LEAVES else leaf),
            pick(PAIRS),
        )
        return lambda xp, y, f: pair(xp, u(xp, y, f), v(xp, y, f))
    # Two parabolas that meet at c: smoothly, with a kink either way, or with a small jump.
    a, b, slope, turn, jump = (
        abs(number()),
        number(),
        number(),
        pick([0, 0, 1, 2**-10, -(2**-10)]),
        pick([0] * 7 + [2**-10]),
    )
    piece = lambda t, bend, slope: bend * (t - c) ** 2 + slope * (t - c)
    return lambda xp, y, f: xp.where(
        (t := u(xp, y, f)) < c, piece(t, a, slope), piece(t, b, slope + turn) + jump
    )


def random_loss(seed: int) -> tuple[Formula, int | None]:
    """And its number of outputs."""
    rng = np.random.default_rng(seed)
    inner = draw(rng, int(rng.integers(1, 5)), LEAVES[rng.integers(len(LEAVES))])
    if seed % 4:
        return inner, None
    inner, total = draw(rng, int(rng.integers(2)), LEAVES[0]), TOTALS[rng.integers(len(TOTALS))]
    return draw(rng, int(rng.integers(3)), lambda xp, y, f: total(xp, inner(xp, y, f))), 3


@np.errstate(all="ignore")
def is_convex(formula: Formula, outputs: int | None) -> bool:
    """On the grid, in extended precision, wherever it is defined. Several outputs are tried along lines."""
    rng = np.random.default_rng(0)
    lines = (
        [own[0] + GRID[:, None] * own[1] for own in rng.normal(size=(4, 2, outputs))] if outputs else [GRID]
    )
    for y, f in ((y, f) for y in TARGETS for f in lines):
        values, rough = formula(np, np.longdouble(y), f), formula(np, y, f.astype(float))
        # Beyond that, an inner value has overflowed or underflowed.
        inside = np.flatnonzero((np.abs(values) < 1e100) & np.isfinite(rough))
        t, v = GRID[inside], values[inside]
        # Where terms cancel, as in 1 − sigmoid(f), float64 loses 2,048 times as much as the values do.
        lost = np.abs(v - rough[inside]) / 16
        if inside.size and np.any(values[inside[0] : inside[-1]] == np.inf):
            return False
        weight = (t[1:-1] - t[:-2]) / (t[2:] - t[:-2])
        excess = v[1:-1] - (1 - weight) * v[:-2] - weight * v[2:]
        rounding = 1e-13 * (1 + np.abs(t[1:-1]) + np.abs(v[2:]) + np.abs(v[:-2]))
        if np.any(excess > rounding + lost[:-2] + lost[1:-1] + lost[2:]):
            return False
    return True


class Verdict(NamedTuple):
    proved: bool
    convex: bool


def check(seed: int) -> Verdict:
    formula, outputs = random_loss(seed)
    term = record_loss(lambda y, f: formula(jnp, y, f), TARGETS, None, len(TARGETS), outputs)
    return Verdict(read_loss(term).proved, is_convex(formula, outputs))


BASES = [lambda e: e**2, jnp.abs, lambda e: jnp.logaddexp(e, -e), lambda e: jnp.sqrt(1 + e**2)]
DIPS = [
    lambda u: jnp.exp(-(u**2)),
    lambda u: 1 / (1 + u**2),
    lambda u: jax.nn.relu(1 - jnp.abs(u)),
    lambda u: jnp.where((u > -1) & (u < 1), 1, 0),
    lambda u: jax.nn.sigmoid(u + 1) - jax.nn.sigmoid(u - 1),
]


def fit_with_dip(seed: int) -> rk.Solution:
    """It is 1e-4 to 1 wide, up to 100 from y or from 0, and 1% to 200% as deep as the loss is high."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, 40)
    base, dip, follows = BASES[seed % len(BASES)], DIPS[seed % len(DIPS)], float(rng.random() < 0.5)
    width, place = 10 ** rng.uniform(-4, 0), rng.uniform(-100, 100) * rng.choice([0.03, 1])
    depth = 10 ** rng.uniform(-2, 0.3) * float(base(abs(place) + 1))
    # A dip that is wide and shallow could leave the loss convex.
    depth = max(depth, 30 * width**2)
    loss = lambda y, f: base(f - y) - depth * dip((f - follows * y - place) / width)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rk.ConvergenceWarning)
        return rk.fit(
            rk.RBF(), X, np.sin(X) + 0.1 * rng.normal(size=40), loss=loss, penalty=1e-3, max_steps=3
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formulas", type=int, default=10_000)
    parser.add_argument("--dips", type=int, default=1000)
    given, verdicts = parser.parse_args(), []
    for seed in range(given.formulas):
        verdicts.append(check(seed))
        if seed % 500 == 499:
            jax.clear_caches()
    false = [seed for seed, own in enumerate(verdicts) if own.proved and not own.convex]
    convex, proved = (sum(getattr(own, name) for own in verdicts) for name in ("convex", "proved"))
    print(
        f"{len(verdicts)} formulas: {convex} convex on the grid, {proved} proved, false proofs: {false}",
        flush=True,
    )
    missed = [seed for seed in range(given.dips) if not np.isnan(fit_with_dip(seed).gap)]
    print(f"{given.dips} planted dips; with a gap: {missed}")
    sys.exit(bool(false or missed))


if __name__ == "__main__":
    main()
