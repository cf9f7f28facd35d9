"""What the readers of text raise. `Cells` adds the column, the cell and its row."""

import numpy as np
import pandas as pd


class Unreadable(Exception):
    """`where` marks the values at fault, and `advice` gives the cause and the remedy."""

    def __init__(self, where: np.ndarray | pd.Series, advice: str) -> None:
        self.where, self.advice = np.asarray(where, bool), advice
