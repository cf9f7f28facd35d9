"""A loss whose values are traced. Its kind cannot steer the program, so it is assumed and then checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import T, eagerly, is_traced, to_device
from ..term import DataTerm, RowTerm, ScalarTerm, VectorTerm
from .convexity import centres, faults
from .coupling import Findings, probe_outputs
from .diagnosis import (
    Diagnosis,
    Kind,
    diagnose_separable,
    outside_domain,
    probe_everywhere,
    survey_coupled,
    survey_kinked,
)
from .places import row_places
from .reading import Reading, read_loss
from .survey import survey


def assume_convex(
    loss: DataTerm, intercept: bool, visited: object = (), reading: Reading | None = None
) -> Diagnosis:
    reading = reading or read_loss(loss)
    if isinstance(loss, ScalarTerm):
        return Diagnosis(loss, Kind.CONVEX, survey(loss, intercept, reading.has_kinks), reading=reading)
    assert isinstance(loss, VectorTerm)
    if not (likely := _likely(loss)).coupled:
        found = diagnose_separable(loss, intercept, (), partial(assume_convex, reading=reading.of_a_part()))
        return found._replace(reading=reading)
    measure = survey_kinked if likely.kinked or reading.has_kinks else survey_coupled
    return Diagnosis(loss, Kind.CONVEX, measure(loss, intercept), reading=reading)


@eagerly
def _likely(loss: VectorTerm) -> Findings:
    return probe_everywhere(_invented(loss))


@eagerly
def seems_finite_at_zero(loss: RowTerm) -> bool:
    return not outside_domain(_invented(loss)).any()


def _invented(loss: T) -> T:
    """With made-up numbers in place of the traced ones."""
    rng = np.random.default_rng(0)
    invent = lambda x: to_device(rng.uniform(0.25, 0.75, x.shape), x.dtype) if is_traced(x) else x
    return jax.tree.map(invent, loss)


def holds(diagnosis: Diagnosis, z: Array) -> Array:
    """Whether the diagnosis is proved, or passes the probes round the predictions z and elsewhere."""
    loss, kind, survey, _, parts, *_ = diagnosis
    usable = jnp.isfinite(survey.start) & jnp.all(loss.share >= 0)
    if parts:
        assert isinstance(loss, VectorTerm)
        return usable & ~probe_outputs(loss, z).coupled & jnp.all(jnp.stack(list(map(holds, parts, z.T))))
    return usable & (kind != Kind.CONVEX or unless_proved(diagnosis, partial(_passes, loss, z)))


def unless_proved(diagnosis: Diagnosis, sample: Callable[[], Any]) -> Any:
    proved = diagnosis.proved
    return jax.lax.cond(proved, lambda: True, sample) if is_traced(proved) else proved or sample()


def _passes(loss: Any, z: Array) -> Array:
    def passes(rows: Array, centre: Array) -> Array:
        if isinstance(own := loss.on_rows(rows), ScalarTerm):
            return ~jnp.any(faults(own, centre)[0])
        found = probe_outputs(own, centre)
        return found.sloped & ~found.nonconvex

    usual = jnp.stack([*(centres(loss) if isinstance(loss, ScalarTerm) else []), z])
    rows, places = row_places(loss)
    every = np.tile(np.arange(len(z), dtype=np.int32), (len(usual), 1))
    return jax.lax.map(
        lambda pair: passes(*pair), (jnp.vstack([every, rows]), jnp.concatenate([usual, places]))
    ).all()
