"""Kernel methods in JAX: write any loss as a lambda, and get the optimum with a bound on its error."""

from . import constraints, kernels, losses, measures, penalties, plot
from . import legacy as _legacy  # noqa: F401
from .api.centres import choose_centers
from .api.conformal import conformal
from .api.cross import cross_predict
from .api.fit import fit, objective, path
from .api.hypotheses import independence_test, two_sample_test
from .api.posterior import posterior
from .api.terms import Constraint, Term
from .api.tune import tune
from .core.errors import ConvergenceWarning, PrecisionWarning, TooLargeError
from .inference.conformal.conformal import Conformal
from .inference.laplace.posterior import Posterior
from .kernels import *  # noqa: F403
from .kernels.parameters import constrain, parameters, unconstrain
from .kernels.user import kernel
from .operators.definite import check_kernel
from .operators.gram import distance, gram, gram_diag, gram_matvec
from .problem.solution import Solution, Status
from .saving.files import load, save
from .space.decompose import mercer
from .space.function import Function, inner
from .space.mercer import Mercer
from .space.samples import interpolate, mean_embedding, mmd

__version__ = "0.2.0"

__all__ = ["Solution", "Status", "choose_centers", "fit", "load", "objective", "path", "save", "tune"]
__all__ += ["check_kernel", "constrain", "kernel", "parameters", "unconstrain"]
__all__ += ["distance", "gram", "gram_diag", "gram_matvec"]
__all__ += ["Function", "Mercer", "inner", "interpolate", "mean_embedding", "mercer", "mmd"]
__all__ += ["ConvergenceWarning", "PrecisionWarning", "TooLargeError"]
__all__ += ["Constraint", "Term", "constraints", "losses", "measures", "penalties", "plot"]
__all__ += ["Conformal", "Posterior", "conformal", "cross_predict", "posterior"]
__all__ += ["independence_test", "two_sample_test"]
__all__ += kernels.__all__
