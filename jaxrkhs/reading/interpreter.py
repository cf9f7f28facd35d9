"""The traits of a formula: by the rules, and where those fail, piece by piece."""

from collections.abc import Sequence

import numpy as np

from .formula import is_known, varies
from .graph import Node, cone
from .intervals import LINE, ONE, Interval, either
from .pieces import by_pieces, part_of
from .places import is_curved
from .rules import NO, PERHAPS, YES, Traits, apply, choose, constant, variable
from .values import evaluate

_PATIENCE = 400  # Nodes that may be read in vain piece by piece.


def frontier(outputs: Sequence[Node]) -> list[Node]:
    """The known nodes that the others read."""
    read = {u for node in cone(outputs) if not is_known(node) for u in node.operands}
    return sorted(filter(is_known, read | set(outputs)), key=lambda node: node.number)


def known_traits(values: np.ndarray, by_case: bool = False) -> Traits:
    table = values.reshape(len(values) if by_case else 1, -1)
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "biuf" or not table.size:
        return constant(LINE, PERHAPS)
    lo, hi = (ends.astype(float) for ends in (table.min(1), table.max(1)))
    bad = np.isnan(lo)
    nan = np.where(bad, np.where(np.isnan(table).all(1), YES, PERHAPS), NO) if bad.any() else NO
    return constant(either(bad, LINE, Interval(lo, hi)), nan)


@np.errstate(all="ignore")
def interpret(outputs: Sequence[Node], given: dict[Node, Traits], eps: float) -> list[Traits]:
    """Pieces must meet to within a few of the roundings `eps` of the formula's constants."""
    traits, patience = dict(given), _PATIENCE
    for node in cone(outputs, given):
        traits[node] = found = apply(node, [traits[u] for u in node.operands])
        # A kink that the rules suspect may cancel, as in |u|·u. That of a lone `abs` or `max` cannot.
        doubtful = np.any(found.kinked) and is_curved(node) and node.op not in ("abs", "max")
        if (
            patience > 0
            and (doubtful or not np.all(found.convex | found.concave))
            and (part := part_of(node))
        ):
            new = by_pieces(part, traits, eps)
            degree, better = np.minimum(new.degree, found.degree), new.convex | new.concave
            new = new._replace(order=found.order, log_concave=found.log_concave, degree=degree)
            traits[node] = choose(better, new, found)
            patience -= 0 if np.all(better) else len(part)
    return [traits[node] for node in outputs]


def degree(output: Node) -> float:
    """As a polynomial in the variables, whatever the other inputs are."""
    known, free = frontier([output]), variable(LINE, -ONE | ONE)
    values = evaluate(cone(known), {})
    given = {u: free if varies(u) else constant(LINE) for u in cone([output]) if u.op == "input"}
    given |= {u: known_traits(values[u]) for u in known}
    return float(np.max(interpret([output], given, 0.0)[0].degree))
