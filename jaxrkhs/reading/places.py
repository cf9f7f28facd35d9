"""The places that a formula points to: where an inner value changes sign or peaks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..core import namespace
from .formula import COMPARISONS, number, varies
from .graph import Node, cone
from .values import ELEMENTWISE, Values, evaluate, filled

_SIDE = 1.0471 * 2.0 ** np.arange(-40, 41)
GRID = np.concatenate([-_SIDE[::-1], [0], _SIDE])
_POINTS, _ROUNDS = 17, 19  # Each round narrows a bracket eightfold.
_ELEMENTS = 4  # Of an array, that are watched.
_MOST = 8  # Places of one inner value on one line: those nearest to 0.
_STEPS = "floor", "ceil", "convert_element_type", "round", "rem"

Along = Callable[[np.ndarray, np.ndarray], Values]  # From lines' numbers and distances along them, to inputs.


def is_switch(node: Node, odd_powers: bool = True) -> bool:
    """Whether its formula changes at some value of its operands. An odd power changes its curvature at 0."""
    if node.op == "pow":
        return varies(node) and not ((p := number(node.operands[1])) > 0 and p % (1 + odd_powers) == 0)
    return varies(node) and node.op in (*COMPARISONS, *_STEPS, "abs", "max", "reduce_max", "log")


def is_curved(node: Node) -> bool:
    if node.op == "mul":
        return all(map(varies, node.operands))
    plain = node.op in ELEMENTWISE and node.op not in ("add", "neg", "copy", "custom", "select_n")
    return is_switch(node) or (plain and varies(node))


def _watched(node: Node, known: Values) -> list[Any]:
    """What passes through 0 where the node has its feature. Each has a row for each case."""
    u, v = (known[own] for own in (node.operands[0], node.operands[-1]))
    xp = namespace(u, v)
    if node.op == "reduce_max":
        top = xp.sort(filled(u, node.operands[0]).reshape(len(u), -1).astype(float))
        return [top[:, -1] - top[:, -2]]
    u, v = (own.reshape(*own.shape, *[1] * (max(u.ndim, v.ndim) - own.ndim)).astype(float) for own in (u, v))
    if node.op in _STEPS:
        return [xp.sin(np.pi * (u / v if node.op == "rem" else u + 0.5 * (node.op == "round")))]
    return [u - v] if node.op == "max" else [u, v] if node.op == "mul" else [u]


@np.errstate(all="ignore")
def find_places(
    nodes: Sequence[Node],
    along: Along,
    lines: int,
    grid: Any = GRID,
    peaks: bool = True,
    size: int | None = None,
) -> tuple[Any, Any]:
    """The line and the distance of up to `size` places. If traced, idle ones make up that number."""
    needed: list[Node] = []

    def watch(line: Any, t: Any) -> Any:
        given = along(line.repeat(t.shape[1]), t.ravel())
        needed[:] = needed or cone([u for node in nodes for u in node.operands], given)
        known = evaluate(needed, given)
        tables = [own.reshape(len(own), -1) for node in nodes for own in _watched(node, known)]
        xp, few = namespace(tables), [own[:, :: -(-own.shape[1] // _ELEMENTS) or 1] for own in tables]
        return xp.hstack([xp.broadcast_to(own, (t.size, own.shape[1])) for own in few]).reshape(*t.shape, -1)

    def narrow(_: Any, bracket: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        s = watch(line, t := xp.linspace(*bracket[:2], _POINTS, axis=1))[rows, :, which]
        change = (xp.sign(s[:, 1:]) != xp.sign(s[:, :1])).argmax(1)
        best = xp.where(crosses, change, xp.nan_to_num(sign[:, None] * abs(s), nan=np.inf).argmin(1))
        start, end = t[rows, xp.maximum(best - ~crosses, 0)], t[rows, xp.minimum(best + 1, _POINTS - 1)]
        return start, end, xp.where(crosses, end, t[rows, best])

    if not nodes:
        return np.zeros(0, int), np.zeros(0)
    xp = namespace(s := watch(np.arange(lines), np.tile(grid, (lines, 1))).transpose(0, 2, 1))
    (left, middle, right), clear = (abs(own) for own in (s[..., :-2], s[..., 1:-1], s[..., 2:])), 1 + 1e-9
    high = (middle > clear * xp.maximum(left, right)) & xp.isfinite(middle) & peaks
    crossing, crossed = (s[..., 1:-1] * xp.sign(own) < 0 for own in (s[..., 2:], s[..., :-2]))
    low = (clear * middle < xp.minimum(left, right)) & ~crossing & ~crossed
    chosen = (high | low | crossing)[..., near := np.argsort(np.abs(grid[1:-1]))]
    chosen &= xp.cumsum(chosen, -1) <= _MOST
    line, which, i = np.argwhere(chosen)[:size].T if xp is np else xp.nonzero(chosen, size=size)
    if not line.size:
        return line, np.zeros(0)
    i, rows, grid = xp.asarray(near)[i], np.arange(len(line)), xp.asarray(grid)
    sign, crosses = xp.where(high[line, which, i], -1, 1), crossing[line, which, i]
    bracket = grid[i + crosses], grid[i + 2], grid[i + 1]
    if xp is not np:
        return line, jax.lax.fori_loop(0, _ROUNDS, narrow, bracket)[2]
    for _ in range(_ROUNDS):
        bracket = narrow(_, bracket)
    found = np.array([line, np.where(np.abs(bracket[2]) < 1e-25, 0, bracket[2])])
    line, t = found[:, np.sort(np.unique(found, return_index=True, axis=1)[1])]
    return line.astype(int), t
