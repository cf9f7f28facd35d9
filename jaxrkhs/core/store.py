"""A bound on the compiled code that the package holds.

JAX keeps thousands of programs. Each takes megabytes and dozens of memory maps, of which Linux allows a
process about 65,000. So a function forgets its programs once it has too many, and compiles again what is
still in use.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

MOST_EACH, MOST = 24, 1200  # Traces of one function, and of all.


class Store:
    """The jitted copies of one function."""

    every: list["Store"] = []  # noqa: RUF012

    def __init__(self, fn: Callable[..., Any]) -> None:
        @functools.wraps(fn)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.traces += 1
            _FULL.update([self] if self.traces > MOST_EACH else [])
            if sum(each.traces for each in self.every) > MOST:
                _FULL.add(max(self.every, key=lambda each: each.traces))
            return fn(*args, **kwargs)

        self._fn, self._copies, self.traces = counted, list[Any](), 0
        self.every.append(self)

    def jit(self, **options: Any) -> Any:
        self._copies.append(jax.jit(self._fn, **options))
        return self._copies[-1]

    def clear(self) -> None:
        self.traces = 0
        for copy in self._copies:
            copy.clear_cache()


_FULL: set[Store] = set()


def make_room() -> None:
    """Call it before some work starts, so that no program is lost in the middle of that."""
    while _FULL:
        _FULL.pop().clear()
