"""Common constraints on the shape of f. With one input, each holds over the whole range of its points."""

from .api.terms import Between, Concave, Convex, Decreasing, Increasing, Ordered

__all__ = ["Between", "Concave", "Convex", "Decreasing", "Increasing", "Ordered"]
