"""The rows of X, divided into folds."""

from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """A row may be held out by any number of folds."""

    whole: np.ndarray  # The rows' shares.
    held: list[np.ndarray]  # The rows that each fold predicts.
    unseen: list[np.ndarray]  # Those that its fit leaves out. They include the former.
    names: list[str]

    def share(self, k: int) -> np.ndarray:
        """Of each row in fold k's fit."""
        kept = self.whole.copy()
        kept[self.unseen[k]] = 0
        return kept / kept.sum()

    @property
    def skips_rows(self) -> bool:
        """Whether a row with a share is never held out, or is left unused by a fold, as when time goes on."""
        count = lambda *each: np.count_nonzero(self.whole[np.unique(np.concatenate(each))])
        unused = any(count(out) > count(held) for held, out in zip(self.held, self.unseen, strict=True))
        return bool(unused or count(*self.held) < np.count_nonzero(self.whole))

    def among(self, rows: np.ndarray) -> "Split":
        """For a problem on these rows alone, which must hold all the share."""
        own = lambda each: [np.flatnonzero(np.isin(rows, chosen)) for chosen in each]
        return Split(self.whole[rows] / self.whole.sum(), own(self.held), own(self.unseen), self.names)
