"""The fits of cross-validation. A fold is the whole problem with no weight on some rows, so all share one K.

No fit starts from one that has seen its held-out rows. It could converge before it had forgotten them.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core import Tensor, to_device
from ..core.division import dividing
from ..core.padding import sum_repeats, with_zeros
from ..core.progress import progress_bar
from ..inference.ensemble import Member
from ..objectives.coupled import CoupledTerm
from ..objectives.penalties import ridge_weight
from ..objectives.probe.examine import examine_loss
from ..objectives.terms import each_term
from ..operators.design import Design
from ..operators.factors import SMALL
from ..operators.features import FeatureDesign
from ..operators.span import NotFinite
from ..problem import Problem, Start
from ..problem.split import Split
from ..solvers.folds.together import Found, solve_folds
from ..solvers.stopping import Settings
from ..space.explicit import Explicit
from ..space.function import Function
from .pipeline import Fit, refuse_traced_memmap, trial_fits


class FoldFit(NamedTuple):
    penalty: int
    fold: int
    held: np.ndarray  # What the loss sees at the fold's own rows.
    member: Callable[[], Member]
    alone: Fit | None = None  # Unless it was certified together with others.


class Folds:
    def __init__(self, problem: Problem, settings: Settings, split: Split) -> None:
        refuse_traced_memmap(problem)
        main, *others = problem.loss.terms
        if isinstance(main, CoupledTerm):
            sizes = (int(np.count_nonzero(split.share(k))) for k in range(len(split.held)))
            problem = problem._replace(loss=problem.loss.with_terms([main.for_sizes(sizes), *others]))
        self.problem, self.settings, self.split = problem, settings, split
        self.padded = problem.padded(settings.memory)
        if problem.frame:
            self._require_basis()
        with dividing(self.padded.design.division), progress_bar(settings.progress, None, "preparing K"):
            self.built = self.padded.design.build(settings.key, settings.memory)

    def fits(self) -> Iterator[FoldFit]:
        """One for each fold and penalty, in any order."""
        Qs, held = self.problem.penalties, self.split.held
        left = np.ones((len(held), len(Qs)), bool)
        lams = list(map(ridge_weight, Qs))
        for i, k, (alpha, beta), z in self._together(lams):
            left[k, i] = False
            if z is None:
                point = with_zeros(to_device(alpha), self.padded.design.rows), to_device(beta)
                yield from self._alone(k, [i], Start(point, lams[i]))
            else:
                yield FoldFit(i, k, self._held(z, k), partial(self._member, alpha, beta))
        for k in np.flatnonzero(left.any(1)).tolist():
            yield from self._alone(k, np.flatnonzero(left[k]).tolist(), Start())

    def _together(self, lams: list[float | None]) -> Iterator[Found]:
        """On an exact K. Where that is small, it pays even if the kernel has features."""
        padded, built, (*_, key, memory) = self.padded, self.built, self.settings[:5]
        if isinstance(padded.design, FeatureDesign) and padded.design.size <= SMALL:
            padded = self.problem.padded(memory, features=False)
            with suppress(NotFinite):
                built = padded.design.build(key, memory)
        if type(padded.design) is Design and not padded.design.layout:
            diagnosis = examine_loss(padded.loss, self.problem.intercept)
            yield from solve_folds(diagnosis, padded.basis, built, self.split.unseen, lams, self.settings)

    def _alone(self, k: int, chosen: list[int], start: Start) -> Iterator[FoldFit]:
        """One fold's fits for these penalties, as `rk.path` makes them."""
        problem = self._without(k)._replace(penalties=tuple(self.problem.penalties[i] for i in chosen))
        padded, built = problem.on(self.padded.design), tuple(each.reweighted() for each in self.built)
        fits = trial_fits(problem, padded, self.settings._replace(progress=False), start, built)
        for i, fit in zip(chosen, fits, strict=True):
            yield FoldFit(i, k, self._held(fit.z, k), partial(as_member, fit), fit)

    def _without(self, k: int) -> Problem:
        main, *others = self.problem.loss.terms
        share = with_zeros(to_device(self.split.share(k)), len(main.share))
        return self.problem._replace(loss=self.problem.loss.with_terms([main.with_share(share), *others]))

    def _held(self, z: Tensor, k: int) -> np.ndarray:
        _, own = next(iter(each_term(self.problem.loss, np.asarray(z))))
        return own[self.split.held[k]].astype(float)

    def _member(self, alpha: Tensor, beta: Tensor) -> Member:
        design, frame = self.problem.design, self.problem.frame
        beta = np.asarray(frame.coefficients(to_device(beta)) if frame else beta, float)
        function = Function(*design.pairs[0], sum_repeats(to_device(alpha), design.size))
        if isinstance(self.padded.design, FeatureDesign):
            function = Explicit.from_expansion(function)
        return Member(function, beta[0], beta[1:])

    def _require_basis(self) -> None:
        B = np.asarray(self.problem.basis.columns, float)
        rank = lambda problem: np.linalg.matrix_rank(B[np.asarray(problem.loss.share) > 0], rtol=1e-5)
        whole = rank(self.problem)
        for k, name in enumerate(self.split.names):
            if rank(self._without(k)) < whole:
                raise ValueError(
                    f"basis has dependent columns on the rows outside fold {name}, which they must predict. "
                    "Choose other folds, or move that function into the kernel, as rk.Linear().after(basis)."
                )


def as_member(fit: Fit) -> Member:
    function, level, trend, _ = fit.model
    level = np.asarray(level, float)
    return Member(function, level, np.asarray(trend.beta, float) if trend else np.zeros((0, *level.shape)))
