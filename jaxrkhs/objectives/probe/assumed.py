"""A loss whose values are traced. Its kind cannot steer the program, so it is assumed and then checked."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import eagerly, if_concrete, is_traced, to_device
from ..term import DataTerm, ScalarTerm, VectorTerm
from .convexity import centres, faults, require_dependence
from .coupling import probe_outputs
from .diagnosis import Diagnosis, Kind, beside_zero, diagnose, diagnose_separable, survey_coupled
from .survey import survey


def assume_convex(loss: DataTerm, intercept: bool, visited: object = ()) -> Diagnosis:
    if isinstance(loss, ScalarTerm):
        return Diagnosis(loss, Kind.CONVEX, survey(loss, intercept))
    assert isinstance(loss, VectorTerm)
    if not _seems_coupled(loss):
        return diagnose_separable(loss, intercept, (), assume_convex)
    return Diagnosis(loss, Kind.CONVEX, survey_coupled(loss, intercept))


@eagerly
def _seems_coupled(loss: VectorTerm) -> bool:
    """Judged with made-up numbers in place of the traced ones."""
    rng = np.random.default_rng(0)
    invent = lambda x: to_device(rng.uniform(0.25, 0.75, x.shape), x.dtype) if is_traced(x) else x
    return bool(probe_outputs(jax.tree.map(invent, loss), beside_zero(loss)).coupled)


def holds(diagnosis: Diagnosis, z: Array) -> Array:
    """Whether the diagnosis passes the probes, in the usual places and round the predictions z."""
    loss, kind, survey, _, parts = diagnosis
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


def examine_loss(loss: DataTerm, intercept: bool) -> Diagnosis:
    """The diagnosis: probed if the loss is concrete, and otherwise assumed."""
    if (diagnosis := if_concrete(diagnose)(loss, intercept)) is None:
        return assume_convex(loss, intercept)
    if diagnosis.survey.trivial:
        require_dependence(loss)
    return diagnosis
