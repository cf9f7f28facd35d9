"""The arguments of `fit`, checked once and assembled into a `Problem` and its `Settings`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..core import Batch, Key, Tensor, fetch, frozen, to_device
from ..core.batches import require_aligned
from ..core.checks import as_count, as_numeric, require_finite, require_optimiser
from ..core.padding import rearrange, with_zeros
from ..kernels import Kernels, listed_points, prepare
from ..kernels.inputs.tables import without_text
from ..objectives.losses import LossLike
from ..objectives.penalties import PenaltyLike, as_penalty
from ..objectives.recording import record_loss
from ..objectives.terms import Bounds
from ..operators.gram import as_coefficients
from ..operators.observed.design import ObservedDesign
from ..problem import Basis, Problem, Solution, Start
from ..problem.whitening import at_points
from ..solvers.stopping import Settings
from ..space.function import Function
from ..space.stack import Stack
from .basis import Unpenalised
from .observed import as_list, pose_observed
from .placement import make_design
from .sites import numeric_columns
from .terms import Constraint, Observe, Term


class Arguments(NamedTuple):
    """Those that say what to solve."""

    kernel: Kernels
    X: Batch
    y: Batch
    loss: LossLike
    weights: Batch
    intercept: Any
    outputs: int | None
    centers: Batch = None
    mesh: Mesh | None = None
    key: Key = None
    penalties: Sequence[PenaltyLike] = ()
    observe: Observe | None = None
    terms: Sequence[Term] = ()
    constraints: Sequence[Constraint] = ()
    basis: Any = None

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
        parts = Unpenalised.of(self.intercept, self.basis, outputs)
        if self.observe is not None or self.terms or self.constraints or not parts.is_shared:
            if self.mesh is not None:
                raise TypeError(
                    "mesh cannot divide a fit with observe, terms, constraints, or a list as intercept or "
                    "basis. Leave it out; for many rows, pass centers."
                )
            terms = [
                Term(self.X, self.y, loss=self.loss, observe=self.observe, weights=self.weights),
                *self.terms,
            ]
            problem = pose_observed(
                kernels, listed, outputs, terms, self.constraints, parts, self.centers, self.key
            )
            return problem._replace(penalties=penalties)
        X, (intercept,) = listed_points(kernels, self.X), parts.intercept
        require_aligned(X=X, y=self.y, weights=self.weights)
        rest = self.y, self.weights
        design, (y, weights) = make_design(kernels, X, rest, self.centers, self.mesh, self.key, listed)
        loss = record_loss(self.loss, y, weights, design.size, outputs)
        if parts.kernel is None:
            basis, frame = Basis.constant(design.size, intercept), None
        elif design.is_shared:
            raise TypeError(
                "A fit over several processes cannot have a basis. Add "
                "rk.Linear().after(basis) to the kernel."
            )
        else:
            encodes = any(kernel._encodes() for kernel in design.kernels)
            functions = prepare(parts.kernel, without_text(X) if encodes else numeric_columns(kernels, X, X))
            basis, frame = at_points(*functions, intercept, loss.share, outputs)
        return Problem(design, loss, basis, penalties, frame).on(design)


def additions(observe: Observe | None, terms: Any, constraints: Any, basis: Any) -> dict[str, Any]:
    """Those fields of `Arguments`."""
    lists = {
        "terms": as_list(terms, Term, "terms"),
        "constraints": as_list(constraints, Constraint, "constraints"),
    }
    return {"observe": observe, "basis": basis, **lists}


def checked(given: Settings) -> Settings:
    require_optimiser(given.optimiser, "solver")
    for name, value in (("tol", given.tol), ("memory", given.memory)):
        if value is not None and (np.ndim(value) or not 0 <= as_numeric(value, name) < np.inf):
            raise ValueError(f"{name} is {value!r}. Pass None, or a finite number that is at least 0.")
    if not isinstance(given.warn, bool | np.bool_):
        raise TypeError(f"warn is {given.warn!r}. Pass True or False.")
    max_steps = None if given.max_steps is None else as_count(given.max_steps, "max_steps", least=0)
    return given._replace(tol=None if given.tol is None else float(given.tol), max_steps=max_steps)


def as_alpha(problem: Problem, given: Batch, name: str) -> Array:
    """A function's weights on its centres, as α."""
    design, full = problem.design, problem.loss.shape
    if isinstance(design, ObservedDesign):
        flat, count = as_numeric(given, name).reshape(-1), design.rows - design.size or design.size
        first = math.prod(problem.loss.terms[0].shape)  # A fit without the further terms has only these.
        if len(flat) != count and len(flat) > first and isinstance(problem.loss.terms[-1], Bounds):
            flat = flat if design.centers else flat[:first]  # Its fit may have added points of its own.
        if len(flat) != count and (design.centers or len(flat) != first):
            raise ValueError(
                f"{name} has {len(flat)} coefficients, but this fit has {count}. "
                "Pass a solution of the same rows."
            )
        require_finite(flat, name)
        return rearrange(lambda xp, v: xp.pad(v, (design.rows - count, count - len(flat))), to_device(flat))
    alpha = as_coefficients(given, name, design.generators[0])
    if alpha.size != math.prod(shape := (len(alpha), *full[1:])):
        raise ValueError(f"{name} has shape {alpha.shape}. Pass coefficients of shape {shape}.")
    ends = [(full[0] - shape[0], 0)] + [(0, 0)] * len(shape[1:])
    return alpha if alpha.shape == full else rearrange(lambda xp, v: xp.pad(v.reshape(shape), ends), alpha)


def as_start(problem: Problem, padded: Problem, init: Batch) -> Start:
    """A warm start for the `padded` problem."""
    if init is None or isinstance(init, Start):
        return init or Start()
    given = init.alpha if isinstance(init, Solution | Function | Stack) else init
    alpha = as_alpha(padded if problem.design.centers else problem, given, "init")
    if isinstance(design := padded.design, ObservedDesign) and not design.centers:
        index, real = design.originals
        alpha = rearrange(lambda xp, v: v[index] * real, alpha)
    beta: Tensor = np.zeros((1, *alpha.shape[1:]))
    solved = isinstance(init, Solution)
    if problem.frame:
        beta = np.zeros((problem.basis.columns.shape[1], *alpha.shape[1:]))
        if solved and init.intercept.size + init.beta.size == len(problem.frame.transform) * beta[0].size:
            xp, (T, level, rest) = fetch(frozen((problem.frame.transform, init.intercept, init.beta)))
            beta = xp.linalg.lstsq(T, xp.append(level, rest).reshape(len(T), *beta.shape[1:]))[0]
    elif solved and problem.intercept:
        beta = fetch(init.intercept)[1].reshape(beta.shape)
    return Start((with_zeros(alpha, padded.design.rows), to_device(beta)), init.lam if solved else None)
