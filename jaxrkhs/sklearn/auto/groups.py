"""Rows of one subject: as the user names them, and as columns that repeat together betray them."""

from collections.abc import Sequence

import numpy as np

from ...core import Batch
from ...core.checks import first_bad_row, is_missing
from .trends import positions

_REPEATED = 0.25  # The least share of the rows that repeat a subject. Nor may any one subject hold more.
_SURPRISE = 3.0  # How many times as often as by chance the rows must agree.
_CANDIDATES, _STARTS = 32, 5  # Columns with the most values; and those of numbers from which a search begins.


def subject_columns(values: list[np.ndarray], order: list[int]) -> tuple[int, ...]:
    """Columns on which rows agree far more often than by chance, as a patient's age and weight do. Or none.

    Without an effect for each such subject, a kernel learns it as a narrow bump round its age or weight, and
    then mistakes new subjects for old ones.
    """
    n, codes = len(values[0]), {j: _codes(positions(values[j])) for j in order}
    repeats = lambda own: 1 - (own.max() + 1) / n >= _REPEATED
    columns = sorted(
        (j for j in order if codes[j].any() and repeats(codes[j])), key=lambda j: -codes[j].max()
    )
    columns = columns[:_CANDIDATES]
    chances = {j: _chance(positions(values[j]), codes[j]) for j in columns}

    def score(chosen: Sequence[int], own: np.ndarray) -> float:
        surprise = np.log(_agreement(own)) - sum(np.log(chances[j]) for j in chosen)
        return float((n - own.max() - 1) * (surprise - np.log(_SURPRISE)))

    best, found = 0.0, list[int]()
    for start in [j for j in columns if values[j].dtype.kind == "f"][:_STARTS]:
        chosen, own, others = [start], codes[start], [j for j in columns if j != start]
        while True:
            joint = {j: both for j in others if repeats(both := _codes(own * n + codes[j]))}
            gains = {j: score((*chosen, j), both) - score(chosen, own) for j, both in joint.items()}
            if max(gains.values(), default=0) <= 0:
                break
            chosen.append(max(gains, key=gains.__getitem__))
            own, others = joint[chosen[-1]], [j for j in joint if j != chosen[-1]]
        if score(chosen, own) > best and np.bincount(own).max() <= _REPEATED * n:
            best, found = score(chosen, own), chosen
    return () if found and is_listed(subjects(values, found), values) else tuple(found)


def subjects(values: list[np.ndarray], columns: Sequence[int]) -> np.ndarray:
    """A level for each row. Digits that a file might lose do not count."""
    text = lambda own: own.astype(str) if own.dtype == object else np.char.mod("%.10g", positions(own) + 0.0)
    return np.array(list(map("\n".join, zip(*(text(values[j]) for j in columns), strict=True))), object)


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _agreement(codes: np.ndarray) -> float:
    """The share of the pairs of rows that have one code."""
    counts = np.bincount(codes)
    return float(counts @ (counts - 1) / (len(codes) * (len(codes) - 1)))


def _chance(values: np.ndarray, codes: np.ndarray) -> float:
    """That two rows agree. Numbers could have lain anywhere on the finest grid that they show."""
    if values.dtype.kind != "f" or len(levels := np.unique(values[~np.isnan(values)])) < 3:
        return _agreement(codes)
    gaps = np.diff(levels)
    return _agreement(codes) * float(gaps.min() / np.median(gaps))


def is_listed(labels: np.ndarray, values: list[np.ndarray]) -> bool:
    """Whether some category divides the rows alike."""
    count, categories = len(set(labels)), (own for own in values if own.dtype == object)
    return any(len(set(own)) == count == len(set(zip(own, labels, strict=True))) for own in categories)


def read_groups(groups: Batch, weights: np.ndarray) -> np.ndarray:
    """Each row's group, as text."""
    labels, live = np.asarray(groups, object), weights > 0
    if labels.shape not in (live.shape, (*live.shape, 1)):
        found = f"has shape {labels.shape}" if labels.ndim else f"is {groups!r:.60}"
        raise ValueError(
            f"groups {found}, but X has {len(live)} rows. Pass each row's group, such as df['patient']."
        )
    if (row := first_bad_row(is_missing(labels := labels.ravel()) & live)) is not None:
        raise ValueError(f"groups has no value in row {row}. Give every row a group, if only its own.")
    labels = labels.astype(str).astype(object)
    if len(set(labels[live])) < 2:
        raise ValueError("groups has one group only, so none can be held out. Leave it out.")
    return labels
