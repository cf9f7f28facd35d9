"""Whether the series ‖g‖² = Σ ⟨g, ψ_j⟩² / λ_j converges, as far as finitely many rounded terms can tell."""

from typing import Any, NamedTuple

from jax import Array

from ..core import dot, fetch, frozen, jit_briefly, namespace, norm, safe_divide
from ..linalg.eigen import Eigenpairs


class Membership(NamedTuple):
    """`verdict` is "converging", "diverging", or "unresolved" at this precision and these nodes."""

    verdict: str
    partial_sums: Array  # Of the series for ‖g‖², over the modes that can be trusted.


class Finding(NamedTuple):
    """Flags, which are traced if the inputs are."""

    converging: Any
    diverging: Any
    infinite: Any  # Whether to report the norm as infinite, rather than as the sum so far.
    settled: Any  # Whether that report holds to about 1%.
    trusted: Any  # The number of modes that the verdict rests on.


def judge_series(
    pairs: Eigenpairs, v: Array, grain: float, exact_rank: int | None, resolved: Array | None
) -> Finding:
    """v holds the values of g times the roots of the weights, with a relative rounding of `grain`.

    `exact_rank` bounds the rank of the operator, if the kernel's formula gives a bound. `resolved` is the
    number of modes that quadrature can be trusted with, and None on a finite set.
    """
    xp, ((values, cutoff, squares, residual), resolved) = fetch((_in_units(pairs, frozen(v)), resolved))
    count, kept = (values > 0).sum(), values > 0
    inverse = xp.where(kept, 1 / xp.where(kept, values, 1), 0)
    terms = squares * inverse
    total = terms.sum()
    doubt = (terms * (cutoff * inverse)).sum()  # The sum's change if each λ moved by the cut-off.
    hidden = residual / cutoff  # The least that the modes below the cut-off would add.
    # Inside means that v = (A + E) a, for an E no larger than the cut-off.
    inside = residual**0.5 <= (cutoff * doubt) ** 0.5 + 32 * grain
    exact = count >= (len(v) + 1 if exact_rank is None else exact_rank)
    # Of a formula's few modes, one that is lost in rounding may hold any share of the norm.
    lost = ~exact & (exact_rank is not None and exact_rank < len(v))
    sharp = (doubt <= 0.05 * total) & ~lost
    # A spectrum that stops far above the cut-off has ended. One that fades into it goes on unseen.
    stops = cutoff * inverse.max() ** 2 <= 1
    end = (terms * (4 * xp.arange(1, len(terms) + 1) > 3 * count)).sum()

    near = inside | (~exact & (hidden <= 1e-3 * total))
    member = sharp & near & (exact | stops | (end <= 0.01 * total))
    finite = Finding(member, exact & ~inside, ~member & ~inside, member | (exact & ~inside), count)
    if resolved is None:
        return finite
    series = _extrapolate(terms, squares, residual, hidden, count, resolved)
    # Terms that fall fast and then level off show only in the very last of them.
    sharp &= end <= 0.01 * total
    series = series._replace(settled=series.diverging | (series.settled & sharp))
    ended = exact | (stops & (count < resolved))
    return Finding(*(xp.where(ended, a, b) for a, b in zip(finite, series, strict=True)))


def _extrapolate(
    terms: Array, squares: Array, residual: Array, hidden: Array, count: Array, resolved: Array
) -> Finding:
    """Compare the last octaves of the trusted modes, and ask that the other modes bear them out.

    Beyond the resolved modes, quadrature flattens the eigenvalues and every series seems to converge.
    Terms like j^−p give octaves in the ratio 2^(1 − p), so a ratio near 1 is left undecided.
    """
    xp = namespace(terms, resolved)
    trusted, j, total = xp.minimum(count, resolved), xp.arange(len(terms)), terms.sum()
    edges = [trusted // 8, trusted // 4, trusted // 2, trusted, len(terms)]
    octaves = lambda x: [(x * ((edges[i] <= j) & (j < edges[i + 1]))).sum() for i in range(4)]
    first, before, last, rest = octaves(terms)
    _, mass_before, mass_last, mass_rest = octaves(squares)
    rest, mass_rest, slack = rest + hidden, mass_rest + residual, 1e-5 * total

    converging = (trusted >= 4) & (last <= 0.7 * before + slack) & (rest <= 2.5 * last + 100 * slack)
    growing = (before >= 1.3 * first) & (last >= 1.3 * before) & (rest >= 3 * last) & (rest > 0.1 * total)
    # A smooth g that oscillates has growing terms too, at first. A rough one is told from it by its mass
    # in L², which falls steadily from octave to octave, like a power.
    rough = (mass_last <= 0.85 * mass_before) & (0.02 * mass_last <= mass_rest) & (mass_rest <= 3 * mass_last)
    diverging = (trusted >= 16) & growing & rough & ~converging

    ratio = xp.clip(last / xp.where(before > 0, before, 1), 0, 0.7)
    missing = last * ratio ** (1 + xp.log2(xp.maximum(count, 1) / xp.maximum(trusted, 1))) / (1 - ratio)
    settled = converging & (missing + hidden <= 0.02 * total) & (rest <= 0.05 * total)
    return Finding(converging, diverging, diverging, settled, trusted)


@jit_briefly
def _in_units(pairs: Eigenpairs, v: Array) -> tuple[Array, Array, Array, Array]:
    """With λ₁ = ‖v‖ = 1: the eigenvalues, the cut-off, the squared coefficients and the squared rest."""
    U, v, top = pairs.vectors, safe_divide(v, norm(v)), pairs.values[0]
    coefficients = dot(v, U)
    rest = v - dot(U, coefficients)
    rest -= dot(U, dot(rest, U))  # Twice, since the eigenvectors are orthogonal only to rounding.
    cutoff = safe_divide(pairs.cutoff, top) + (top == 0)
    return safe_divide(pairs.values, top), cutoff, coefficients**2, dot(rest, rest)
