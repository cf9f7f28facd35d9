"""Common constraints on the shape of f. Each holds at the points that it is given, such as a fine grid."""

from .api.terms import Between, Concave, Convex, Decreasing, Increasing, Ordered

__all__ = ["Between", "Concave", "Convex", "Decreasing", "Increasing", "Ordered"]
