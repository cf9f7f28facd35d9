"""Cox's partial likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, PyTree, fetch, frozen, is_traced, poisoned, surely
from ..core.checks import as_rows, first_bad_row, is_missing
from ..core.padding import padded_size
from .coupled import Coupled

_NEEDED, _OPTIONAL = ("time", "event"), ("start", "strata")


class Cox(Coupled):
    """−(1/n) Σ_events [f_i − log Σ_{j at risk at t_i} exp f_j], for y with the fields `time` and `event`.

    `event` is 1 for an event and 0 for a censored time. With the field `start`, a row is at risk on
    (start, time]. With `strata`, which are numbers or text, it is compared only with rows of its own stratum.
    Tied times follow Breslow. f is the log hazard ratio.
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
        """The rows in `order` of stratum and time. Each is at risk for `count` of them, from its `first`."""
        if outputs is not None:
            raise ValueError(
                f"Cox() needs one number for each row, and is given {outputs}. Leave outputs out."
            )
        xp, y = fetch(frozen(read_fields(y)))
        for name, own in y.items():
            if own.shape != (n,):
                raise ValueError(f"X has {n} rows, but y[{name!r}] has shape {own.shape}. Give each row one.")
        time, event, strata = y["time"], y["event"], y.get("strata", np.zeros(n, int))
        start = y.get("start", np.full(n, -np.inf))
        if (row := first_bad_row((event != 0) & (event != 1))) is not None:
            raise ValueError(
                f"y['event'] has {event[row]} in row {row}, but Cox() needs 1 for an event and 0 for a "
                "censored time. Pass status == the_code_for_an_event."
            )
        if surely(~event.any()):
            raise ValueError(
                "y['event'] is 0 in every row, so the times tell nothing. Mark each event with 1."
            )
        if (row := first_bad_row(never := start >= time)) is not None:
            raise ValueError(
                f"y['start'] has {start[row]} in row {row}, which is not before its time of {time[row]}. A "
                "row is at risk on (start, time], so put both on one clock, or drop that row."
            )

        def rows_until(bound: Any) -> Any:
            """How many rows have an earlier stratum, or the same one and a time of at most `bound`."""
            merged = xp.lexsort((xp.concatenate([time, bound]), xp.concatenate([strata, strata])))
            return xp.cumsum(merged < n)[xp.argsort(merged)[n:]]

        order, first = xp.lexsort((time, strata)), rows_until(start)
        rows = {"first": first, "count": rows_until(time) - first, "event": poisoned(event, never.any())}
        return {"order": order} | {name: own[order] for name, own in rows.items()}

    def _padded(self, y: PyTree, n: int) -> tuple[PyTree, int]:
        (xp, y), more = fetch(y), np.arange(n, size := padded_size(max(n, 64)))
        return {name: xp.append(own, more * (name == "order")) for name, own in y.items()}, size

    def _value(self, y: PyTree, f: Array, share: Array) -> Array:
        f, share = f[y["order"]], share[y["order"]]
        live = share > 0
        f, dies = jnp.where(live, f, 0), live & (y["event"] > 0)
        top, sums = _risk_sets(f, share / jnp.max(share), y["first"], jnp.where(live, y["count"], 0))
        # The least weight counts as 1.
        logs = jnp.log(jnp.where(dies, sums, 1)) + jnp.log(
            jnp.max(share) / jnp.min(share, where=live, initial=1)
        )
        return jnp.sum(share * y["event"] * (logs + jnp.where(dies, top - f, 0)))


def _risk_sets(f: Array, weight: Array, first: Array, count: Array) -> tuple[Array, Array]:
    """At each place, over the rows whose run of places covers it: the top f, and Σ weight · exp(f − top).

    Taking away the rows that have left would cancel digits. So each run is cut into lengths that are powers
    of 2. In each pass, entry i stands for the `reach` places from i, and takes over from those of twice that.
    """
    fixed, lowest = jax.lax.stop_gradient(f), jnp.min(jax.lax.stop_gradient(f))

    def halve(longer: tuple[Array, Array], reach: Any) -> tuple[tuple[Array, Array], None]:
        before, sums = longer
        has, place = count & reach > 0, jnp.minimum(first + (count & -2 * reach), len(f) - 1)
        top = jnp.maximum(before, jnp.roll(before, reach)).at[place].max(jnp.where(has, fixed, lowest))
        sums = sums * jnp.exp(before - top) + jnp.roll(sums, reach) * jnp.exp(jnp.roll(before, reach) - top)
        return (top, sums.at[place].add(weight * jnp.exp(jnp.where(has, f - top[place], -jnp.inf)))), None

    reaches = 2 ** np.arange(len(f).bit_length(), dtype=np.int32)[::-1]
    return jax.lax.scan(halve, (jnp.full_like(f, lowest), jnp.zeros_like(f)), reaches)[0]


def read_fields(y: Batch) -> PyTree:
    """By their names in lower case."""
    names = getattr(getattr(y, "dtype", None), "names", None) or getattr(y, "columns", None)
    names = list(y if isinstance(y, dict) else () if names is None else names)
    found = {str(name).strip().lower(): name for name in names}
    if len(found) < len(names) or not set(_NEEDED) <= set(found) <= {*_NEEDED, *_OPTIONAL}:
        raise ValueError(
            f"y has {f'the fields {names}' if names else 'no named fields'}, but Cox() needs one time and "
            "one event, and can use no other field than start and strata. Pass only those, as in "
            "y={'time': times, 'event': died}."
        )
    return as_rows({key: _codes(y[name]) if key == "strata" else y[name] for key, name in found.items()}, "y")


def _codes(strata: Batch) -> Any:
    """A number for each stratum."""
    if is_traced(strata):
        return strata
    labels = strata if isinstance(strata, np.ndarray) else np.asarray(strata, object)
    if (row := first_bad_row(is_missing(labels))) is not None:
        raise ValueError(f"y['strata'] is missing in row {row}. Drop that row, or give it a stratum.")
    codes: dict[Any, int] = {}
    return np.reshape([codes.setdefault(own, len(codes)) for own in labels.ravel().tolist()], labels.shape)
