"""A fit with error bars, of either kind."""

from .conformal.conformal import Conformal
from .laplace.posterior import Posterior

ErrorBars = Conformal | Posterior
