"""The package's own warnings and errors."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

ENABLE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True) at start-up'

_STAND_IN: ContextVar[type[Warning]] = ContextVar("stand_in", default=Warning)
_MUTED: ContextVar[tuple[type[Warning], ...]] = ContextVar("muted", default=())


class ConvergenceWarning(UserWarning):
    """A fit stopped before its gap reached `tol`."""


class PrecisionWarning(UserWarning):
    """The working precision lacks the digits or the range for these values."""


class TooLargeError(MemoryError, ValueError):
    """The result would not fit in the device's memory."""


class Refusal(ValueError):
    """A model is sound, but cannot be loaded or used as asked."""


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning at the user's own line, so that each call site reports separately."""
    if issubclass(category, _MUTED.get()):
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__", "").startswith(("equinox.", "contextlib"))
    ):
        frame, level = frame.f_back, level + 1
    stand_in = _STAND_IN.get()
    warnings.warn(message, stand_in if issubclass(stand_in, category) else category, stacklevel=level)


@contextmanager
def issuing(subclass: type[Warning]) -> Iterator[None]:
    """Within this, `warn` issues the subclass in place of any of its bases."""
    token = _STAND_IN.set(subclass)
    try:
        yield
    finally:
        _STAND_IN.reset(token)


@contextmanager
def muting(*categories: type[Warning]) -> Iterator[None]:
    """For trial fits, whose answers no user gets. Unlike a filter, it leaves other threads alone."""
    token = _MUTED.set(categories)
    try:
        yield
    finally:
        _MUTED.reset(token)
