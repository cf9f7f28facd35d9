"""Cox's partial likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, PyTree, fetch, frozen, namespace, surely
from ..core.checks import as_rows, first_bad_row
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

    def _value(self, y: PyTree, f: Array, share: Array) -> Array:
        f, share = f[y["order"]], share[y["order"]]
        live = share > 0
        top, bottom = (
            sign * jnp.max(sign * jax.lax.stop_gradient(f), where=live, initial=-jnp.inf) for sign in (1, -1)
        )
        # Over a wide range of hazards, the largest term rises to make room for the small ones.
        most = 0.6 * float(np.log(jnp.finfo(f.dtype).max))
        room, f = jnp.clip(top - bottom - most, 0, most), jnp.where(live, f - top, 0)
        at_risk = jnp.cumsum(share / jnp.max(share) * jnp.exp(f + room))[y["last"]]
        at_risk = jnp.where(live & (y["event"] > 0), at_risk, 1)
        # Derivatives of a logarithm square its argument, so that is first brought to 1. Not by a division,
        # which the compiler would merge with the derivative's own.
        size = jnp.log(jax.lax.stop_gradient(at_risk))
        logs = jnp.log(at_risk * jnp.exp(-size)) + (size - room)
        # The least weight counts as 1.
        logs += jnp.log(jnp.max(share) / jnp.min(share, where=live, initial=1))
        return jnp.sum(share * y["event"] * (logs - f))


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
