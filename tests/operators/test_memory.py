"""What is too large is refused from its shape, and each plan is for the memory that it will use."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.api.placement import budget_for
from jaxrkhs.core import devices, memory
from jaxrkhs.operators.budget import plan_memory
from jaxrkhs.sklearn import KernelClassifier, KernelFeatures, KernelRegressor
from tests.helpers import squared

K, OPTIONS, FEW = rk.RBF, {"loss": squared, "penalty": 1e-3}, np.zeros((3, 1))
T4 = 11_800_000_000


@pytest.fixture(autouse=True)
def _host(monkeypatch):
    monkeypatch.setattr(memory, "_machine_bytes", lambda: 23e9)
    monkeypatch.setattr(memory, "_read", lambda *_: None)


class Gpu(SimpleNamespace):
    platform, stats = "gpu", None

    def memory_stats(self):
        return self.stats


@pytest.fixture
def use(monkeypatch):
    """Makes a stand-in the first device."""
    real = jax.local_devices

    def use(device):
        monkeypatch.setattr(jax, "local_devices", lambda backend=None: real() if backend else [device])
        monkeypatch.setattr(jax, "live_arrays", lambda platform: [])

    return use


@pytest.mark.parametrize(
    ("n", "call"),
    [
        (10**8, lambda X, y: rk.fit(K(), X, y, centers=10, **OPTIONS)),
        (10**8, lambda X, y: rk.fit(K(), {"a": X}, y, centers=FEW, memory=2e10, **OPTIONS)),
        (10**7, lambda X, y: rk.fit(K(), X, y, centers=10, outputs=50, **OPTIONS)),
        (10**6, lambda X, y: rk.fit(K(), X, y, centers=10**5, **OPTIONS)),
        (10**10, lambda X, y: rk.path(K(), (X, X), y, loss=squared, penalties=[1])),
        (10**8, lambda X, y: rk.tune(K(), X, y, subset=100, centers=10, **OPTIONS)),
        (10**9, lambda X, y: rk.objective(K(), X, y, np.ones(3), centers=FEW, **OPTIONS)),
        (10**6, lambda X, y: rk.gram(K(), X)),
        (10**9, lambda X, y: rk.distance(K(), FEW, X)),
        (10**10, lambda X, y: rk.gram_diag(K(), X)),
        (10**10, lambda X, y: rk.gram_diag(K(), range(len(X)))),
        (10**10, lambda X, y: rk.gram_matvec(K(), X, None, y)),
        (10**10, lambda X, y: rk.Function(K(), FEW, np.ones(3))(X)),
        (10**10, lambda X, y: rk.mmd(K(), FEW, X)),
        (10**10, lambda X, y: rk.check_kernel(K(), X)),
        (10**8, lambda X, y: rk.mercer(K(), rk.measures.Empirical(X), 5)),
        (10**6, lambda X, y: rk.interpolate(K(), X, y)),
        (10**8, lambda X, y: KernelRegressor(centers=10).fit(X, y)),
        (10**8, lambda X, y: KernelClassifier(centers=10).fit(X, y)),
        (10**10, lambda X, y: KernelFeatures(centers=10).fit(X)),
    ],
)
def test_what_is_too_large_is_refused_before_the_data_are_read(n, call, dtype):
    # A pass over these would end in an error about NaN.
    X = np.broadcast_to(dtype("nan"), (n, 1))
    with pytest.raises(rk.TooLargeError, match=r"23\.0 GB of memory is free"):
        call(X, X[:, 0])


def test_the_default_budget_leaves_room_for_the_solvers_vectors(dtype):
    for n, outputs in ((9 * 10**6, 1), (10**5, 40)):
        budget = budget_for(K(), np.broadcast_to(0.0, (n, 1)), outputs, 10, None, None)
        assert budget + n * outputs * (256 + 8 * (outputs - 1)) * dtype().itemsize <= 23e9


def test_a_stored_matrix_on_a_gpu_leaves_room_for_the_autotuners_copy(use, dtype):
    size, sizes = dtype().itemsize, range(2000, 60_000, 1000)
    largest = lambda: max(n for n in sizes if plan_memory(n, 0, 1, 0.8 * T4, None)[0])
    assert 2 * size * largest() ** 2 > T4
    use(Gpu(stats={"bytes_limit": T4, "bytes_in_use": 0}))
    assert size * largest() ** 2 > T4 / 4
    for n in sizes:
        store, rank = plan_memory(n, 0, 1, None, None)
        assert size * (2 * store * n * n + 4 * rank * n) <= 0.8 * T4


def test_a_gpu_without_statistics_is_not_planned_against_the_host(use):
    use(Gpu(device_memory_bytes_limit=4e9))
    assert budget_for(K(), FEW, None, None, None, None) == pytest.approx(0.8 * 4e9)
    use(Gpu())  # Its size is unknown, so the plan is modest, and only the absurd is refused.
    assert budget_for(K(), FEW, None, None, None, None) < 7e9
    memory.require_room("It takes", "", device=4e10)
    with pytest.raises(rk.TooLargeError):
        memory.require_room("It takes", "", device=1e12)


def test_each_allocation_is_checked_against_its_own_memory(use):
    cpu = devices.default_device()
    use(Gpu(stats={"bytes_limit": 8e10, "bytes_in_use": 7.9e10}))
    memory.require_room("It takes", "", host=2e10, device=9e8)
    with pytest.raises(rk.TooLargeError, match=r"2\.0 GB, and 1\.0 GB of memory"):
        memory.require_room("It takes", "", device=2e9)
    with pytest.raises(rk.TooLargeError, match=r"23\.0 GB of the host's memory"):
        memory.require_room("It takes", "", host=3e10)
    for chosen in (cpu, "cpu"):
        with jax.default_device(chosen):
            assert memory.available_bytes() == 23e9
