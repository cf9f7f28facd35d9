"""Which method solves a ridge problem. A new method gets its line in `choose_method`."""

from typing import Any

from ..core import surely
from ..linalg.lowrank import Factor
from ..objectives.probe.diagnosis import Diagnosis, Kind
from ..objectives.probe.survey import Survey
from ..objectives.term import VectorTerm
from ..operators.cost import Demand
from ..operators.factors import SMALL, Factors
from ..problem import RidgeProblem
from .loop import Method, compile_step
from .newton.augmented import AugmentedNewton
from .newton.cholesky import Cholesky
from .newton.coarse import CoarseToFine
from .newton.coupled import CoupledNewton
from .newton.dual import DualCG
from .newton.primal import PrimalCG
from .newton.rotated import Rotated
from .newton.scalar import Newton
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
    pieces = problem.survey.pieces
    if not convex and not (pieces and settings.optimiser is None):
        return LocalDescent(spectra(), settings.optimiser)
    newton: Method
    if pieces:
        newton = AugmentedNewton(_linear_solver(problem, factors, settings), convex)
    elif isinstance(problem.loss, VectorTerm):
        newton = CoupledNewton(Rotated(low_rank(problem, convex, factors, settings)))
    elif not problem.span.exact:
        if _is_plain(settings) and (levels := CoarseToFine(factors[0])).applies:
            return levels
        newton = Newton(_linear_solver(problem, factors, settings))
    elif _may_settle(problem.survey, settings) and (sets := WorkingSets(factors[0])).applies:
        return sets
    else:
        newton = Newton(_linear_solver(problem, factors, settings))
    compile_step(newton, problem)
    return newton if settings.optimiser is None else CertifiedDescent(spectra(), settings.optimiser, newton)


def _linear_solver(problem: RidgeProblem, factors: tuple[Factors, ...], settings: Settings) -> Any:
    diagonal = not problem.loss.shape[1:] and all(piece.is_diagonal for piece in problem.survey.pieces)
    if diagonal and not problem.span.exact:
        return PrimalCG.plan(factors[0])
    preconditioning = low_rank(problem, True, factors, settings)
    if not diagonal:
        return Rotated(preconditioning)
    return Cholesky() if preconditioning is None else DualCG(*preconditioning)


def demand(diagnosis: Diagnosis, settings: Settings) -> Demand | None:
    """The products with K that one ridge fit will take, where that can be foreseen."""
    if diagnosis.kind != Kind.CONVEX or diagnosis.loss.shape[1:] or settings.optimiser is not None:
        return None
    if _may_settle(diagnosis.survey, settings):
        return _KINKED
    return _QUADRATIC if surely(diagnosis.survey.quadratic) else _SMOOTH


def _may_settle(survey: Survey, settings: Settings) -> bool:
    return _is_plain(settings) and surely(survey.sharp) and not survey.pieces


def _is_plain(settings: Settings) -> bool:
    """Whether the default method runs by itself, on concrete values."""
    return settings.direct and settings.optimiser is None


def is_direct(problem: RidgeProblem, convex: bool, factors: tuple[Factors, ...], settings: Settings) -> bool:
    """Whether the system of a Newton step is solved by a Cholesky factor."""
    outputs, general = problem.survey.constant.size, bool(problem.survey.pieces)
    return convex and settings.direct and all(each.is_small(outputs, general) for each in factors)


def low_rank(
    problem: RidgeProblem, convex: bool, factors: tuple[Factors, ...], settings: Settings
) -> tuple[Factor, ...] | None:
    """The factors that precondition that system; or None, if it is solved directly."""
    if is_direct(problem, convex, factors, settings):
        return None
    rank = max(min(SMALL // problem.survey.constant.size, _MOST_RANK), _LEAST_RANK)
    return tuple(each.low_rank(rank if problem.loss.shape[1:] else None) for each in factors)
