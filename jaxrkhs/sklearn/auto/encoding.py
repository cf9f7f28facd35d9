"""Columns as features of about unit spread, in groups that each get one lengthscale."""

from typing import Any, NamedTuple

import numpy as np

from ...core import working_dtype
from ...core.memory import require_room

_RAMPS = 12  # For each column of numbers.
_ALL_RAMPS = 768  # A wide table has fewer for each.
_LEVELS = 100  # The most of a category that have a feature each.
_MANY_ROWS, _FEW_LEVELS = 20, 12
_RANKS = 201  # Quantiles, between which a value's rank is interpolated.
_TAIL = 1e-3  # At each end, this share of the values is held to the others' range.
_DAY = 86400.0
_CYCLES, _HARMONICS = (365.2425 * _DAY, 7 * _DAY, _DAY), np.arange(1, 4)
_WIDTH = 64  # The features are padded to a multiple of this, since each width is compiled anew.


class Block(NamedTuple):
    """A group of features."""

    features: np.ndarray  # (rows, width).
    standardise: bool = True  # To a total variance of 1. Otherwise its size means something as it is.
    rough: bool = False


def compress(values: np.ndarray) -> np.ndarray:
    """Linear among the middle half, logarithmic far from it, and with stray values drawn in."""
    z = _compressed(values, *_centre_and_spread(values))
    low, high = np.quantile(z, [0.01, 0.99])
    return np.clip(z, low - 1, high + 1)


def _compressed(values: np.ndarray, centre: float, spread: float) -> np.ndarray:
    return np.arcsinh((values - centre) / spread)


def _centre_and_spread(sample: np.ndarray) -> tuple[float, float]:
    low, median, high = np.quantile(sample, [0.25, 0.5, 0.75])
    others = np.abs(sample - median)[sample != median]
    return median, (high - low) or (np.median(others) if len(others) else 1.0)


class Numbers:
    """A number, on three scales: as it is, evened out, and as a ramp between each two quantiles.

    The ramps are a piecewise linear encoding (Gorishniy, Rubachev and Babenko, 2022). They let f have
    corners and steps in this column, as a tree's has.
    """

    def __init__(self, values: np.ndarray, ramps: int) -> None:
        known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
        self.distinct = len(levels := np.unique(known))
        self.median, self.spread = _centre_and_spread(known)
        self.size = _compressed(known, self.median, self.spread).std() or 1.0
        self.ends = np.quantile(known, [_TAIL, 1 - _TAIL] if self.distinct > 2 else [0, 1], method="nearest")
        quantiles = lambda count: np.unique(np.quantile(known, np.linspace(0, 1, count), method="nearest"))
        self.knots = levels if self.distinct <= ramps + 1 else quantiles(ramps + 1)
        self.marks, ordered = quantiles(_RANKS), np.sort(known)
        ranks = np.searchsorted(ordered, self.marks) + np.searchsorted(ordered, self.marks, "right")
        self.ranks = ranks / (np.interp(known, self.marks, ranks).std() or 1.0)

    def __call__(self, values: np.ndarray) -> list[Block]:
        blank = np.isnan(values)[:, None]
        x = np.where(blank, self.median, values[:, None])
        held, flag = (
            (np.clip(x, *self.ends) - self.median) / (np.ptp(self.ends) or 1),
            Block(blank * 1.0, False),
        )
        if self.distinct <= 2:
            return [flag, Block(held * 2**0.5, False)]  # As far apart as two categories are.
        even = lambda x: (
            _compressed(np.clip(x, self.marks[0], self.marks[-1]), self.median, self.spread) / self.size
            + np.interp(x, self.marks, self.ranks)
        )
        z, knots = even(x), even(self.knots)
        ramps = np.clip((z - knots[:-1]) / np.maximum(np.diff(knots), 1e-12), 0, 1)
        return [flag, Block(held), Block(z), *[Block(ramps, rough=True)] * (len(knots) > 2)]


class Dates(Numbers):
    """Time itself; and its place in the year, the week and the day, where the dates span more than one."""

    def __init__(self, values: np.ndarray, ramps: int) -> None:
        super().__init__(values[:, 0], ramps)

    def __call__(self, values: np.ndarray) -> list[Block]:
        blocks = super().__call__(values[:, 0])
        for period in (period for period in _CYCLES if np.ptp(self.marks) > period):
            angles = np.outer(values[:, 1] % period, 2 * np.pi / period * _HARMONICS)
            waves = np.hstack([wave(angles) / _HARMONICS for wave in (np.cos, np.sin)])
            blocks.append(Block(np.nan_to_num(waves)))
        return blocks


class Levels:
    """One-hot, with one more feature for any new level, which so lies as far from the others as they do.

    Where there are many, only the common ones have a feature. The `codes` of all then make a random effect.
    """

    def __init__(self, values: np.ndarray) -> None:
        levels, counts = np.unique(values, return_counts=True)
        self.is_many = len(levels) > _LEVELS
        common = counts * _LEVELS > len(values) * self.is_many
        self.known = {level: code for code, level in enumerate(levels.tolist())}
        self.features = np.eye(common.sum() + 1)[:, : -1 if self.is_many else None]
        self.places = np.append(np.where(common, np.cumsum(common) - 1, -1), -1)  # By code, among those.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if encoder := state.get("encoder"):  # 0.1.0 kept one of scikit-learn's.
            (levels,) = encoder.categories_
            features = encoder.transform(levels[:, None])
            state = {"is_many": False, "known": {level: code for code, level in enumerate(levels.tolist())}}
            state["features"] = np.pad(np.eye(features.shape[1]), [(0, 1), (0, 0)])
            state["places"] = np.append(features.argmax(1), -1)
        vars(self).update(state)

    def codes(self, values: np.ndarray) -> np.ndarray:
        """−1 for a new level."""
        return np.array([self.known.get(value, -1) for value in values.tolist()])

    def __call__(self, values: np.ndarray) -> list[Block]:
        return [Block(self.features[self.places[self.codes(values)]], False)]

    def knows_none(self, values: np.ndarray) -> bool:
        """Whether many rows, of several levels, all have new ones. Among subjects or shops, that is usual."""
        levels, few = set(values) - {""}, len(self.known) <= _FEW_LEVELS
        return few and len(values) >= _MANY_ROWS and len(levels) > 1 and levels.isdisjoint(self.known)


class Group(NamedTuple):
    column: int  # Among the table's.
    block: int  # Among the column's.
    mean: np.ndarray
    size: float
    rough: bool


class Encoding:
    """Learnt from the values of each column. What was constant there gets no feature.

    After the `width` features come the codes of each column in `coded`.
    """

    coded: tuple[int, ...] = ()

    def __init__(self, values: list[np.ndarray], kinds: list[str], order: list[int]) -> None:
        ramps = min(_RAMPS, _ALL_RAMPS // max(sum(kind in ("number", "date") for kind in kinds), 1))
        self.encoders: dict[int, Numbers | Levels] = {}
        self.groups: list[Group] = []
        for j in order:
            own, timed = values[j], kinds[j] == "date"
            encoder = Levels(own) if kinds[j] == "category" else (Dates if timed else Numbers)(own, ramps)
            for place, (features, standardise, rough) in enumerate(encoder(own)):
                if (size := float(np.sqrt(features.var(0).sum()))) > 1e-9:
                    self.encoders[j] = encoder
                    self.groups.append(Group(j, place, features.mean(0), size if standardise else 1, rough))
            if isinstance(encoder, Levels) and encoder.is_many:
                self.encoders[j], self.coded = encoder, (*self.coded, j)
        widths = [len(group.mean) for group in self.groups]
        self.width = max(sum(widths) + -sum(widths) % _WIDTH, _WIDTH)
        own = np.repeat(np.arange(len(widths)), widths)
        # Each feature's group. Those that are only padding are in the last, which then has no others.
        self.membership = np.pad(own, (0, self.width - len(own)), constant_values=self.width - 1)

    def features_of(self, column: int) -> np.ndarray:
        own = np.isin(self.membership, [g for g, group in enumerate(self.groups) if group.column == column])
        return np.append(own, np.array(self.coded, int) == column)

    def encode(self, column: int, values: np.ndarray) -> np.ndarray:
        """The features of one column."""
        blocks = (encoder := self.encoders[column])(values)
        own = [(blocks[g.block].features - g.mean) / g.size for g in self.groups if g.column == column]
        if isinstance(encoder, Levels) and encoder.is_many:
            own.append(encoder.codes(values))
        return np.column_stack(own)

    def __call__(self, values: list[np.ndarray]) -> np.ndarray:
        shape = len(values[0]), self.width + len(self.coded)
        need = shape[0] * shape[1] * working_dtype().itemsize
        require_room(
            f"The {self.width} features of X take",
            "Pass fewer rows at a time, or fewer columns.",
            host=need,
            device=need,
        )
        table = np.zeros(shape, working_dtype())
        for j in self.encoders:
            table[:, self.features_of(j)] = self.encode(j, values[j])
        return table
