"""The status of a fit. A method says only why it stopped; what that means is decided here, in three steps."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..core import Scalar, fetch
from ..objectives.probe.diagnosis import Kind
from ..problem import Iterate, RidgeProblem, Status
from .stopping import Verdict

RUNNING = np.int32(Status.MAX_STEPS)  # The status of a method that can go on.
STALLS = Status.PRECISION, Status.STUCK
_BLAMELESS = 1e-3  # Rounding below this share of the required gap is not what stalled a method.
_NOISY = 0.1  # Noise of this share of the required gap takes the blame for a stalled search.
_NEAR = 1.5  # A fit that misses a constraint by more times its tolerance has not converged, whatever its gap.
_FAR = 1000  # Rounding does not explain so many times the allowed miss.


def is_converged(status: Scalar) -> Any:
    _, status = fetch(status)
    return (status == Status.CONVERGED) | (status == Status.STATIONARY) | (status == Status.RESTRICTED)


def of_ridge_fit(stopped: Scalar, last: Verdict, best: Iterate, problem: RidgeProblem) -> Array:
    """`stopped` is the method's own status."""
    numbers = stopped, best.noise, best.beta, problem.lam, problem.span.diagonal
    xp, ((stopped, noise, beta, lam, diagonal), survey, _) = fetch((numbers, problem.survey, last))
    rounding = xp.maximum(noise, np.finfo(noise.dtype).eps * xp.max(xp.abs(beta * survey.slope[None])))
    # A λ that K's rounding hides spoils the steps, even from a point that has little rounding of its own.
    hidden = lam < problem.span.epsilon * xp.mean(diagonal) * xp.min(survey.curvature) / len(diagonal)
    stuck = (stopped == Status.PRECISION) & (rounding < _BLAMELESS * last.required) & ~hidden
    status = xp.where(stuck, Status.STUCK, xp.where(last.finished, Status.PRECISION, stopped))
    return xp.where(last.converged, Status.CONVERGED, status).astype(np.int32)


def of_search(best: Iterate, tail: Any, failure: Array, now: Verdict, closed_within_reach: Array) -> Array:
    """Over λ, for any other penalty. The fault lies within the norms that the fits reached, or beyond them.

    `failure` is the status of the last ridge fit that failed, or 0.
    """
    xp, (best, tail, _, _) = fetch((best, tail, failure, now))
    stalled = xp.where(best.noise > _NOISY * now.required, Status.PRECISION, Status.STUCK)
    within = xp.where(failure > 0, failure, stalled)
    beyond = xp.where(tail.falling, Status.NOT_ATTAINED, tail.cause)
    is_beyond = (tail.falling & xp.isinf(best.gap)) | closed_within_reach | tail.exhausted | tail.unsettled
    status = xp.where(now.converged & ~tail.unsettled, Status.CONVERGED, xp.where(is_beyond, beyond, within))
    return status.astype(np.int32)


class Facts(NamedTuple):
    """What else is known of a fit once it has ended."""

    kind: Kind
    valid: Scalar = True  # Whether traced arguments passed their checks.
    heuristic: bool = False  # Whether the loss is not what the method took it for.
    missed: Scalar = np.nan  # The worst miss of a constraint, in units of its tolerance, if it is known.
    strays: Scalar = False  # Whether a constraint that should hold between its points does not.
    unbounded: Scalar = False  # Whether the objective is infinite.
    searched: bool = False  # Whether λ was searched for.
    recedes: bool = False  # Whether the loss falls for ever along the basis.
    holds: Scalar = True  # Whether the model that is returned is within tol, as the solver's was.
    negligible: bool = False  # Whether the gap is too small for the caller's precision to show.
    restricted: bool = False  # Whether there are centres.
    proved: Scalar = False  # Whether the loss's formula shows that it is convex.


def final_status(status: Scalar, facts: Facts) -> Array:
    """As the user sees it. Each rule outranks those before it."""
    xp, (status, facts) = fetch((status, facts))
    among = lambda *these: xp.isin(status, np.array(these))
    converged = among(Status.CONVERGED) | (among(Status.PRECISION) & facts.negligible)
    constrained = xp.asarray(facts.missed)
    # A search over λ does not say why its fits could not meet the constraints within Q's own limits.
    hopeless = facts.unbounded | ((constrained > _FAR) & facts.searched)
    failed = (among(*STALLS, Status.NOT_ATTAINED) & ~converged) | (converged & (constrained > _NEAR))
    rules = (
        (converged, Status.CONVERGED),
        (converged & facts.restricted, Status.RESTRICTED),
        (converged & (facts.kind != Kind.CONVEX), Status.STATIONARY),
        (converged & facts.strays, Status.BETWEEN),
        (converged & xp.logical_not(facts.holds), Status.PRECISION),
        (converged & (constrained > _NEAR), Status.STUCK),
        (among(Status.INFEASIBLE) & (constrained <= 1), Status.PRECISION),
        (failed & hopeless, Status.INFEASIBLE),
        (facts.heuristic | (among(*STALLS) & (facts.kind == Kind.NONSMOOTH)), Status.HEURISTIC),
        (facts.recedes, Status.NOT_ATTAINED),
        (xp.logical_not(facts.valid), Status.INVALID),
    )
    for applies, new in rules:
        status = xp.where(applies, new, status)
    return xp.asarray(status).astype(np.int32)
