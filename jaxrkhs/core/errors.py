"""The package's own warnings and errors."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

ENABLE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True) at start-up'


class ConvergenceWarning(UserWarning):
    """A fit stopped before its gap reached `tol`."""


class PrecisionWarning(UserWarning):
    """The working precision cannot tell the given points apart."""


class TooLargeError(MemoryError, ValueError):
    """The result would not fit in the device's memory."""


class Refusal(ValueError):
    """A model is sound, but cannot be loaded or used as asked."""


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning at the user's own line, so that each call site reports separately."""
    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__", "").startswith("equinox.")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
