"""The built-in losses. Each is called as loss(y, f), for one sample or elementwise."""

from .objectives.losses import *  # noqa: F403
from .objectives.losses import __all__ as __all__
