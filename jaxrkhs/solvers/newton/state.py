"""What Newton's method carries from step to step, and the scales of its rows."""

from typing import Any, NamedTuple

from jax import Array

from ...core import PyTree, by_row
from ...objectives.pieces import Box, Smoothed, gather
from ...objectives.prox import Line
from ...problem import Iterate, RidgeProblem
from .linear import Direction


class Smoothing(NamedTuple):
    multiplier: Array
    rho: Array
    margin: Array  # Moves the ends of the loss's domain inwards, so that iterates come to lie within it.
    sharp: Array  # For each prediction, whether its term has shown a corner.


class State(NamedTuple):
    best: Iterate
    status: Array
    current: Iterate
    z: Array  # The current predictions.
    dual: Array  # The estimate of −C ℓ′. In an exact span it is α itself.
    smoothing: Smoothing
    wanted: Array  # The slopes that the last direction asked for.
    forcing: Array  # The relative accuracy of the next direction.
    damping: Array
    stalls: Array
    missed: Array  # The violation when the multipliers last moved,
    stubborn: Array  # and how many moves in a row have failed to lower it.
    # Each array that a compiled call takes costs time, so these two stay out of most.
    preconditioner: PyTree = None
    searches: Any = None

    @property
    def sharp(self) -> Array:
        return self.smoothing.sharp.any()


class Searches(NamedTuple):
    """Arguments that never change. Making them anew would take a call at each step."""

    balancing: Line  # Along the intercept.
    still: Line
    slack_rho: Array
    zeros: Array


class Step(NamedTuple):
    direction: Direction
    shift: Array  # Of the intercept, before the direction.
    dz: Array
    descent: Array  # Minus the derivative of the objective along the direction.
    length: Array
    before: Smoothed
    after: Smoothed


def is_box(problem: RidgeProblem, z: Array) -> Array:
    return (gather(problem.survey.pieces, z.shape, lambda piece: isinstance(piece, Box)) > 0) & by_row(
        problem.share > 0, z
    )


def relative_stiffness(problem: RidgeProblem, rho: Array) -> Array:
    """How much more each row resists a move than the penalty does."""
    return by_row(problem.C * problem.span.diagonal, rho) * rho


def typical_distance(problem: RidgeProblem, z: Array) -> Array:
    return gather(problem.survey.pieces, z.shape, lambda piece: piece.distance)
