"""The built-in losses. Each is called as loss(y, f): for one sample, or if coupled for all."""

from .objectives import losses as _of_rows
from .objectives.coupled import Coupled
from .objectives.losses import *  # noqa: F403
from .objectives.survival import Cox

__all__ = ["Coupled", "Cox"]
__all__ += _of_rows.__all__
