"""The built-in penalties. Each is a function Q(r) of the norm r = ‖f‖."""

from .objectives.penalties import Ball, Norm, Ridge

__all__ = ["Ball", "Norm", "Ridge"]
