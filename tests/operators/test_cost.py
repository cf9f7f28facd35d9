"""The choice between storing K and streaming it."""

import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.kernels import prepare
from jaxrkhs.operators import design
from jaxrkhs.operators.cost import Demand, storing_pays


def pays(kernel, n, d, demand):
    return storing_pays(*prepare(kernel, np.zeros((n, d), np.float32)), demand)


def test_it_follows_the_number_of_products_and_the_cost_of_an_entry():
    assert not pays(rk.RBF(), 20_000, 8, Demand(5, 5))
    assert pays(rk.RBF(), 20_000, 8, Demand(200, 200))
    assert pays(rk.RBF(), 20_000, 300, Demand(5, 5))
    assert pays(rk.RBF(), 1000, 8, Demand(5, 5))
    assert pays(rk.RBF(), 15_000, 8, Demand(25, 25)) and not pays(rk.RBF(), 36_000, 8, Demand(25, 25))


def test_a_kernel_of_unknown_cost_is_stored():
    assert pays(lambda x, z: x @ z, 20_000, 1, Demand(5, 5))


def test_only_one_ridge_fit_is_foreseen(monkeypatch):
    class Asked(Exception):
        pass

    def build(self, key, memory, quadratic, demand, wide):
        raise Asked(demand)

    monkeypatch.setattr(design.Design, "build", build)
    for penalties, foreseen in (([1e-3], True), ([1e-3, 1e-2], False), ([rk.penalties.Ball(1.0)], False)):
        with pytest.raises(Asked) as caught:
            rk.path(rk.RBF(), np.arange(48.0), np.arange(48.0), loss=rk.losses.Squared(), penalties=penalties)
        assert (caught.value.args[0] is not None) == foreseen
