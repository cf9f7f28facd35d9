"""The arguments of `fit`, checked once and assembled into a `Problem` and its `Settings`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..core import Batch, Key, Tensor, fetch, to_device
from ..core.batches import warn_if_misaligned
from ..core.checks import as_count, as_numeric, require_optimiser
from ..core.padding import rearrange, with_zeros
from ..kernels import Kernels, listed_points
from ..objectives.losses import LossLike
from ..objectives.penalties import PenaltyLike, as_penalty
from ..objectives.recording import record_loss
from ..operators.gram import as_coefficients
from ..problem import Basis, Problem, Solution, Start
from ..solvers.stopping import Settings
from ..space.function import Function
from ..space.stack import Stack
from .placement import make_design


class Arguments(NamedTuple):
    """Those that say what to solve."""

    kernel: Kernels
    X: Batch
    y: Batch
    loss: LossLike
    weights: Batch
    intercept: bool
    outputs: int | None
    centers: Batch = None
    mesh: Mesh | None = None
    key: Key = None
    penalties: Sequence[PenaltyLike] = ()

    def pose(self) -> Problem:
        penalties = tuple(map(as_penalty, self.penalties))
        outputs = None if self.outputs is None else as_count(self.outputs, "outputs")
        listed = isinstance(self.kernel, list | tuple)
        kernels = list(self.kernel) if isinstance(self.kernel, list | tuple) else [self.kernel]
        if listed:
            if not kernels or outputs not in (None, len(kernels)):
                raise ValueError(
                    f"kernel lists {len(kernels)} kernels, but outputs is {outputs}. Give one each."
                )
            outputs = len(kernels)
        X = listed_points(kernels, self.X)
        warn_if_misaligned(X=X, y=self.y, weights=self.weights)
        rest = self.y, self.weights
        design, (y, weights) = make_design(kernels, X, rest, self.centers, self.mesh, self.key, listed)
        loss, origin, lost = record_loss(self.loss, y, weights, design.size, outputs, self.intercept)
        basis = Basis.constant(design.size, self.intercept)
        return Problem(design, loss, basis, penalties, origin, lost).on(design)


def as_intercept(intercept: object) -> bool:
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept is {intercept!r}. Pass True to fit a constant, or False.")
    return bool(intercept)


def checked(given: Settings) -> Settings:
    require_optimiser(given.optimiser, "solver")
    for name, value in (("tol", given.tol), ("memory", given.memory)):
        if value is not None and (np.ndim(value) or not 0 <= as_numeric(value, name) < np.inf):
            raise ValueError(f"{name} is {value!r}. Pass None, or a finite number that is at least 0.")
    max_steps = None if given.max_steps is None else as_count(given.max_steps, "max_steps", least=0)
    return given._replace(tol=None if given.tol is None else float(given.tol), max_steps=max_steps)


def as_alpha(problem: Problem, given: Batch, name: str) -> Array:
    """A function's weights on its centres, as α."""
    alpha, full = as_coefficients(given, name, problem.design.generators[0]), problem.loss.shape
    if alpha.size != math.prod(shape := (len(alpha), *full[1:])):
        raise ValueError(f"{name} has shape {alpha.shape}. Pass coefficients of shape {shape}.")
    ends = [(full[0] - shape[0], 0)] + [(0, 0)] * len(shape[1:])
    return alpha if alpha.shape == full else rearrange(lambda xp, v: xp.pad(v.reshape(shape), ends), alpha)


def as_start(problem: Problem, padded: Problem, init: Batch) -> Start:
    """A warm start for the `padded` problem."""
    if init is None:
        return Start()
    given = init.alpha if isinstance(init, Solution | Function | Stack) else init
    alpha = as_alpha(padded if problem.design.centers else problem, given, "init")
    beta: Tensor = np.zeros((1, *alpha.shape[1:]))
    if (solved := isinstance(init, Solution)) and problem.basis.intercept:
        beta = problem.relative(fetch(init.intercept)[1].reshape(beta.shape[1:]))[None]
    return Start((with_zeros(alpha, padded.design.rows), to_device(beta)), init.lam if solved else None)
