"""Work that is done in another way if a derivative is taken of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .aliases import PyTree, T
from .arrays import with_leaves
from .tracing import frozen, hoisted, is_eager, is_traced, split_traced


def told_if_differentiated(fn: Callable[..., T], *args: PyTree, closes: bool = False) -> T:
    """fn(whether it is differentiated in `args`, *args). Both answers must give results of the same form.

    Under jit a derivative can be asked of the program later, and `fn` is then traced again. Concrete
    arguments and results stay concrete, and an argument that is passed through gains no derivative. If `fn`
    `closes` over values that may be traced, they gain none either.
    """
    if not is_traced(args) or is_eager(frozen(args)):
        return fn(is_traced(args), *args)
    operands, arguments = split_traced(args)
    # From the first trace: the result without its traced leaves, and where each of those comes from.
    forms: list[tuple[Callable[[Sequence[Any]], T], list[int], list[int | None]]] = []

    def flat(differentiated: bool, *values: Array) -> list[Array]:
        leaves = jax.tree.leaves(result := fn(differentiated, *arguments(values)))
        if not forms:
            traced, places = [i for i, v in enumerate(leaves) if is_traced(v)], list(map(id, values))
            sources = [places.index(id(leaves[i])) if id(leaves[i]) in places else None for i in traced]
            forms.append((split_traced(result)[1], traced, sources))
        _, traced, sources = forms[0]
        return [leaves[i] for i, source in zip(traced, sources, strict=True) if source is None]

    plain: Callable[..., list[Array]] = partial(flat, False)
    other: Callable[..., list[Array]] = partial(flat, True)
    read: list[Array] = []
    if closes:  # Those values would be stale by the time of a later trace.
        first, read = hoisted(plain, *operands)
        second, more = hoisted(other, *operands) if read else (lambda _, *values: flat(True, *values), [])
        count, split = len(operands), len(operands) + len(read)
        plain = lambda *values: first(values[count:split], *values[:count])
        other = lambda *values: second(values[split:], *values[:count])
        read = frozen(read + more)

    def derivative(values: Sequence[Array], tangents: Sequence[Array]) -> Any:
        moving = [i for i, dot in enumerate(tangents) if not isinstance(dot, SymbolicZero)]
        own = lambda *moved: other(*with_leaves(values, moving, moved))
        return jax.jvp(own, [values[i] for i in moving], [tangents[i] for i in moving])

    either = jax.custom_jvp(plain)
    either.defjvp(derivative, symbolic_zeros=True)
    new = iter(either(*operands, *read))
    fill, _, sources = forms[0]
    return fill([next(new) if source is None else operands[source] for source in sources])
