"""Work that is done in another way if a derivative is taken of it."""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .aliases import PyTree, T
from .arrays import with_leaves
from .tracing import frozen, hoisted, is_eager, is_traced, split_traced

_Flat = Callable[..., list[Array]]


class Differentiated(enum.IntEnum):
    NO = 0
    LATER = 1  # As in grad(jit(f)). The work was traced already, and its result must have the same form.
    AT_ONCE = 2


def told_if_differentiated(fn: Callable[..., T], *args: PyTree, closes: bool = False) -> T:
    """fn(whether it is `Differentiated` in `args`, *args).

    Concrete arguments and results stay concrete, and an argument that is passed through gains no derivative.
    If `fn` `closes` over values that may be traced, they gain none either.
    """
    if not is_traced(args) or is_eager(frozen(args)):
        return fn(Differentiated.AT_ONCE if is_traced(args) else Differentiated.NO, *args)
    operands, arguments = split_traced(args)
    # From the first trace: the result without its traced leaves, and where each of those comes from.
    forms: list[tuple[Callable[[Sequence[Any]], T], list[int], list[int | None]]] = []

    def flat(told: Differentiated, *values: Array) -> list[Array]:
        leaves = jax.tree.leaves(result := fn(told, *arguments(values)))
        if not forms:
            traced, places = [i for i, v in enumerate(leaves) if is_traced(v)], list(map(id, values))
            sources = [places.index(id(leaves[i])) if id(leaves[i]) in places else None for i in traced]
            forms.append((split_traced(result)[1], traced, sources))
        _, traced, sources = forms[0]
        return [leaves[i] for i, source in zip(traced, sources, strict=True) if source is None]

    if not _is_differentiated(operands):
        new = _either(partial(flat, Differentiated.NO), partial(flat, Differentiated.LATER), operands, closes)
    elif closes:
        program, read = hoisted(partial(flat, Differentiated.AT_ONCE), *operands)
        new = program(frozen(read), *operands)
    else:
        return fn(Differentiated.AT_ONCE, *args)
    fill, _, sources = forms[0]
    found = iter(new)
    return fill([next(found) if source is None else operands[source] for source in sources])


def _is_differentiated(operands: list[Array]) -> bool:
    """Whether a derivative in any of them is being taken now."""
    asked: list[bool] = []
    probe = jax.custom_jvp(lambda *_: ())

    @partial(probe.defjvp, symbolic_zeros=True)
    def rule(_: Any, tangents: Sequence[Array]) -> Any:
        asked.extend(not isinstance(dot, SymbolicZero) for dot in tangents)
        return (), ()

    probe(*operands)
    return any(asked)


def _either(plain: _Flat, other: _Flat, operands: list[Array], closes: bool) -> list[Array]:
    """plain(*operands), for which `other` stands in any derivative."""
    read: list[Array] = []
    if closes:  # Those values would be stale by the time of a later trace.
        first, read = hoisted(plain, *operands)
        count, split, later = len(operands), len(operands) + len(read), other
        second, more = hoisted(other, *operands) if read else (lambda _, *values: later(*values), [])
        plain = lambda *values: first(values[count:split], *values[:count])
        other = lambda *values: second(values[split:], *values[:count])
        read = frozen(read + more)

    def derivative(values: Sequence[Array], tangents: Sequence[Array]) -> Any:
        moving = [i for i, dot in enumerate(tangents) if not isinstance(dot, SymbolicZero)]
        own = lambda *moved: other(*with_leaves(values, moving, moved))
        return jax.jvp(own, [values[i] for i in moving], [tangents[i] for i in moving])

    either = jax.custom_jvp(plain)
    either.defjvp(derivative, symbolic_zeros=True)
    return either(*operands, *read)
