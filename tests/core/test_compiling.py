"""What compiles again and what does not; and that shared code never gives another function's fit."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import jaxrkhs as rk
from jaxrkhs.core import compiling, store
from jaxrkhs.core.capture import capture, with_numbers_as_data
from jaxrkhs.core.threads import few_threads
from jaxrkhs.kernels import prepare
from jaxrkhs.operators.ondisk import open_points
from tests.helpers import N, fit_quietly, pinball, rbf, sample, squared

X, y, _ = sample()
NUMBER = jax.ShapeDtypeStruct((), np.float32)


def fit(**options):
    return rk.fit(rk.RBF(), X, y, **({"loss": pinball, "penalty": 1e-3} | options))


def ridge(lam):
    return rbf(X) @ np.linalg.solve(rbf(X) + N * lam * np.eye(N), y)


@pytest.mark.quick
@pytest.mark.parametrize("solver", [lambda: None, lambda: optax.adam(0.05), optax.lbfgs])
def test_a_second_fit_compiles_nothing(solver, compilations):
    rk.fit(rk.RBF(1.0), X, y, loss=rk.losses.Pinball(0.3), penalty=1e-3, solver=solver())(X)
    compilations.clear()
    Z, t, w = sample(seed=1)
    options = {"penalty": 0.02, "weights": w, "intercept": True, "solver": solver()}
    rk.fit(rk.RBF(0.4), Z, t, loss=rk.losses.Pinball(0.8), **options)(Z)
    assert compilations == []


def test_a_new_lambda_compiles_only_what_depends_on_it(compilations):
    fit()
    compilations.clear()
    fit(loss=lambda y, f: jnp.abs(jnp.cbrt(y) - f))
    assert 0 < len(compilations) <= 3


@pytest.mark.quick
@pytest.mark.smoke
def test_other_python_numbers_in_a_loss_compile_nothing(compilations):
    scaled = lambda c: fit(loss=lambda y, f: c * (y - f) ** 2, penalty=1e-2)(X)
    scaled(1.0)
    compilations.clear()
    for c in (0.5, 3, np.float64(0.25)):
        assert_allclose(scaled(c), ridge(1e-2 / c), atol=1e-3)
    assert compilations == []


@pytest.mark.quick
@pytest.mark.parametrize("listed", [False, True])
def test_a_loss_that_holds_both_arrays_and_numbers(listed, compilations):
    def shifted(shifts, c):
        loss = lambda y, f: c * (y + jnp.sum(shifts) - f) ** 2
        losses = [lambda f, target=target: loss(target, f) for target in y]
        return rk.fit(rk.RBF(), X, None if listed else y, loss=losses if listed else loss, penalty=1e-2)(X)

    shifted(np.float32([0, 1]), 1.0)
    compilations.clear()
    assert_allclose(shifted(np.float32([2, -2]), 0.5), ridge(2e-2), atol=1e-3)
    assert compilations == []


def test_a_new_penalty_compiles_only_what_depends_on_it(compilations):
    fit(loss=squared, penalty=rk.penalties.Norm(0.02))
    compilations.clear()
    assert fit(loss=squared, penalty=lambda r: 0.01 * jnp.expm1(r / 3)).converged
    assert set(compilations) == {
        f"jit({name})" for name in ("_apply", "_costs", "consider", "conclude", "add_origin")
    }


def sloped(c):
    """The value does not read c. Only the rule for the derivative does."""
    fn = jax.custom_jvp(lambda f: f)
    fn.defjvp(lambda primals, tangents: (primals[0], c * tangents[0]))
    return fn


FORMULAS = {
    "plain": lambda c: lambda f: jnp.maximum(c * f, 1) + c,
    "exponent": lambda c: lambda f: f**c,
    "branch": lambda c: lambda f: jax.lax.cond(f > c - 1, lambda: c * f, lambda: f * f),
    "loop": lambda c: lambda f: jax.lax.fori_loop(0, int(c), lambda i, v: v * c + i, f),
    "while": lambda c: lambda f: jax.lax.while_loop(lambda v: v < 10 * c, lambda v: 2 * v, f),
    "index": lambda c: lambda f: (f * jnp.arange(5.0))[int(c)],
    "table": lambda c: lambda f: f * jnp.sum(jnp.arange(5) < np.full(5, int(c))),
    "inner jit": lambda c: jax.jit(lambda f: c * f),
    "rule": sloped,
}


@pytest.mark.quick
@pytest.mark.parametrize("name", FORMULAS)
def test_a_changed_number_is_never_stale(name):
    call, at = jax.jit(lambda fn, f: fn(f)), jnp.float32(1.5)
    with_slope = lambda fn: lambda f: jax.jvp(fn, (f,), (jnp.ones_like(f),))
    for c in (2.0, 3.0, 2, 4):
        fn = FORMULAS[name](c)
        recorded = capture(with_slope(with_numbers_as_data(fn, NUMBER)), NUMBER)
        assert_allclose(call(recorded, at), with_slope(fn)(at), rtol=1e-6)


@pytest.mark.parametrize("kind", [float, jnp.float32, lambda rate: np.full((1, 1), rate)])
def test_a_changed_learning_rate_is_never_stale(kind):
    descent = optax.stateless(lambda gradient, _: -rate * gradient)
    options = {"loss": squared, "solver": descent, "max_steps": 20}
    rate = kind(0.0)
    assert fit_quietly(rk.RBF(), X, y, penalty=1e-2, **options).norm == 0
    rate = kind(0.5)
    assert_allclose(fit_quietly(rk.RBF(), X, y, penalty=1e-2, **options)(X), ridge(1e-2), atol=0.05)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The options are those of XLA's CPU compiler.")
def test_only_short_arrays_forgo_the_optimiser(monkeypatch, tmp_path, users_effort):
    asked, real = [], jax.jit

    def record(fn, compiler_options=None, **options):
        if inspect.unwrap(fn) is identity and compiler_options is not None:
            asked.append(compiler_options.get("xla_backend_optimization_level") == 0)
        return real(fn, compiler_options=compiler_options, **options)

    identity = lambda tree: 0
    monkeypatch.setattr(jax, "jit", record)
    file, (kernel, like) = np.memmap(tmp_path / "X", np.float32, "w+", shape=(5000, 2)), prepare(rk.RBF(), X)
    for tree in (np.zeros((N, 2)), (np.zeros(3), np.zeros((2, 5000))), open_points(kernel, file, like)):
        compiling.jit(identity)(tree)
    assert asked == [True, False, False]


@pytest.mark.quick
def test_what_is_compiled_ahead_is_not_compiled_again(compilations):
    unproved = lambda y, f: jnp.abs(y - f) + (y - f) * jnp.arctan(y - f)
    rk.fit(rk.RBF(), *sample(n=9)[:2], loss=unproved, penalty=0.1, memory=10**4)
    own = [name for name in compilations if name != "jit(<lambda>)"]
    assert len(own) == len(set(own)) and {"jit(search)", "jit(faults)", "jit(adapt)"} <= set(own)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU factorises with BLAS.")
def test_the_limit_on_threads_is_put_back():
    counts = lambda: [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
    fit()
    with threadpool_limits(2, "blas"):
        before = counts()
        with pytest.raises(KeyboardInterrupt), few_threads(N), few_threads(N):
            assert sum(counts()) < sum(before)
            raise KeyboardInterrupt
        fit()
        assert counts() == before


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.smoke
def test_a_rule_for_a_derivative_may_read_the_target(mode):
    def loss(y, f):
        fn = jax.custom_jvp(lambda f: (y - f) ** 2)
        fn.defjvp(lambda at, by: (fn(*at), 2 * (at[0] - y) * by[0]))
        backwards = jax.custom_gradient(lambda f: ((y - f) ** 2, lambda c: 2 * (f - y) * c))
        return fn(f) if mode == "forward" else backwards(f)

    assert_allclose(fit(loss=loss, penalty=1e-2)(X), ridge(1e-2), atol=1e-3)


@pytest.mark.quick
@pytest.mark.smoke
def test_numbers_beside_jaxs_own_rules_compile_nothing(compilations):
    smooth = lambda c: fit(loss=lambda y, f: jnp.logaddexp(c * (y - f), f - y) + jax.nn.relu(f - c))
    smooth(2.0)
    compilations.clear()
    assert smooth(3.0).converged and compilations == []


@pytest.mark.quick
@pytest.mark.smoke
def test_a_function_equals_itself_at_each_trace():
    gather = lambda x: x.at[jnp.arange(2)].get(mode="fill", fill_value=float("nan"))
    fn = lambda x: jax.lax.reduce(gather(x), 0.0, lambda a, b: a + b, (0,))
    assert capture(fn, X[0]).program == capture(fn, X[0]).program


def test_a_function_forgets_its_programs_once_it_has_too_many(monkeypatch, compilations):
    monkeypatch.setattr(store, "MOST_EACH", 3)
    double = compiling.jit_pass(lambda v: 2 * v)
    for sizes, compiled in (([1, 2, 3], 3), ([1, 2, 3], 0), ([4, 1], 1), ([1], 1)):
        compilations.clear()
        store.make_room()
        assert [double(np.ones(n, "f")).tolist() for n in sizes] == [[2] * n for n in sizes]
        assert len(compilations) == compiled
