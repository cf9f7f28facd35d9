"""Kernel methods in JAX: write any loss as a lambda, and get the optimum with a bound on its error."""

from . import losses, measures, penalties, plot
from .centres import choose_centers
from .core.errors import ConvergenceWarning, PrecisionWarning, TooLargeError
from .fitting import fit, objective, path
from .kernels.base import Kernel
from .kernels.graphs import WeisfeilerLehman
from .kernels.parameters import constrain, parameters, unconstrain
from .kernels.standard import (
    RBF,
    Brownian,
    Constant,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
)
from .kernels.strings import KmerSpectrum, WeightedDegree
from .kernels.user import Precomputed, kernel
from .learning import tune
from .linalg.definite import check_kernel
from .linalg.gram import distance, gram, gram_diag, gram_matvec
from .saving.files import load, save
from .solvers.solution import Solution, Status
from .space.decompose import mercer
from .space.function import Function, inner
from .space.mercer import Mercer
from .space.samples import interpolate, mean_embedding, mmd

__version__ = "0.1.0"

__all__ = [
    "RBF",
    "Brownian",
    "Constant",
    "ConvergenceWarning",
    "Function",
    "Kernel",
    "KmerSpectrum",
    "Laplacian",
    "Linear",
    "Matern",
    "Mercer",
    "Periodic",
    "Polynomial",
    "PrecisionWarning",
    "Precomputed",
    "RationalQuadratic",
    "Solution",
    "Status",
    "TooLargeError",
    "WeightedDegree",
    "WeisfeilerLehman",
    "check_kernel",
    "choose_centers",
    "constrain",
    "distance",
    "fit",
    "gram",
    "gram_diag",
    "gram_matvec",
    "inner",
    "interpolate",
    "kernel",
    "load",
    "losses",
    "mean_embedding",
    "measures",
    "mercer",
    "mmd",
    "objective",
    "parameters",
    "path",
    "penalties",
    "plot",
    "save",
    "tune",
    "unconstrain",
]
