"""Rows of one subject: as the user names them, and as columns that repeat together betray them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core import Batch
from ...core.checks import first_bad_row, is_missing
from .ranges import positions

_REPEATED = 0.25  # The least share of the rows that repeat a subject. Nor may any one subject hold more.
_SURPRISE = 3.0  # How many times as often as by chance the rows must agree.
_MARGIN = 3.0  # Round a subject's values of a steady number, in its usual steps.
_CANDIDATES, _STARTS = 32, 5  # Columns with the most values; and those of numbers from which a search begins.


class Subjects(NamedTuple):
    """Rows are of one subject if they agree in some columns, and nearly so in any steady one."""

    columns: tuple[int, ...]
    steady: int | None
    spans: dict[str, np.ndarray]  # By the values in those columns: the ends of each subject's span, in order.

    @classmethod
    def of(cls, values: list[np.ndarray], columns: tuple[int, ...], steady: int | None) -> "Subjects":
        if steady is None:
            return cls(columns, None, {})
        keys, x = _keys(values, columns), positions(values[steady])
        margin, known = _MARGIN * _steps(x, _codes(keys))[0], dict[str, list[float]]()
        for key, value in zip(keys[~np.isnan(x)], x[~np.isnan(x)], strict=True):
            known.setdefault(key, []).append(value)
        spans = {}
        for key, own in ((key, np.sort(own)) for key, own in known.items()):
            runs = np.split(own, np.flatnonzero(np.diff(own) > 2 * margin) + 1)
            spans[key] = np.ravel([(run[0] - margin, run[-1] + margin) for run in runs])
        return cls(columns, steady, spans)

    def __call__(self, values: list[np.ndarray]) -> np.ndarray:
        """A level for each row."""
        keys = _keys(values, self.columns)
        if self.steady is None:
            return keys
        pairs = zip(keys, positions(values[self.steady]), strict=True)
        return np.array([f"{key}\n{np.searchsorted(self.spans.get(key, []), x)}" for key, x in pairs], object)


def find_subjects(values: list[np.ndarray], order: list[int]) -> Subjects | None:
    """Columns on which rows agree far more often than by chance, as a patient's age and weight do.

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

    best, found = 0.0, None
    for start in [j for j in columns if values[j].dtype.kind == "f"][:_STARTS]:
        chosen, own, others = [start], codes[start], [j for j in columns if j != start]
        while True:
            joint = {j: both for j in others if repeats(both := _codes(own * n + codes[j]))}
            gains = {j: score((*chosen, j), both) - score(chosen, own) for j, both in joint.items()}
            if max(gains.values(), default=0) <= 0:
                break
            chosen.append(max(gains, key=gains.__getitem__))
            own, others = joint[chosen[-1]], [j for j in joint if j != chosen[-1]]
        # A number that nearly repeats, as a weight does that is taken at each visit, adds to the surprise.
        rest = (j for j in order[:_CANDIDATES] if j not in chosen and values[j].dtype.kind == "f")
        steps = {j: _steps(positions(values[j]), own) for j in rest}
        ratios = {j: far / near for j, (near, far) in steps.items() if 0 < 2 * _MARGIN * near < far}
        steady = max(ratios, key=ratios.__getitem__, default=None)
        total = score(chosen, own) + (n - own.max() - 1) * np.log(max(ratios.values(), default=1))
        if total > best and np.bincount(own).max() <= _REPEATED * n:
            best, found = total, (tuple(chosen), steady)
    subjects = found and Subjects.of(values, *found)
    return subjects if subjects and not is_listed(subjects(values), values) else None


def _keys(values: list[np.ndarray], columns: Sequence[int]) -> np.ndarray:
    """Digits of a fraction that float32 or a file might lose do not count."""
    short = lambda x: np.where(x % 1, x.clip(-1e38, 1e38).astype(np.float32), x) + 0.0
    text = lambda own: (own if own.dtype == object else short(positions(own))).astype(str)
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


def _steps(x: np.ndarray, codes: np.ndarray) -> tuple[float, float]:
    """The usual difference between two rows that have one code, and between two that do not."""
    known = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(x)))
    order = known[np.argsort(codes[known], kind="stable")]
    steps, within = np.abs(np.diff(x[order])), np.diff(codes[order]) == 0
    return (np.median(steps[within]), np.median(steps[~within])) if 0 < within.sum() < len(within) else (0, 0)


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
