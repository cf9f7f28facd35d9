import os

# After each factorisation OpenBLAS's idle threads spin, on the core that the other test process needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gc
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")

# The test processes share what they compile. Unless a folder is given, each run starts with an empty one.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE.name
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield np.float64
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test in both precisions."""
    return request.getfixturevalue("float64") if request.param == "float64" else np.float32


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.full)])
def precision(request):
    """For tests that are slow to compile: float32 always, and float64 with -m full."""
    if request.param == "float64":
        request.getfixturevalue("float64")


@pytest.fixture(params=["direct", pytest.param("iterative", marks=pytest.mark.slow)])
def steps_by(request, monkeypatch):
    """Runs a small test by the method for small problems, and by the one for large problems."""
    if request.param == "iterative":
        monkeypatch.setattr("jaxrkhs.operators.factors.Factors.is_small", lambda *_: False)


@pytest.fixture
def figures():
    """Draws without a display, and closes the figures afterwards."""
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def compilations():
    """The names of the functions that XLA compiles while the test runs."""
    names = []
    _RECORDERS.append(names)
    yield names
    _RECORDERS.pop()


_RECORDERS = []


def _record(event, duration, fun_name=None, **_):
    if event.endswith("backend_compile_duration") and _RECORDERS:
        _RECORDERS[-1].append(fun_name)


jax.monitoring.register_event_duration_secs_listener(_record)


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """JAX's caches hold millions of objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _free_compiled_code():
    """Each compiled function holds memory maps, and Linux allows a process about 65,000."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()
        gc.freeze()
