"""The built-in losses. Each is called as loss(y, f), for one sample or elementwise."""

from .objectives.losses import (
    Absolute,
    EpsilonInsensitive,
    Expectile,
    Hinge,
    Huber,
    Logistic,
    Pinball,
    Poisson,
    Softmax,
    Squared,
    SquaredHinge,
    ZeroOne,
)

__all__ = [
    "Absolute",
    "EpsilonInsensitive",
    "Expectile",
    "Hinge",
    "Huber",
    "Logistic",
    "Pinball",
    "Poisson",
    "Softmax",
    "Squared",
    "SquaredHinge",
    "ZeroOne",
]
