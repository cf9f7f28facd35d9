"""Ridge problems with any basis, made without `fit`; and their optima from cvxpy."""

import cvxpy as cp
import numpy as np

import jaxrkhs as rk
from jaxrkhs.api.arguments import Arguments
from jaxrkhs.core.arrays import to_device
from jaxrkhs.objectives.probe.diagnosis import diagnose
from jaxrkhs.problem.basis import Basis
from jaxrkhs.solvers.ridge import RidgeSolver
from jaxrkhs.solvers.stopping import Settings
from tests.helpers import features, rbf, sample, solve

X, LAM = sample(n=64)[0], 1e-2
ONES = np.ones((64, 1))
BASES = {"none": 0 * ONES, "intercept": ONES, "linear": np.hstack([ONES, X])}


def solver(loss, y, B, outputs=None, centers=None, **settings):
    problem = Arguments(rk.RBF(), X, y, loss, None, False, outputs, centers).pose()
    basis = Basis(to_device(np.resize(B, (problem.design.rows, B.shape[1]))))
    diagnosis = diagnose(problem.loss, bool(basis.intercept))
    return RidgeSolver(diagnosis, basis, problem.design.build(None, None), Settings(**settings))


def least(convex, B, outputs=(), centers=None):
    """`convex` maps the predictions to each row's loss."""
    K = rbf(X) if centers is None else rbf(X, centers) @ np.linalg.solve(rbf(centers), rbf(centers, X))
    Phi = features(K)
    w, beta = cp.Variable((Phi.shape[1], *outputs)), cp.Variable((B.shape[1], *outputs))
    return solve(cp.sum(convex(Phi @ w + B @ beta)) / 64 + LAM * cp.sum_squares(w))
