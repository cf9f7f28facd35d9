"""`jax.jit` with options that suit this package on a CPU. No global setting changes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from .arrays import is_traced

Function = Callable[..., Any]

# XLA stops at 256 bits unless asked. With AVX-512, K·v is 1.5 times as fast.
_WIDE = ("xla_cpu_prefer_vector_width", 512)
# Where the older code generator still exists, it compiles in half the time, but builds K more slowly.
_BRIEF = ("xla_cpu_use_fusion_emitters", False)


def jit(fn: Function) -> Function:
    """Compile `fn`. Its keyword-only arguments are static."""
    return _jit(fn, _WIDE)


def jit_briefly(fn: Function) -> Function:
    """Like `jit`, for work on vectors, where compiling takes longer than running."""
    return _jit(fn, _WIDE, _BRIEF)


def _jit(fn: Function, *options: tuple[str, Any]) -> Function:
    static = tuple(p.name for p in inspect.signature(fn).parameters.values() if p.kind == p.KEYWORD_ONLY)
    plain = jax.jit(fn, static_argnames=static)

    @functools.cache
    def tuned() -> Function:
        return jax.jit(fn, static_argnames=static, compiler_options=dict(filter(_is_supported, options)))

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost jit may have options.
        use_plain = jax.default_backend() != "cpu" or is_traced(args) or is_staging()
        return (plain if use_plain else tuned())(*args, **kwargs)

    return call


@jax.jit
def _nothing() -> int:
    return 0


def is_staging() -> bool:
    """Whether the caller is being traced by jit, scan or the like."""
    return is_traced(_nothing())


@functools.cache
def _is_supported(option: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options=dict([option])).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
