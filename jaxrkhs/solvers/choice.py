"""Which method solves a ridge problem. A new method gets its line in `choose_method`."""

from ..core import surely
from ..linalg.lowrank import Factor
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.probe.survey import Survey
from ..operators.cost import Demand
from ..operators.factors import SMALL, Factors
from ..problem import RidgeProblem
from .loop import Method, compile_step
from .newton.dual import Dual
from .newton.method import Newton, is_tied
from .newton.primal import PrimalCG
from .optax.coordinates import spectrum
from .optax.descent import CertifiedDescent, LocalDescent
from .stopping import Settings
from .working.method import WorkingSets

# The preconditioner of c outputs inverts one matrix of c times its rank, so the rank falls as c grows.
_LEAST_RANK, _MOST_RANK = 8, 512
# Typical counts. Working sets compute only a part of a streamed K.
_QUADRATIC, _SMOOTH, _KINKED = Demand(25, 25), Demand(50, 50), Demand(50, 2)


def choose_method(
    problem: RidgeProblem, convex: bool, factors: tuple[Factors, ...], settings: Settings
) -> Method:
    """It is chosen once, and then serves every λ. So `problem.lam` means nothing here."""
    spectra = lambda: tuple(spectrum(each, problem) for each in factors)
    if not convex and not (problem.survey.assembled and settings.optimiser is None):
        return LocalDescent(spectra(), settings.optimiser)
    if (
        problem.span.exact
        and _may_settle(problem.survey, settings)
        and (sets := WorkingSets(factors[0])).applies
    ):
        return sets
    primal = not (problem.span.exact or is_tied(problem))
    linear = PrimalCG.plan(factors[0]) if primal else Dual(low_rank(problem, True, factors, settings))
    compile_step(newton := Newton(linear, convex), problem)
    return newton if settings.optimiser is None else CertifiedDescent(spectra(), settings.optimiser, newton)


def demand(diagnosis: Diagnosis, settings: Settings) -> Demand | None:
    """The products with K that one ridge fit will take, where that can be foreseen."""
    if diagnosis.kind != Kind.CONVEX or diagnosis.loss.shape[1:] or settings.optimiser is not None:
        return None
    if _may_settle(diagnosis.survey, settings):
        return _KINKED
    return _QUADRATIC if surely(diagnosis.survey.quadratic) else _SMOOTH


def _may_settle(survey: Survey, settings: Settings) -> bool:
    return settings.is_plain and surely(survey.sharp) and not (survey.assembled or survey.constant.ndim)


def is_direct(problem: RidgeProblem, convex: bool, factors: tuple[Factors, ...], settings: Settings) -> bool:
    """Whether the system of a Newton step is solved by a Cholesky factor."""
    outputs, general = problem.survey.constant.size, bool(problem.survey.assembled)
    return convex and settings.direct and all(each.is_small(outputs, general) for each in factors)


def low_rank(
    problem: RidgeProblem, convex: bool, factors: tuple[Factors, ...], settings: Settings
) -> tuple[Factor, ...] | None:
    """The factors that precondition that system; or None, if it is solved directly."""
    if is_direct(problem, convex, factors, settings):
        return None
    rank = max(min(SMALL // problem.survey.constant.size, _MOST_RANK), _LEAST_RANK)
    return tuple(each.low_rank(rank if problem.loss.shape[1:] else None) for each in factors)
