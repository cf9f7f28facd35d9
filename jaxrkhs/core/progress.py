"""Progress bars: shown on long work in terminals and notebooks, and silent in pipes."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from .aliases import Scalar
from .tracing import if_concrete

DELAY = 3.0  # Seconds before a bar appears unasked.

_CLOCK, _STARTING = "{desc}: {elapsed}", "{desc}: compiling and starting [{elapsed}]"


def _is_watched() -> bool:
    # A notebook's stream is no terminal. Colab's and Jupyter's both derive from ipykernel's.
    in_notebook = any(cls.__module__.startswith("ipykernel") for cls in type(sys.stderr).__mro__)
    return in_notebook or getattr(sys.stderr, "isatty", bool)()


class _Bar(tqdm):
    """Until there is a step to count, it says what the wait is for."""

    @property
    def format_dict(self) -> dict[str, Any]:
        fields = super().format_dict
        if self.n or fields.get("bar_format"):
            return fields
        # tqdm disables a bar as it closes, and then draws it once more.
        return fields | {"bar_format": _CLOCK if self.disable else _STARTING}


@contextmanager
def progress_bar(progress: bool | None, unit: str | None, name: str = "fit") -> Iterator[Any]:
    """A tqdm bar whose clock runs during long steps too. Without a unit it is just the clock."""
    shown, asked = _is_watched() if progress is None else bool(progress), bool(progress and unit)
    style: dict[str, Any] = {"unit": f" {unit}"} if unit else {"bar_format": _CLOCK}
    style |= {"miniters": 0, "smoothing": 0}
    with _Bar(desc=name, disable=not shown, leave=asked, delay=DELAY * (not asked), **style) as bar:
        if not shown:
            yield bar
            return
        ended = threading.Event()

        def tick() -> None:
            while not ended.wait(DELAY / 3):
                bar.update(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield bar
        finally:
            ended.set()
            clock.join()


@if_concrete
def advance_bar(bar: tqdm, count: Scalar, gap: Scalar, target: Scalar) -> None:
    if not bar.disable:
        bar.set_postfix_str(f"gap {float(gap):.1e}, aiming at {float(target):.1e}", refresh=False)
        bar.update(int(count))
