import os

# After each factorisation OpenBLAS's idle threads spin, on the core that the other test process needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrkhs.core import compiling, store

jax.config.update("jax_numpy_rank_promotion", "raise")

# On a CPU the tests spend far longer compiling than computing. So what JAX compiles with its own options
# skips LLVM's optimiser, and the package's options name the defaults that they would otherwise have had.
if jax.__version_info__ < (0, 11):  # Later ones have no older code generator, and abort on this flag.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
if jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)
    _OPTIMISED = ("xla_backend_optimization_level", 3), ("xla_llvm_disable_expensive_passes", False)
    compiling._FULL += (*_OPTIMISED, ("xla_cpu_use_fusion_emitters", True))
    compiling._BRIEF += _OPTIMISED
_SHORT_LOOP, compiling._SHORT_LOOP = compiling._SHORT_LOOP, 128
# The tests come back to hundreds of losses, and count the memory maps themselves.
store.MOST_EACH = store.MOST = 10**9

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
def users_effort(monkeypatch):
    """Loops over 65 to 128 rows are optimised, as they are for users. Other tests do without."""
    monkeypatch.setattr(compiling, "_SHORT_LOOP", _SHORT_LOOP)


@pytest.fixture
def one_process(monkeypatch):
    """Benchmarks that start a process for each fit use this one, and what it has compiled."""
    for name in ("posterior", "tables"):
        monkeypatch.setattr(f"bench.{name}.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))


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


_RECORDERS = [_UNCOUNTED := []]  # The first has those since the memory maps were last counted.


def _record(event, duration, fun_name=None, **_):
    if event.endswith("backend_compile_duration"):
        for names in _RECORDERS:
            names.append(fun_name)


jax.monitoring.register_event_duration_secs_listener(_record)


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """JAX's caches hold millions of objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _free_compiled_code():
    """Each compiled function holds memory maps, and Linux allows a process about 65,000."""
    yield
    maps = Path("/proc/self/maps")
    if len(_UNCOUNTED) < 50 or not maps.exists():
        return
    _UNCOUNTED.clear()
    if maps.read_bytes().count(b"\n") > 52_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()
        gc.freeze()


_IN_CI = {}


def pytest_itemcollected(item):
    name = item.nodeid.partition("[")[0]
    _IN_CI[name] = _IN_CI.get(name) or not item.get_closest_marker("full")


@pytest.fixture
def only_full():
    """The collected tests of which every case is marked full."""
    return [name for name, runs in _IN_CI.items() if not runs]
