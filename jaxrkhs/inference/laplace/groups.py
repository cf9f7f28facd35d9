"""From a fit's curvature to the groups of outputs that its posterior is made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.linalg
from jax import Array

from ...core import dot, in_precision_of, jit, to_device
from ...core.memory import require_room
from ...objectives.probe.diagnosis import Diagnosis
from ...objectives.term import mean_loss
from ...operators.nystrom import CentreSpan
from ...operators.observed.design import ObservedDesign
from ...problem import Problem
from .conditioning import AtPoints, Group, OnCentres
from .curvature import Blocks

_STEP = 10  # In units of the survey's distance.


def make_groups(
    problem: Problem, diagnosis: Diagnosis, z: np.ndarray, D: Blocks, spans: Sequence[Any]
) -> Iterator[Group]:
    """`diagnosis` and the predictions z may have padding. Only a fit on centres needs `spans`."""
    design, columns = problem.design, np.asarray(problem.basis.columns, float)
    transform = np.asarray(problem.frame.transform, float) if problem.frame else np.ones((1, 1))
    columns, transform = columns[: design.size, (used := columns.any(0))], transform[:, used]
    if isinstance(design, ObservedDesign):  # Its rows and its basis cover all the outputs already.
        observed, found = design.functionals, [([tuple(range(design.weights.outputs))], D)]
    else:
        observed, found = None, _independent(D, z[0].size, len(design.kernels))
    for copies, own in found:
        places = [0] if observed else list(copies[0])
        B, T = (np.kron(matrix, np.eye(len(places))) for matrix in (columns, transform))
        felt = _felt(diagnosis, z, places, own, B)
        if spans:
            data: AtPoints | OnCentres = _on_centres([spans[j % len(spans)] for j in places], own, B @ felt)
        else:
            data = AtPoints(own, to_device(B @ felt), observed)
        c = len(copies[0])
        yield Group(tuple(copies), to_device((T @ felt).reshape(len(T) // c, c, -1)), data)


def _independent(D: Blocks, c: int, kernels: int) -> list[tuple[list[tuple[int, ...]], Blocks]]:
    """Sets of outputs, with their curvature. Outputs that are not tied stand alone, and may be alike."""
    H = np.asarray(D.stacks[0])
    if H.shape[1] != c or H[:, ~np.eye(c, dtype=bool)].any():
        return [([tuple(range(c))], D)]
    alike: dict[Any, list[tuple[int, ...]]] = {}
    for j in range(c):
        alike.setdefault((j % kernels, H[:, j, j].tobytes()), []).append((j,))
    return [(own, Blocks((to_device(H[:, own[0], own[0], None]),))) for own in alike.values()]


def _felt(diagnosis: Diagnosis, z: np.ndarray, places: list[int], D: Blocks, B: np.ndarray) -> np.ndarray:
    """The combinations of B's columns that the loss depends on. The others are held where the fit left them.

    Softmax cannot tell a constant in all its outputs, whose variance would be infinite and mean nothing.
    """
    D, eps, survey = D.on_host(), np.finfo(z.dtype).eps, diagnosis.survey
    values, vectors = np.linalg.eigh(B.T @ D.times(B))
    moves, step = B @ vectors, _STEP * float(np.max(np.asarray(survey.distance)))
    gross = np.sum(np.abs(moves) * Blocks(tuple(map(np.abs, D.stacks))).times(np.abs(moves)), 0)

    def is_ignored(move: np.ndarray) -> bool:
        whole = np.zeros(z.shape).reshape(len(z), -1)
        whole[: len(move) // len(places), places] = step * move.reshape(-1, len(places))
        # An intercept that has run off, for a class with no rows, is felt again on the way back to 0.
        back = -np.sum(z * (line := whole.reshape(z.shape))) / (np.sum(line**2) or 1)
        losses = [float(mean_loss(diagnosis.loss, to_device(z + t * line))) for t in (0, 1, -1, back)]
        reach = step * max(abs(back), 1) * np.max(np.asarray(survey.slope))
        return bool(np.ptp(losses) <= 64 * eps * (abs(losses[0]) + reach))

    flat = np.abs(values) <= 1e-2 * gross
    return vectors[:, [j for j, move in enumerate(moves.T) if not (flat[j] and is_ignored(move))]]


def _on_centres(spans: list[CentreSpan], D: Blocks, B: np.ndarray) -> OnCentres:
    size = len(spans) * spans[0].centres
    require_room(f"The posterior of {size} centres × outputs takes", "Use fewer centres.", host=40 * size**2)

    def features(rows: slice) -> list[np.ndarray]:
        index = np.arange(rows.start, rows.stop, dtype=np.int32)
        found = {
            key: np.asarray(in_precision_of(span.dtype, _features, span, index), float)
            for key, span in {id(s): s for s in spans}.items()
        }
        return [found[id(span)] for span in spans]

    precision = D.between(features, len(spans), B)
    precision[np.diag_indices(size)] += 1
    root = scipy.linalg.solve_triangular(np.linalg.cholesky(precision), np.eye(len(precision)), lower=True)
    return OnCentres(tuple(span.T for span in spans), root)


@jit
def _features(span: CentreSpan, index: Array) -> Array:
    return dot(span.slab.take(index), span.T.T)
