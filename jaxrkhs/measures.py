"""Measures on the inputs, for `rk.mercer`, `rk.mean_embedding` and `rk.mmd`."""

from .space.measures import Counting, Empirical, Lebesgue, Normal, Uniform

__all__ = ["Counting", "Empirical", "Lebesgue", "Normal", "Uniform"]
