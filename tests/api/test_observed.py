"""Observations, terms, constraints and a basis reach the optimum, by every route that a plain fit has."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.api.observed import (
    CASES,
    LAM,
    SCALE,
    absolute,
    at_its_points,
    line,
    one_class,
    rbf_block,
    squared,
    variables,
)
from tests.helpers import fit_quietly, jit, optimum, solve

slow, full = pytest.mark.slow, pytest.mark.full


def cases(default="", on_demand="", names=CASES):
    """CI runs each route on one problem, and each problem by one route. The other pairs are marked full."""
    marks = lambda name: () if name in default.split() else slow if name in on_demand.split() else full
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in names])


def assert_optimal(sol, best, y=1.0):
    assert sol.converged
    assert float(sol.objective) - best <= float(sol.gap) + 1e-9
    assert float(sol.objective) - best >= -1e-4 * abs(best)
    assert sol.violation <= 1e-4 * np.std(y) or not sol.violation


def targets(case):
    return case.y if isinstance(case.y, np.ndarray) else np.array([-1, 1])


@cases(
    "monotone convex bounded pairwise interval_means with_basis barrier",
    "multiclass survival slopes_and_values distance quantiles wall precision ranking",
)
def test_the_optimum_is_that_of_cvxpy(name, precision):
    case = CASES[name]()
    assert_optimal(sol := case.fit(), case.best(), targets(case))
    assert sol.status == rk.Status.CONVERGED


@slow
@pytest.mark.parametrize("seed", range(12))
def test_a_light_penalty_against_many_constraints(seed):
    """Steps are cut short here, and the multipliers must wait for a longer one."""
    (x, noise, _), grid, lam = line(seed=seed), np.linspace(-1, 1, 50, dtype="f"), 1e-5
    y, shape = np.sin(5 * x) + 0.3 * noise, [at_its_points(rk.constraints.Convex(grid))]
    sol = rk.fit(rk.RBF(SCALE), x, y, loss=absolute, penalty=lam, intercept=True, constraints=shape)
    norm2, f, bend = variables((x, 0), (grid, 2))
    best = solve(cp.sum(cp.abs(y - f - cp.Variable())) / len(x) + lam * norm2, [bend >= 0])
    assert_optimal(sol, best, y)
    assert sol.steps < 60


@cases("monotone")
def test_any_penalty(name):
    case = CASES[name]()
    norm = lambda norm2: cp.norm(cp.vec(norm2.args[0], "C"))
    assert_optimal(
        case.fit(penalty=lambda r: 0.02 * r), case.best(lambda norm2: 0.02 * norm(norm2)), targets(case)
    )


@cases(on_demand="monotone")
def test_optax(name):
    case = CASES[name]()
    assert_optimal(case.fit(solver=optax.adam(0.05)), case.best(), targets(case))


@cases(on_demand="monotone")
def test_streamed(name):
    case = CASES[name](n=128 if name != "ranking" else 60)
    assert_optimal(case.fit(memory=6e4 if name != "ranking" else 1e4), case.best(), targets(case))


@pytest.mark.parametrize("name", [pytest.param("monotone", marks=slow)])
def test_centres_restrict_f_to_their_span(name):
    case, (_, _, grid), centres = CASES[name](), line(), np.linspace(-1, 1, 6)
    sol, a, b = case.fit(centers=centres), cp.Variable(6), cp.Variable()
    loss = cp.sum(cp.abs(case.y - rbf_block(case.X, 0, centres, 0) @ a - b)) / len(case.y)
    norm2 = cp.quad_form(a, rbf_block(centres, 0, centres, 0))
    assert_optimal(sol, solve(loss + LAM * norm2, [rbf_block(grid, 1, centres, 0) @ a >= 0]), case.y)
    assert sol.status == rk.Status.RESTRICTED
    assert_allclose(
        sol(grid), rbf_block(grid, 0, centres, 0) @ np.asarray(sol.alpha) + sol.intercept, atol=1e-5
    )
    assert case.fit(centers=centres, init=sol).steps < sol.steps


@cases(on_demand="slopes_and_values")
def test_enough_centres_give_the_exact_optimum(name, float64):
    case = CASES[name]()
    sol = case.fit(centers=np.linspace(-1.5, 1.5, 21))
    assert sol.status == rk.Status.RESTRICTED
    assert_allclose(sol.objective, case.best(), rtol=1e-4)


def test_a_path_and_a_warm_start():
    case, lams = CASES["monotone"](), [1e-3, 1e-1, 1e-2]
    path = rk.path(rk.RBF(SCALE), case.X, case.y, penalties=lams, **case.options)
    for sol, lam in zip(path, lams, strict=True):
        assert_optimal(sol, case.best(lambda norm2, lam=lam: lam * norm2), case.y)
    assert case.fit(init=path[0]).steps <= 2


def test_the_model_is_the_one_that_was_certified():
    case, grid = CASES["monotone"](), line()[2]
    sol = case.fit()
    assert_allclose(
        np.abs(case.y - sol(case.X)).mean() + LAM * sol.function.norm() ** 2, sol.objective, rtol=1e-5
    )
    assert_allclose(max(-sol.function.gradient(grid).min(), 0), sol.violation, atol=2e-5)
    assert sol.alpha.shape == (len(case.X) + len(grid),) and sol.beta.shape == (0,)


def test_the_basis_has_the_coefficients_of_generalised_least_squares():
    x, noise, grid = line()
    y, B = 3 + 5 * x + np.sin(6 * x) + 0.1 * noise, np.vander(x.astype(float), 3, increasing=True)
    inverse = np.linalg.inv(rbf_block(x, 0, x, 0) + len(x) * 0.01 * np.eye(len(x)))
    beta = np.linalg.solve(B.T @ inverse @ B, B.T @ inverse @ y)
    expected = (
        rbf_block(grid, 0, x, 0) @ inverse @ (y - B @ beta) + np.vander(grid, 3, increasing=True) @ beta
    )
    fit = lambda **more: rk.fit(rk.RBF(SCALE), x, y, loss=squared, penalty=0.01, **more)
    apart, within = fit(basis=lambda x: [x, x**2], intercept=True), fit(basis=lambda x: [x, 1, x**2])
    assert_allclose(np.append(apart.intercept, apart.beta), beta, atol=1e-4)
    assert_allclose(within.beta[np.array([1, 0, 2])], beta, atol=1e-4)
    for sol in (apart, within):
        assert_allclose(sol(grid), expected, atol=1e-4)
        assert_allclose(sol.at(grid[3]), expected[3], atol=1e-4)
    assert within.intercept == 0 and apart.violation == 0


def test_a_basis_whose_terms_cancel_counts_that_in_the_gap():
    year, noise = np.arange(1980.0, 2020), line()[1]
    y, centred = 0.01 * (year - 2000) ** 2 + 0.1 * noise, year - 2000
    fit = lambda x: fit_quietly(
        rk.RBF(2), x, y, loss=squared, penalty=1.0, basis=lambda x: [x, x**2], intercept=True
    )
    sol, best = fit(year), fit(centred)
    assert np.mean((y - sol(year)) ** 2) + sol.norm**2 - best.objective <= sol.gap


@pytest.mark.parametrize("memory", [None, pytest.param(2e5, marks=slow)], ids=["stored", "streamed"])
def test_values_and_gradients_match_the_closed_form(memory, float64):
    rng, n, lam = np.random.default_rng(0), 40, 1e-5
    X, Z, scale = rng.normal(size=(n, 3)), rng.normal(size=(7, 3)), np.array([1.0, 1.5, 2.0])
    y = np.column_stack([np.sin(X).sum(1), np.cos(X)])

    def blocks(A, B):
        """Between the value and gradient at each of A and those at each of B."""
        u = (A[:, None] - B[None]) / scale**2
        K = np.ones((len(A), len(B), 4, 4))
        K[..., 0, 1:] = u
        K[..., 1:, 0] = -u
        K[..., 1:, 1:] = np.diag(scale**-2) - u[..., None] * u[..., None, :]
        K *= np.exp(-np.sum((u * scale) ** 2, 2) / 2)[..., None, None]
        return K.transpose(0, 2, 1, 3).reshape(4 * len(A), -1)

    alpha = np.linalg.solve(blocks(X, X) + n * lam * np.eye(4 * n), y.ravel())
    both = lambda f, x: jnp.append(f(x), jax.grad(f)(x))
    sol = rk.fit(rk.RBF(scale), X, y, loss=squared, observe=both, penalty=lam, memory=memory, tol=1e-15)
    expected = (blocks(Z, X) @ alpha).reshape(-1, 4)
    assert_allclose(sol(Z), expected[:, 0], atol=1e-6)
    assert_allclose(sol.function.gradient(Z), expected[:, 1:], atol=1e-6)
    assert_allclose(sol.function.norm() ** 2, alpha @ blocks(X, X) @ alpha, rtol=1e-6)
    assert_allclose(sol.alpha, alpha, atol=1e-6 * np.abs(alpha).max())


def unit_square(inner, boundary):
    t = np.arange(boundary // 4) / (boundary // 4)
    sides = [np.stack(side, 1) for side in ((t, 0 * t), (1 + 0 * t, t), (1 - t, 1 + 0 * t), (0 * t, 1 - t))]
    rng = np.random.default_rng(0)
    return rng.uniform(size=(inner, 2)), np.concatenate(sides), rng.uniform(size=(2000, 2))


laplacian, wave = (lambda f, x: jnp.trace(jax.hessian(f)(x))), lambda X, k: np.sin(k * np.pi * X).prod(1)


@slow
def test_poissons_equation(float64):
    X, edge, Z = unit_square(400, 80)
    options = {
        "loss": squared,
        "penalty": 1e-8,
        "terms": [rk.Term(edge, np.zeros(80), loss=squared, scale=1e4)],
    }
    sol = rk.fit(rk.RBF(0.2), X, 2 * np.pi**2 * wave(X, 1), observe=lambda f, x: -laplacian(f, x), **options)
    assert np.sqrt(np.mean((sol(Z) - wave(Z, 1)) ** 2)) <= 1e-5


@slow
@pytest.mark.parametrize(
    ("n", "m", "k", "scale"), [(100, 40, 1, 0.5), pytest.param(900, 124, 4, 0.2, marks=full)]
)
def test_a_nonlinear_equation(n, m, k, scale, float64):
    (X, edge, Z), u = unit_square(n, m), lambda X: wave(X, 1) + 2 * wave(X, k)
    source = 2 * np.pi**2 * wave(X, 1) + 4 * (k * np.pi) ** 2 * wave(X, k) + u(X) ** 3
    options = {"penalty": 1e-8, "terms": [rk.Term(edge, np.zeros(m), loss=squared, scale=1e4)]}
    loss, observe = (lambda y, v: (v[0] ** 3 - v[1] - y) ** 2), lambda f, x: [f(x), laplacian(f, x)]
    sol = rk.fit(rk.RBF(scale), X, source, loss=loss, observe=observe, **options)
    assert sol.status == rk.Status.STATIONARY
    assert np.sqrt(np.mean((sol(Z) - u(Z)) ** 2)) <= 1e-4


@slow
@pytest.mark.parametrize(
    "own",
    [{"intercept": [False, True]}, {"basis": [None, lambda x: 1]}],
    ids=["intercept", "basis"],
)
def test_the_one_class_svm_has_its_own_parameter(own, precision):
    from sklearn.svm import OneClassSVM

    x, loss, best = one_class()
    sol = rk.fit([rk.RBF(SCALE), rk.Constant(0)], x, x, loss=loss, penalty=0.5, **own)
    assert_optimal(sol, best(lambda norm2: LAM * norm2))
    theirs = OneClassSVM(gamma=0.5 / SCALE**2, nu=0.1, tol=1e-9).fit(x[:, None])
    assert_allclose(
        sol(x) @ np.array([1, -1]), theirs.decision_function(x[:, None]) / (0.1 * len(x)), atol=2e-3
    )


@slow
def test_a_kink_that_the_probes_miss_is_found_by_the_fit(precision):
    case, A = CASES["distance"](), np.array([[1, 0.3], [-0.2, 1]])
    norm2, f = variables((case.X, 0), outputs=(2,))
    best = solve(cp.sum(cp.norm(case.y - f @ A, 2, 1)) / len(case.X) + LAM * norm2)
    assert_optimal(case.fit(loss=lambda y, f: jnp.linalg.norm(y - f @ A)), best)


def test_constraints_that_no_function_meets():
    case, grid = CASES["bounded"](), line()[2]
    upside_down = rk.Constraint(
        np.tile(grid[:8], 2), low=[1] * 8 + [-np.inf] * 8, high=[np.inf] * 8 + [0] * 8
    )
    with pytest.warns(rk.ConvergenceWarning, match="meets the constraints.*missed by"):
        sol = case.fit(constraints=[upside_down])
    assert sol.status == rk.Status.INFEASIBLE and not sol.converged and sol.violation >= 0.5
    with pytest.warns(rk.ConvergenceWarning, match="meets the constraints"):
        assert case.fit(intercept=False, penalty=rk.penalties.Ball(0.1)).status == rk.Status.INFEASIBLE


def test_a_constraint_holds_against_a_heavy_penalty():
    case = CASES["bounded"]()
    sol = case.fit(intercept=False, penalty=1e3)
    norm2, f, g = variables((case.X, 0), (line()[2], 0))
    assert_optimal(sol, solve(cp.sum(cp.abs(case.y - f)) / 40 + 1e3 * norm2, [g >= 0.5, g <= 1.25]), case.y)


@slow
def test_tables_are_matched_by_name_everywhere():
    x, noise, grid = line()
    X, G = pd.DataFrame({"a": noise, "b": x}), pd.DataFrame({"b": grid, "a": 0 * grid + 0.5})
    kernel, y = rk.RBF(1.0).on("a") * rk.RBF(SCALE).on("b"), x + 0.5 * np.sin(6 * x) + noise
    options = {"loss": squared, "penalty": 1e-2}
    named = rk.fit(
        kernel, X, y, constraints=[rk.constraints.Increasing(G, "b")], basis=lambda x: x["a"], **options
    )
    rising = rk.constraints.Increasing(G.to_numpy()[:, ::-1], 1)
    plain = rk.fit(
        rk.RBF([1.0, SCALE]), X.to_numpy(), y, constraints=[rising], basis=lambda x: x[0], **options
    )
    assert_allclose(named(G), plain(G.to_numpy()[:, ::-1]), atol=1e-3)


@slow
def test_pairs_of_strings():
    rng = np.random.default_rng(0)
    pairs = [["".join(rng.choice(list("acgt"), 8)) for _ in range(2)] for _ in range(20)]
    y = np.array([1 if a.count("a") > b.count("a") else -1 for a, b in pairs])
    K, D = np.asarray(rk.gram(rk.KmerSpectrum(2), sum(pairs, [])), float), np.kron(np.eye(20), [1, -1])  # noqa: RUF017
    sol = rk.fit(
        rk.KmerSpectrum(2),
        pairs,
        y,
        loss=rk.losses.Hinge(),
        observe=lambda f, p: f(p[0]) - f(p[1]),
        penalty=0.1,
    )
    assert_optimal(sol, optimum(D @ K @ D.T, lambda f: cp.pos(1 - cp.multiply(y, f)), 0.1))


@cases(on_demand="monotone")
def test_under_jit_with_everything_traced(name):
    case = CASES[name]()
    found = jit(lambda scale, X, y: case._replace(X=X, y=y).fit(scale))(SCALE, case.X, case.y)
    assert_optimal(found, case.best(), targets(case))


@slow
def test_under_vmap():
    case = CASES["monotone"]()
    found = jit(jax.vmap(lambda lam: case.fit(penalty=lam)))(jnp.array([1e-3, 1e-1]))
    assert found.converged.all() and found.violation.shape == (2,) and found.beta.shape == (2, 0)
    assert_allclose(
        found.objective, [case.best(lambda n, lam=lam: lam * n) for lam in (1e-3, 1e-1)], rtol=1e-4
    )


X, Y, GRID = line()
PAIRS = np.stack([X, X[::-1]], 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"observe": lambda f, x: f(x) ** 2}, ValueError, "observe is not linear in f, in row 0"),
        ({"observe": lambda f, x: f(x) + 1e-2}, ValueError, "not linear.*constant belongs in y"),
        ({"observe": lambda f, x: jnp.maximum(f(x), 0)}, ValueError, "not linear"),
        ({"observe": lambda f, x: f(f(x))}, ValueError, "not linear"),
        ({"observe": lambda f, x: x}, ValueError, "observe does not depend on f"),
        ({"observe": lambda f, x: f(x) * jnp.log(x)}, ValueError, "observe gives nan or inf in row 1"),
        ({"observe": lambda f, x: f(x) if x > 0 else 0}, TypeError, "observe uses Python"),
        ({"observe": lambda f, x: f(x) + f(jnp.stack([x, x]))}, ValueError, "f takes one point"),
        ({"observe": lambda f, x: f(x) * jnp.eye(2)}, ValueError, r"shape \(2, 2\).*ravel"),
        ({"observe": "slope"}, TypeError, "observe is 'slope'"),
        (
            {"constraints": [rk.Constraint(GRID, low=GRID, high=0.5)]},
            ValueError,
            r"In constraints\[0\], low is above high in row 12",
        ),
        ({"constraints": [rk.Constraint(GRID)]}, ValueError, "both None"),
        ({"constraints": [rk.Constraint(GRID, low=[0, 1])]}, ValueError, r"low has shape \(2,\)"),
        ({"constraints": [rk.Constraint(GRID, high=np.nan)]}, ValueError, "high has nan in row 0"),
        (
            {"constraints": [rk.constraints.Increasing(GRID, 1)]},
            IndexError,
            "column is 1, but each point has 1",
        ),
        ({"constraints": [rk.constraints.Ordered(GRID)]}, ValueError, "only one. Pass outputs"),
        (
            {"constraints": [rk.constraints.Between(PAIRS, 0, 1)]},
            ValueError,
            r"X of constraints\[0\] has shape",
        ),
        ({"constraints": [(GRID, 0, 1)]}, TypeError, r"constraints\[0\] is of type tuple"),
        (
            {"terms": [rk.Term(GRID, Y, loss=squared)]},
            ValueError,
            r"In terms\[0\], X has 16 rows, but y has 40",
        ),
        ({"terms": [rk.Term(X, Y, loss=squared, scale=-1)]}, ValueError, "scale is -1"),
        ({"basis": lambda x: [x, 2 * x]}, ValueError, "dependent columns.*entry 1"),
        ({"basis": lambda x: [x, 1], "intercept": True}, ValueError, "entry 1.*and the intercept"),
        (
            {"basis": lambda x: 1, "observe": lambda f, x: jax.grad(f)(x)},
            ValueError,
            "as the rows observe it, entry 0",
        ),
        ({"basis": jnp.log}, ValueError, "basis gives nan or inf in row 1"),
        ({"basis": np.ones((40, 2))}, TypeError, "Pass a function of one point"),
        ({"basis": [jnp.sin, jnp.cos]}, ValueError, "basis lists 2 entries"),
        ({"loss": lambda y, f: jnp.log(y) - jnp.log(f)}, ValueError, "row 0.*not finite at any other f"),
        ({"loss": rk.losses.Coupled(lambda y, f: (y - f) ** 2)}, ValueError, "one number for all the rows"),
        ({"loss": rk.losses.Coupled(squared), "weights": Y**2}, TypeError, "weights cannot apply"),
        ({"loss": rk.losses.Cox()}, ValueError, "no named fields"),
        (
            {"loss": rk.losses.Cox(), "y": {"time": X, "event": 1 + (Y > 0)}},
            ValueError,
            r"y\['event'\] has 2 in row",
        ),
        ({"loss": rk.losses.Cox(), "y": {"time": X, "event": 0 * Y}}, ValueError, "0 in every row"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        rk.fit(**({"kernel": rk.RBF(), "X": X, "y": Y, "loss": absolute, "penalty": 0.1} | options))
