"""A warm start for a fit on centres: the fit to a sample of the rows.

Both fits lie in the same span. So the early steps, which only bring f near, are taken where they are cheap.
"""

import dataclasses
from typing import cast

import numpy as np

from ..core import fetch, to_device
from ..core.padding import padded_size, take
from ..objectives.prox import still
from ..objectives.search import line_search
from ..objectives.term import RowTerm
from ..operators.factors import Factors
from ..operators.nystrom import CentreSpan
from ..problem import Iterate, RidgeProblem, certify_by_floor
from .loop import run
from .newton.method import Newton
from .newton.primal import PrimalCG
from .stopping import Goals


@dataclasses.dataclass(frozen=True)
class CoarseStart:
    """It needs concrete values."""

    factors: Factors

    thinning = 16
    least_each = 4  # Rows of the sample for each centre.
    least_entries = 2**29  # On a smaller K, compiling for the sample takes longer than it saves.
    goals = Goals(1e-2, 1e-2, 1e-2, 0.0, 12)  # The sample's own error is about as large.
    # Of rho, in units of the survey's curvature: for the first multipliers, and for the first step.
    soft, closeness = 5, 30

    @property
    def applies(self) -> bool:
        span = self.factors.span
        enough = len(self.factors.real) >= self.thinning * self.least_each * span.centres
        return enough and span.entries >= self.least_entries and cast(CentreSpan, span).slab.is_local

    def improve(self, problem: RidgeProblem, zero: Iterate) -> tuple[Iterate, Newton]:
        """A better start than f = 0, if the sample gives one; and the method to go on with."""
        coarse, linear = self._coarse(problem), PrimalCG.plan(self.factors)
        if not float(coarse.objective) < float(zero.objective):
            return zero, Newton(linear)
        return self._softened(problem, coarse), Newton(linear, closeness=to_device(self.closeness))

    def _softened(self, problem: RidgeProblem, start: Iterate) -> Iterate:
        """With the slopes of the rounded loss as multipliers. The exact ones would leave every zone empty."""
        survey, z = fetch(problem.survey)[1], to_device(problem.predictions(start.Ka, start.beta))
        if not survey.sharp:
            return start
        zeros, rho = (to_device(np.full(len(z), value)) for value in (0, self.soft * survey.curvature))
        _, cut = line_search(problem.loss, z, zeros, rho, problem.survey.slope, still(zeros))
        return start._replace(slope=cut.slope)

    def _coarse(self, problem: RidgeProblem) -> Iterate:
        """The fit to the sample, as an iterate of the whole problem."""
        span, share = cast(CentreSpan, problem.span), np.asarray(problem.share, float)
        n, m = len(share) - span.centres, span.centres
        # Systematic sampling in proportion to the shares, of the rows in a random order.
        order, size = self.factors.rng.permutation(n), padded_size(n // self.thinning)
        totals = np.cumsum(share[order])
        index = np.sort(order[np.searchsorted(totals, (np.arange(size) + 0.5) / size * totals[-1])])
        rows = np.concatenate([index, np.arange(n, n + m)])

        loss = cast(RowTerm, problem.loss).replace_rows(
            to_device((rows < n) / size), lambda tree: take(tree, rows)
        )
        own = self.factors.among(span.among(to_device(index, np.int32)))
        sample = problem._replace(
            loss=loss, spans=(own.span,), basis=problem.basis.take(rows), share=loss.share
        )
        start = certify_by_floor(sample, sample.zero)
        alpha, beta = run(Newton(PrimalCG.plan(own)), sample, start, self.goals, False).best.point
        return certify_by_floor(problem, (to_device(np.pad(fetch(alpha)[1][size:], (n, 0))), beta))
