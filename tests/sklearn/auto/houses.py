"""A small table of every kind of column, whose true function is known."""

import numpy as np
import pandas as pd

EFFECTS = {"north": 0.0, "south": 3.0, "Old Town": -2.0}
NOISE = 0.5


def houses(n=240, seed=0):
    """The table, y, and y without its noise."""
    rng = np.random.default_rng(seed)
    area, district, garden = rng.uniform(0, 3, n), rng.choice(list(EFFECTS), n), rng.random(n) < 0.4
    sold = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, n), "D")
    truth = 3 * np.sin(2 * area) + pd.Series(district).map(EFFECTS).to_numpy() + 2 * garden
    table = {"area": area, "district": district, "garden": garden, "sold": sold, "floor": 1}
    table |= {"rooms": np.where(rng.random(n) < 0.1, np.nan, rng.integers(1, 4, n))}
    table |= {"house_id": rng.permutation(n), "owner": [f"owner {seed}-{i}" for i in range(n)]}
    return pd.DataFrame(table), pd.Series(truth + NOISE * rng.normal(size=n), name="price"), truth
