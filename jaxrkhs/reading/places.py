"""The places that a formula points to: where an inner value changes sign or peaks."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from ..core import PyTree, frozen, is_traced
from .formula import COMPARISONS, number, varies
from .graph import Node, cone
from .values import ELEMENTWISE, Values, evaluate, filled, to_host

_SIDE = 1.0471 * 2.0 ** np.arange(-40, 41)
GRID = np.concatenate([-_SIDE[::-1], [0], _SIDE])
_POINTS, _ROUNDS = 17, 19  # Each round narrows a bracket eightfold.
_ELEMENTS = 4  # Of an array, that are watched.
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


def _watched(node: Node, known: Values) -> list[np.ndarray]:
    """What passes through 0 where the node has its feature. Each has a row for each case."""
    u, v = (known[own] for own in (node.operands[0], node.operands[-1]))
    if node.op == "reduce_max":
        top = np.sort(filled(u, node.operands[0]).reshape(len(u), -1))
        return [top[:, -1] - top[:, -2]]
    u, v = (own.reshape(*own.shape, *[1] * (max(u.ndim, v.ndim) - own.ndim)).astype(float) for own in (u, v))
    if node.op in _STEPS:
        return [np.sin(np.pi * (u / v if node.op == "rem" else u + 0.5 * (node.op == "round")))]
    return [u - v] if node.op == "max" else [u, v] if node.op == "mul" else [u]


@np.errstate(all="ignore")
def find_places(
    nodes: Sequence[Node],
    along: Along,
    lines: int,
    grid: np.ndarray = GRID,
    peaks: bool = True,
    most: int = 8,
) -> tuple[np.ndarray, np.ndarray]:
    """The line and the distance of each place. On one line, an inner value gives the `most` nearest to 0."""
    needed: list[Node] = []

    def watch(line: np.ndarray, t: np.ndarray) -> np.ndarray:
        given = along(np.repeat(line, t.shape[1]), t.ravel())
        needed[:] = needed or cone([u for node in nodes for u in node.operands], given)
        known = evaluate(needed, given)
        tables = [own.reshape(len(own), -1) for node in nodes for own in _watched(node, known)]
        few = [own[:, :: -(-own.shape[1] // _ELEMENTS) or 1] for own in tables]
        return np.hstack([np.broadcast_to(own, (t.size, own.shape[1])) for own in few]).reshape(*t.shape, -1)

    if not nodes:
        return np.zeros(0, int), np.zeros(0)
    s = watch(np.arange(lines), np.tile(grid, (lines, 1))).transpose(0, 2, 1)
    size, clear = np.abs(s), 1 + 1e-9
    left, middle, right = size[..., :-2], size[..., 1:-1], size[..., 2:]
    high = (middle > clear * np.maximum(left, right)) & np.isfinite(middle) & peaks
    crossing = s[..., 1:-1] * np.sign(s[..., 2:]) < 0
    low = (clear * middle < np.minimum(left, right)) & ~crossing & ~(s[..., 1:-1] * np.sign(s[..., :-2]) < 0)
    near = np.argsort(np.abs(grid[1:-1]))
    chosen = (high | low | crossing)[..., near]
    line, which, i = np.nonzero(chosen & (np.cumsum(chosen, -1) <= most))
    if not line.size:
        return line, np.zeros(0)
    i, rows = near[i], np.arange(len(line))
    sign, crosses = np.where(high[line, which, i], -1, 1), crossing[line, which, i]
    start, end = grid[i + crosses], grid[i + 2]
    for _ in range(_ROUNDS):
        s = watch(line, t := np.linspace(start, end, _POINTS, axis=1))[rows, :, which]
        changes = np.sign(s[:, 1:]) != np.sign(s[:, :1])
        best = np.where(
            crosses, changes.argmax(1), np.nan_to_num(sign[:, None] * np.abs(s), nan=np.inf).argmin(1)
        )
        start, end = t[rows, np.maximum(best - ~crosses, 0)], t[rows, np.minimum(best + 1, _POINTS - 1)]
    found = np.where(crosses, end, t[rows, best])
    line, found = np.unique([line, np.where(np.abs(found) < 1e-25, 0, found)], axis=1)
    return line.astype(int), found


def on_the_host(search: Callable[..., PyTree], shapes: PyTree, *args: PyTree) -> PyTree:
    """If traced, it runs when the program does, must not call JAX, and is cut or repeated to fit `shapes`."""
    run = lambda *args: search(*jax.tree.map(to_host, args))
    if not is_traced(args := frozen(args)):
        return run(*args)
    fit = lambda found, like: np.resize(found, like.shape).astype(like.dtype)
    return jax.pure_callback(
        lambda *args: jax.tree.map(fit, run(*args), shapes), shapes, *args, vmap_method="sequential"
    )
