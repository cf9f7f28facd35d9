"""The fits of cross-validation. A fold is the whole problem with no weight on some rows, so all share one K.

No fit starts from one that has seen its held-out rows. It could converge before it had forgotten them.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import Tensor, to_device
from ..core.division import dividing
from ..core.errors import ConvergenceWarning, warn
from ..core.padding import fold, with_zeros
from ..core.progress import progress_bar
from ..inference.ensemble import Member
from ..objectives.coupled import CoupledTerm
from ..objectives.penalties import ridge_weight
from ..objectives.probe.examine import examine_loss
from ..objectives.terms import each_term
from ..operators.design import Design
from ..operators.span import NotFinite
from ..problem import Problem, Start
from ..solvers.folds.together import solve_folds
from ..solvers.stopping import Settings
from ..space.function import Function
from .arguments import Arguments
from .fit import best_fits
from .report import shortfall, warn_if_unresolved
from .rounding import Fit, predictions
from .solving import Built, refuse_traced_memmap
from .splits import Split


class FoldFit(NamedTuple):
    penalty: int
    fold: int
    held: np.ndarray  # What the loss sees at the fold's own rows, in float64 and with the origin.
    member: Callable[[], Member]


class Folds:
    def __init__(self, arguments: Arguments, problem: Problem, settings: Settings, split: Split) -> None:
        refuse_traced_memmap(problem)
        main, *others = problem.loss.terms
        if isinstance(main, CoupledTerm):
            sizes = (int(np.count_nonzero(split.share(k))) for k in range(len(split.held)))
            problem = problem._replace(loss=problem.loss.with_terms([main.for_sizes(sizes), *others]))
        self.arguments, self.problem, self.settings, self.split = arguments, problem, settings, split
        self.padded = problem.padded(settings.memory)
        self.origin = 0.0 if problem.origin is None else problem.origin
        if problem.frame:
            self._require_basis()
        self.built: Built = None
        with dividing(self.padded.design.division), progress_bar(settings.progress, None, "preparing K"):
            self.diagnosis = examine_loss(self.padded.loss, problem.intercept)
            with suppress(NotFinite):  # Each fit then tries the kernel's features, or raises.
                self.built = self.padded.design.build(settings.key, settings.memory)

    def fits(self) -> Iterator[FoldFit]:
        """One for each fold and penalty, in any order. One warning tells of those that fell short."""
        total, short = len(self.split.held) * len(self.problem.penalties), list[str]()
        with progress_bar(self.settings.progress, "fits", "folds") as bar:
            bar.total = total
            for found in self._fits(short):
                bar.update()
                yield found
        if short:
            warn(f"{len(short)} of the {total} fits on folds fell short. {short[0]}", ConvergenceWarning)

    def _fits(self, short: list[str]) -> Iterator[FoldFit]:
        Qs, held = self.problem.penalties, self.split.held
        left = np.ones((len(held), len(Qs)), bool)
        if self.built and type(self.padded.design) is Design:
            lams = list(map(ridge_weight, Qs))
            for i, k, point, z in solve_folds(
                self.diagnosis, self.padded.basis, self.built, held, lams, self.settings
            ):
                left[k, i] = False
                if z is None:
                    yield from self._alone(k, [i], Start(jax.tree.map(to_device, point), lams[i]), short)
                else:
                    yield FoldFit(i, k, self._held(z, k), partial(self._member, point))
        for k in np.flatnonzero(left.any(1)).tolist():
            yield from self._alone(k, np.flatnonzero(left[k]).tolist(), None, short)

    def _alone(self, k: int, chosen: list[int], start: Start | None, short: list[str]) -> Iterator[FoldFit]:
        """One fold's fits for these penalties, as `rk.path` makes them."""
        problem = self._without(k)._replace(penalties=tuple(self.problem.penalties[i] for i in chosen))
        arguments = self.arguments._replace(weights=self.split.share(k), penalties=problem.penalties)
        padded, built = (
            problem.on(self.padded.design),
            self.built and tuple(f.reweighted() for f in self.built),
        )
        fits = best_fits(problem, padded, self.settings._replace(progress=False), start, arguments, built)
        for i, fit, Q in zip(chosen, fits, problem.penalties, strict=True):
            if not (i or k):
                warn_if_unresolved(fit, problem.design)
            if not fit.converged:
                why = shortfall(fit, Q, self.settings.optimiser, problem.design)
                short.append(f"For fold {self.split.names[k]} and the penalty {Q!r}: {why}")
            yield FoldFit(i, k, self._held(predictions(fit, padded), k), partial(_as_member, fit))

    def _without(self, k: int) -> Problem:
        main, *others = self.problem.loss.terms
        share = with_zeros(to_device(self.split.share(k)), len(main.share))
        return self.problem._replace(loss=self.problem.loss.with_terms([main.with_share(share), *others]))

    def _held(self, z: Tensor, k: int) -> np.ndarray:
        _, own = next(iter(each_term(self.padded.loss, np.asarray(z))))
        return own[self.split.held[k]].astype(float) + self.origin

    def _member(self, point: tuple[Any, Any]) -> Member:
        design, frame, (alpha, beta) = self.problem.design, self.problem.frame, point
        beta = np.asarray(frame.coefficients(to_device(beta)) if frame else beta, float)
        function = Function(*design.pairs[0], fold(to_device(alpha), design.size))
        return Member(function, beta[0] + self.origin, beta[1:])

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


def _as_member(fit: Fit) -> Member:
    level, trend = np.asarray(fit.intercept, float), fit.extras and fit.extras.trend
    return Member(
        fit.function, level, np.asarray(trend.beta, float) if trend else np.zeros((0, *level.shape))
    )
