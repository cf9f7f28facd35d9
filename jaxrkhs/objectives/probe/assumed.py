"""A loss whose values are traced. Its kind cannot steer the program, so it is assumed and then checked."""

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
from .survey import survey


def assume_convex(loss: DataTerm, intercept: bool, visited: object = ()) -> Diagnosis:
    if isinstance(loss, ScalarTerm):
        return Diagnosis(loss, Kind.CONVEX, survey(loss, intercept))
    assert isinstance(loss, VectorTerm)
    likely = _likely(loss)
    if not likely.coupled:
        return diagnose_separable(loss, intercept, (), assume_convex)
    return Diagnosis(loss, Kind.CONVEX, (survey_kinked if likely.kinked else survey_coupled)(loss, intercept))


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
    """Whether the diagnosis passes the probes, in the usual places and round the predictions z."""
    loss, kind, survey, _, parts, *_ = diagnosis
    usable = jnp.isfinite(survey.start) & jnp.all(loss.share >= 0)
    if isinstance(loss, ScalarTerm):
        if kind != Kind.CONVEX:
            return usable
        return usable & ~jnp.any(jax.lax.map(lambda at: faults(loss, at)[0], jnp.stack([*centres(loss), z])))
    assert isinstance(loss, VectorTerm)
    found = probe_outputs(loss, z)
    if parts:
        return usable & ~found.coupled & jnp.all(jnp.stack(list(map(holds, parts, z.T))))
    return usable & ~(found.nonconvex | ~found.sloped) if kind == Kind.CONVEX else usable
