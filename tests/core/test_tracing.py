"""The same code gives the same result on concrete and on traced values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrkhs.core import tracing


@pytest.mark.parametrize("run", [lambda fn: fn, jax.jit])
def test_loops_and_branches_agree_with_python(run):
    def collatz(n):
        step = lambda n: tracing.choose(n % 2 == 0, n // 2, 3 * n + 1)
        return tracing.while_loop(lambda s: s[0] > 1, lambda s: (step(s[0]), s[1] + 1), (n, 0))[1]

    assert run(collatz)(np.int32(27)) == 111


def test_a_fault_is_raised_if_concrete_and_nan_if_traced():
    def root(x):
        if tracing.surely(x < 0):
            raise ValueError("negative")
        return tracing.poisoned(jnp.sqrt(jnp.abs(x)), x < 0)

    with pytest.raises(ValueError, match="negative"):
        root(-4.0)
    assert root(4.0) == jax.jit(root)(4.0) == 2 and np.isnan(jax.jit(root)(-4.0))


def test_a_check_is_skipped_only_for_traced_arguments():
    seen, check = [], tracing.if_concrete(lambda x: float(x["a"]))
    probe = lambda x: [check({"a": x}), check(x={"a": x}), check({"a": 2}), tracing.is_eager(2)]
    jax.jit(lambda x: seen.extend(probe(x)))(1.0)
    assert seen == [None, None, 2, False] and tracing.is_eager(2)
