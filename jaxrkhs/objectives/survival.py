"""Cox's partial likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, PyTree, fetch, frozen, namespace, surely
from ..core.checks import as_rows, first_bad_row
from ..core.padding import padded_size
from .coupled import Coupled


class Cox(Coupled):
    """−(1/n) Σ_events [f_i − log Σ_{t_j ≥ t_i} exp f_j], for y with the fields `time` and `event`.

    `event` is 1 for an event and 0 for a censored time. Tied times follow Breslow. f is the log hazard ratio.
    """

    _takes_weights, _floor = True, 0.0

    def __init__(self) -> None:
        self.fn = None

    def __call__(self, y: PyTree, f: Array) -> Array:
        f = jnp.asarray(f, float)
        rows = self._targets(y, len(f), *f.shape[1:] or (None,))
        return self._value(jax.tree.map(jnp.asarray, rows), f, jnp.full_like(f, 1 / len(f)))

    def __repr__(self) -> str:
        return "Cox()"

    def _targets(self, y: Batch, n: int, outputs: int | None) -> PyTree:
        """The rows in order of falling time: their numbers, their events, and where their ties end."""
        if outputs is not None:
            raise ValueError(
                f"Cox() needs one number for each row, and is given {outputs}. Leave outputs out."
            )
        time, event = map(_fields(y).get, ("time", "event"))
        if time.shape != (n,) or event.shape != (n,):
            raise ValueError(
                f"X has {n} rows, but y has shape {time.shape}. Give each row a time and an event."
            )
        _, known = fetch(frozen(event))
        if (row := first_bad_row((known != 0) & (known != 1))) is not None:
            raise ValueError(
                f"y['event'] has {known[row]} in row {row}, but Cox() needs 1 for an event and 0 for a "
                "censored time. Pass status == the_code_for_an_event."
            )
        if surely(~known.any()):
            raise ValueError(
                "y['event'] is 0 in every row, so the times tell nothing. Mark each event with 1."
            )
        xp, time = namespace(time), frozen(time)
        order = xp.argsort(time, stable=True)
        last = n - 1 - xp.searchsorted(time[order], time[order], side="left")
        return {"order": order[::-1], "last": last[::-1], "event": event[order[::-1]]}

    def _padded(self, y: PyTree, n: int) -> tuple[PyTree, int]:
        xp, more = namespace(y), np.arange(n, size := padded_size(max(n, 64)))
        return {name: xp.append(own, more * (name != "event")) for name, own in y.items()}, size

    def _value(self, y: PyTree, f: Array, share: Array) -> Array:
        f, share = f[y["order"]], share[y["order"]]
        live = share > 0
        # Each risk set's sum is relative to its own largest hazard, so no range of them can overflow.
        fixed = jax.lax.stop_gradient(f)
        top = jax.lax.cummax(jnp.where(live, fixed, jnp.min(fixed, where=live, initial=jnp.inf)))
        sums = _running_sums(share / jnp.max(share) * jnp.exp(jnp.where(live, f - top, 0)), top)
        at_risk = jnp.where(live & (y["event"] > 0), sums[y["last"]], 1)
        # The least weight counts as 1.
        logs = jnp.log(at_risk) + jnp.log(jnp.max(share) / jnp.min(share, where=live, initial=1))
        return jnp.sum(share * y["event"] * (logs + jnp.where(live, top[y["last"]] - f, 0)))


def _running_sums(terms: Array, top: Array) -> Array:
    """Σ terms[j] exp(top[j] − top[i]) over j ≤ i, for a rising `top`. Each pass doubles the reach."""
    rows = jnp.arange(len(terms))

    def double(sums: Array, reach: Any) -> tuple[Array, None]:
        earlier = jnp.where(rows >= reach, jnp.roll(top, reach) - top, -jnp.inf)
        return sums + jnp.exp(earlier) * jnp.roll(sums, reach), None

    return jax.lax.scan(double, terms, 2 ** np.arange((len(terms) - 1).bit_length(), dtype=np.int32))[0]


def _fields(y: Batch) -> PyTree:
    """`time` and `event`, in any letter case. Other fields may hold anything."""
    names = getattr(getattr(y, "dtype", None), "names", None) or getattr(y, "columns", None)
    names = list(y if isinstance(y, dict) else () if names is None else names)
    found = {key: [name for name in names if str(name).strip().lower() == key] for key in ("time", "event")}
    if any(len(own) != 1 for own in found.values()):
        raise ValueError(
            f"y has {f'the fields {names}' if names else 'no named fields'}, but Cox() needs one time and "
            "one event. Pass y={'time': times, 'event': died}."
        )
    return as_rows({key: y[name] for key, (name,) in found.items()}, "y")
