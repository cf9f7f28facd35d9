"""Captured functions that can be pickled.

JAX cannot pickle a traced program. So the pickle holds the function, which is traced again on loading, with
the numbers that it read the first time and a digest of what it did with them.
"""

import functools
import hashlib
import pickle
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal, Primitive

from .aliases import PyTree
from .arrays import in_precision, working_dtype
from .capture import Captured, Program, _is_leaf, _trace
from .checks import require_precision
from .errors import Refusal
from .jaxprs import Atom, content, form, literals, replace_literals
from .pickling import WITHOUT_CODE, ByValue, code_within, imported_packages, is_importable
from .tracing import is_traced

# Their functions keep their meanings from one version to the next.
_LIBRARIES = {"cloudpickle", "equinox", "jax", "jaxlib", "jaxrkhs", "numpy", "optax"}
_LIBRARIES |= {"_operator", "builtins", "collections", "copyreg", "functools", "math", "operator", "typing"}


class _Source(NamedTuple):
    fn: Callable[..., PyTree]
    dtype: np.dtype  # The working precision when it was traced.


class _Record(NamedTuple):
    source: _Source
    inputs: PyTree
    literals: list[np.ndarray]
    fixed: list[Any]  # The constants that the program keeps, with None for the others.
    digest: str


class _Retraceable(Program):
    reads: list[Array] | None = None  # Its float constants, if it was translated.

    def __init__(self, source: _Source | None, jaxpr: Jaxpr, *rest: PyTree) -> None:
        super().__init__(jaxpr, *rest)
        self._source, self._jaxpr = source, jaxpr

    def require_own(self, constants: list[Array]) -> None:
        if self.reads is not None:
            _require_read(constants, self.reads, others=False)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._source is None:
            raise pickle.PicklingError(
                "This model's kernel or penalty read a variable that jit, vmap or grad was tracing, so it "
                f"cannot be pickled. Make that variable a parameter, as in rk.kernel(fn, c=c). {WITHOUT_CODE}"
            )
        numbers = [np.asarray(atom.val) for atom in literals(self._jaxpr)]
        record = _Record(self._source, self.inputs, numbers, self._fixed, _digest(self._jaxpr))
        if _retrace(record) is None:
            raise pickle.PicklingError(
                "This model's kernel or penalty no longer has the formula that it had in the fit, so it "
                "cannot be pickled. Put the variables that it reads back as they were, or fit again."
            )
        return _load, (ByValue(record),)


def capture_for_keeps(fn: Callable[..., PyTree], *examples: PyTree) -> Captured:
    """`capture`, for a function that stays in a model and so may be pickled."""
    jaxpr, constants, inputs, outputs = _trace(fn, examples)
    # A program outlives the trace, in the cache of jit, so it must not hold on to a traced variable.
    source = None if is_traced(constants) else _Source(snapshot(fn), working_dtype())
    program = _Retraceable(source, jaxpr, constants, inputs, outputs)
    return Captured(program, list(filter(_is_leaf, constants)))


def snapshot(fn: Any, copies: dict[Any, Any] | None = None) -> Any:
    """A copy of a function whose variables keep their present values, as when a loop moves on."""
    copies = {} if copies is None else copies
    if type(fn) is functools.partial:
        inner, *args = (snapshot(part, copies) for part in (fn.func, *fn.args))
        return functools.partial(inner, *args, **fn.keywords)
    if type(fn) is not types.FunctionType or is_importable(fn):
        return fn
    if fn not in copies:
        cells = tuple(types.CellType() for _ in fn.__closure__ or ())
        scope = {name: fn.__globals__.get(name) for name in ("__name__", "__package__")}
        copies[fn] = copy = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = fn.__kwdefaults__, dict(vars(fn))
        for name in fn.__globals__.keys() & {
            name for code in code_within(fn.__code__) for name in code.co_names
        }:
            scope[name] = snapshot(fn.__globals__[name], copies)
        for cell, original in zip(cells, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                cell.cell_contents = snapshot(original.cell_contents, copies)
    return copies[fn]


def _load(held: ByValue) -> Program:
    require_precision(held.value.source.dtype, "This pickle")
    return _retrace(held.value) or _translate(held.value)


def _trace_again(record: _Record) -> tuple[Any, list[Array], PyTree, PyTree]:
    with in_precision(record.source.dtype):
        return _trace(record.source.fn, record.inputs)


def _retrace(record: _Record) -> Program | None:
    """The recorded program, unless the function now differs from it in more than its numbers."""
    jaxpr, constants, *shapes = _trace_again(record)
    if _digest(jaxpr) != record.digest:
        return None
    numbers = iter(record.literals)

    def as_recorded(atom: Atom) -> Any:
        same = content(number := next(numbers)) == content(atom.val)
        return atom if same else Literal(number.astype(atom.aval.dtype)[()], atom.aval)

    constants = [new if old is None else old for new, old in zip(constants, record.fixed, strict=True)]
    return _Retraceable(record.source, replace_literals(jaxpr, as_recorded), constants, *shapes)


def _translate(record: _Record) -> Program:
    """The function in the operations of another JAX, or of another release of this package.

    Code that the pickle holds cannot have changed, so its formula is the same. But recorded numbers have no
    place in the new program, so the function must still read them all.
    """
    if own := imported_packages(record.source.fn) - _LIBRARIES:
        raise Refusal(
            "The kernel, basis or penalty in this pickle no longer has the formula that it had in the fit. "
            f"Load it with the same versions of JAX and of {', '.join(sorted(own))}. {WITHOUT_CODE}"
        )
    jaxpr, constants, *shapes = _trace_again(record)
    _require_read(record.literals, [atom.val for atom in literals(jaxpr)])
    _require_read([old for old in record.fixed if old is not None], constants)
    program = _Retraceable(record.source, jaxpr, constants, *shapes)
    program.reads = list(filter(_is_leaf, constants))
    return program


def _require_read(recorded: list[Any], found: list[Any], others: bool = True) -> None:
    """Raise unless the recorded numbers are all found, in their order, and `others` allows any more."""
    rest = map(content, found)
    if not all(content(old) in rest for old in recorded) or (len(found) > len(recorded) and not others):
        raise Refusal(
            "The kernel, basis or penalty in this pickle reads other numbers than it did in the fit. Load it "
            f"with the same versions of JAX and jaxrkhs, which can put them back. {WITHOUT_CODE}"
        )


def _digest(jaxpr: Jaxpr) -> str:
    """Of the program's form, without what differs between processes: addresses and places in the source."""

    def plain(part: object) -> Any:
        if isinstance(part, tuple):
            return tuple(map(plain, part))
        if isinstance(part, str | np.dtype | Primitive):
            return None if " at " in (text := str(part)) or text == "<unknown>" else text
        return part if isinstance(part, int | bytes) else None

    return hashlib.sha256(repr(plain(form(jaxpr, values=False))).encode()).hexdigest()
