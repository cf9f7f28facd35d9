"""`jax.jit` that spends on a CPU only as much on compiling as the work repays. No global setting changes.

The effort depends on the shapes of the arguments alone, so equal calls give equal digits.
"""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax import Array

from .aliases import PyTree
from .arrays import in_precision, is_placed, working_dtype
from .division import constrained, current_division, release, scatter
from .store import Store
from .tracing import is_eager

_Function = Callable[..., Any]
_Options = tuple[tuple[str, Any], ...]

# XLA stops at 256 bits unless asked. With AVX-512, K·v is 1.5 times as fast.
# It also compiles a program in 32 parts, which is a fifth more work than one part for each core.
_PARTS = "xla_cpu_parallel_codegen_split_count"
_FULL: _Options = ("xla_cpu_prefer_vector_width", 512), (_PARTS, min(os.cpu_count() or 1, 32))
# Where the older code generator still exists, it compiles in half the time, but builds K more slowly.
_BRIEF: _Options = (*_FULL, ("xla_cpu_use_fusion_emitters", False))
# Without LLVM's optimiser that takes a quarter again, and each entry of an array costs ten times as much.
_UNOPTIMISED: _Options = *_BRIEF, ("xla_backend_optimization_level", 0), (_PARTS, 1)

# Lengths up to which the cost of a call from Python hides the slower code: in a loop, and in a single pass.
_SHORT_LOOP, _SHORT_PASS = 64, 1024
# A matrix this small is built in about a millisecond by either code generator.
_SMALL_MATRIX = 512
# Compiling side by side takes about 100 MB more, which a longer problem may need and barely gains from.
_REHEARSED = 8192

_REHEARSING = ContextVar("rehearsing", default=False)
_COMPILERS = futures.ThreadPoolExecutor(4, "jaxrkhs-compile")


def jit(fn: _Function) -> _Function:
    """Compile work on matrices. The keyword-only arguments of `fn` are static."""
    return _jit(fn, lambda n: _UNOPTIMISED if n <= _SHORT_LOOP else _BRIEF if n <= _SMALL_MATRIX else _FULL)


def jit_briefly(fn: _Function) -> _Function:
    """Like `jit`, for loops over vectors, where compiling takes longer than running."""
    return _jit(fn, lambda n: _UNOPTIMISED if n <= _SHORT_LOOP else _BRIEF)


def jit_pass(fn: _Function) -> _Function:
    """Like `jit`, for a single pass over vectors."""
    return _jit(fn, lambda n: _UNOPTIMISED if n <= _SHORT_PASS else _BRIEF)


def _jit(fn: _Function, effort: Callable[[int], _Options]) -> _Function:
    """`effort` gives the options for the longest axis among the arguments."""
    static, store = _keywords(fn), Store(constrained(fn))
    plain = store.jit(static_argnames=static)

    @functools.cache
    def tuned(options: _Options) -> _Function:
        return store.jit(static_argnames=static, compiler_options=dict(filter(_is_supported, options)))

    def suited(leaves: list[object]) -> Any:
        return tuned(effort(_longest(leaves))) if jax.default_backend() == "cpu" else plain

    started: list[futures.Future[Any]] = []

    @functools.wraps(fn)
    def call(*args: PyTree, **kwargs: PyTree) -> Any:
        leaves = jax.tree.leaves(args)
        if _REHEARSING.get():
            with _rehearsing(False):
                lowered = suited(leaves).lower(*jax.tree.map(_abstract, args), **kwargs)
                with suppress(RuntimeError):  # Once the main thread has ended, no pool takes work.
                    started.append(_COMPILERS.submit(_compile, lowered, working_dtype()))
                return plain(*args, **kwargs)
        # Only the outermost jit may have options.
        if not is_eager(leaves):
            return plain(*args, **kwargs)
        if started:
            futures.wait(started[:])
            started.clear()
        return release(suited(leaves)(*scatter(args), **kwargs))

    call.lower = lambda *args: suited(jax.tree.leaves(args)).lower(*args)  # type: ignore[attr-defined]
    return call


def _compile(lowered: Any, dtype: np.dtype) -> None:
    with in_precision(dtype):  # It is a setting of each thread, and a part of the key in JAX's cache.
        lowered.compile()


def scratch_bytes(jitted: Any, *args: PyTree) -> float:
    """What jitted(*args) needs beyond its arguments and results. This compiles it for the call."""
    return getattr(jitted.lower(*args).compile().memory_analysis(), "temp_size_in_bytes", float("inf"))


def rehearsal(fn: _Function) -> _Function:
    """A function that starts to compile, side by side, all that fn(*args) would call. It computes nothing.

    `fn` is traced once for each set of shapes. The real calls find their programs in JAX's own cache.
    """

    def rehearse(*args: PyTree, **kwargs: PyTree) -> None:
        with _rehearsing(True):
            fn(*args, **kwargs)

    traced = Store(rehearse).jit(static_argnames=_keywords(fn))

    def start(*args: PyTree, **kwargs: PyTree) -> None:
        leaves, unjitted = jax.tree.leaves(args), jax.config.jax_disable_jit  # type: ignore[attr-defined]
        usual = is_eager(leaves) and not (unjitted or current_division() or any(map(is_placed, leaves)))
        if usual and _longest(leaves) <= _REHEARSED:
            traced.trace(*args, **kwargs)

    return start


def _longest(leaves: list[object]) -> int:
    return max(itertools.chain([1], *{getattr(leaf, "shape", ()) for leaf in leaves}))


def _keywords(fn: _Function) -> tuple[str, ...]:
    return tuple(p.name for p in inspect.signature(fn).parameters.values() if p.kind == p.KEYWORD_ONLY)


@contextmanager
def _rehearsing(flag: bool) -> Iterator[None]:
    token = _REHEARSING.set(flag)
    try:
        yield
    finally:
        _REHEARSING.reset(token)


def _abstract(leaf: Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


@functools.cache
def _is_supported(option: tuple[str, object]) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options=dict([option])).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
