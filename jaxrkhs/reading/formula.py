"""A graph in which all that is not known is spelt with few operations, so that few rules suffice.

Its inputs are of three kinds: numbers at hand, numbers that are traced, and the variable.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core import is_traced
from ..core.jaxprs import Traced, called_program, form, inner_programs, opened, rule, source
from .graph import Builder, Node, cone
from .values import ELEMENTWISE, MOVING, evaluate, filled

KNOWN, TRACED, VARIABLE = range(3)
COMPARISONS = "gt", "ge", "eq"


def is_known(node: Node) -> bool:
    return node.reads <= {KNOWN}


def varies(node: Node) -> bool:
    return VARIABLE in node.reads


class Formula(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.mixed: dict[Node, np.ndarray] = {}  # Which elements vary, where only some do.

    def fresh(self, kind: int, like: Any) -> Node:
        return self.add("input", (), like, argument=kind, leaf=-len(self.nodes))

    def constant(self, value: Any) -> Node:
        return self.fresh(TRACED, value) if is_traced(value) else super().constant(value)

    def zero(self, like: Node) -> Node:
        return self.add("copy", [self.constant(np.float64(0))], like)

    def op(self, op: str, *given: Node | float) -> Node:
        """An elementwise operation. Equal spellings, such as y − f and −(f − y), give one node."""
        us = [u if isinstance(u, Node) else self.constant(np.float64(u)) for u in given]
        if op in _SPELLINGS:
            return _SPELLINGS[op](self.op, *us)
        u, v = us[0], us[-1]
        if op == "neg" and u.op == "neg":
            return u.operands[0]
        if op in ("add", "mul"):
            u, v = us = sorted(us, key=lambda own: _unsigned(own).number)
        if op == "add" and u.op == "neg":
            return self.op("neg", self.op("add", u.operands[0], self.op("neg", v)))
        if op == "add" and v.op == "neg" and v.operands[0] is u:
            return self.zero(u)
        if op == "mul" and "neg" in (u.op, v.op):
            product = self.op("mul", *map(_unsigned, us))
            return product if u.op == v.op else self.op("neg", product)
        if op == "mul" and u is v:
            return self.op("pow", u, 2)
        if op == "pow" and number(v) == 2 and u.op == "abs":
            return self.op("pow", u.operands[0], 2)
        if op == "pow" and number(v) == 2 and _is_norm(u):
            return u.operands[0]
        if op == "pow" and varies(v):
            return self.op("exp", self.op("mul", self.op("log", u), v))
        if op == "log" and u.op == "exp":
            return u.operands[0]
        if op in ("eq", "ge") and u is v:
            return self.op("defined", u)
        if op in COMPARISONS and number(v) != 0:
            return self.op(op, self.op("sub", u, v), 0)
        return self.add(op, us, _floats(np.broadcast_shapes(*(own.shape for own in us))))

    def step(self, jaxpr: Traced, equation: Any, operands: list[Node]) -> list[Node]:
        op, params, called = equation.primitive.name, equation.params, called_program(equation)
        known, like = all(map(is_known, operands)), equation.outvars and equation.outvars[0].aval
        if called:
            if not known and (name := _special(equation)):
                return [self.op(name, *operands)]
            results = self.call(called, operands)
            if rule(equation) in (None, "jax"):
                return results
            return [own if is_known(own) else self.op("custom", own) for own in results]
        if op == "cond":
            cases = zip(*(self.call(part, operands[1:]) for part in inner_programs(equation)), strict=True)
            return [self.add("select_n", (operands[0], *own), own[0]) for own in cases]
        if equation.effects or any(0 in own.shape for own in operands):  # It may read a mutable array.
            variables = [own for own in self.nodes.values() if own.op == "input" and varies(own)]
            return [self.add("opaque", variables, own.aval, id=len(self.nodes)) for own in equation.outvars]
        if known or not like:
            return super().step(jaxpr, equation, operands)
        u, real = operands[0], like.dtype in (np.float32, np.float64)
        if op in ("name", "copy", "copy_p") or (op == "stop_gradient" and not varies(u)):
            return [u]
        if any(own.aval.dtype in (np.complex64, np.complex128) for own in equation.invars):
            return [self.add("opaque", operands, own.aval, id=len(self.nodes)) for own in equation.outvars]
        if op == "convert_element_type" and (real or equation.invars[0].aval.dtype == bool):
            return [u]
        if op == "integer_pow":
            return [self._like(operands, self.op("pow", u, params["y"]))]
        if op in ("and", "or", "not") and like.dtype != bool:
            return super().step(jaxpr, equation, operands)
        if (op in _SPELLINGS or op in ELEMENTWISE) and (real or like.dtype == bool or op == "select_n"):
            return [self._like(operands, self.op(op, *operands))]
        if op in (*MOVING, "reduce_sum", "reduce_max") and len(operands) == 1 == math.prod(u.shape):
            return [self.add("copy", [u], own.aval) for own in equation.outvars]
        over = lambda op, u: self.add(op, [u], like, **params)
        if op in ("reduce_min", "cummin"):
            return [self.op("neg", over(op.replace("min", "max"), self.op("neg", u)))]
        if op == "cumlogsumexp":
            return [self.op("log", over("cumsum", self.op("exp", u)))]
        if op == "dot_general" and u is operands[1] and len(u.shape) == 1 and not like.shape:
            return [self.add("reduce_sum", [self.op("pow", u, 2)], like, axes=(0,))]
        return list(map(self._unmixed, super().step(jaxpr, equation, operands)))

    def _unmixed(self, node: Node) -> Node:
        """What is put into an array beside the variable, and taken out again, does not vary."""
        if (
            node.op in MOVING
            and varies(node)
            and any(own in self.mixed or not varies(own) for own in node.operands)
        ):
            self.mixed[node] = evaluate([node], {own: self._mask(own) for own in node.operands})[node] != 0
            return node if self.mixed[node].any() else self.fresh(TRACED, node)
        return node

    def _mask(self, node: Node) -> np.ndarray:
        return self.mixed.get(node, np.array([varies(node)]))

    def _like(self, operands: list[Node], result: Node) -> Node:
        """An elementwise result, which varies only where they do."""
        if varies(result) and any(own in self.mixed for own in operands):
            self.mixed[result] = np.any([filled(self._mask(own), result) for own in operands], 0)
        return result

    def without_shifts(self, output: Node) -> Node:
        """With 0 for each m that cancels, as in m + log Σ exp(f − m)."""
        for m in cone([output])[::-1]:
            if varies(m) and m.op in ("stop_gradient", "reduce_max") and _cancels(m, output):
                new = {m: self.zero(m)}
                for own in cone([output], [m]):
                    operands = [new.get(u, u) for u in own.operands]
                    new[own] = self.add(own.op, operands, own, own.source, **own.params)
                return self.without_shifts(new[output])
        return output


def _special(equation: Any) -> str | None:
    """The name of a function of JAX's whose guards against overflow would hide its shape."""
    name = (source(called := called_program(equation)) or "").partition(" at ")[0].lstrip("_")
    if name not in ("hypot", "logaddexp", "log_ndtr"):
        return None
    ranks = {own.aval.ndim for own in (*equation.invars, *equation.outvars)} - {0}
    if len(ranks) > 1 or any(own.primitive.name == "transpose" for own in opened(called).eqns):
        return None  # Under vmap, it has to align its arguments.
    if name == "hypot" and len(equation.invars) == 2:  # The parts of its derivative have that name too.
        model = jax.make_jaxpr(jnp.hypot)(*(own.aval for own in opened(called).invars)).eqns[-1]
        return name if form(called) == form(called_program(model)) else None
    return name if name != "hypot" and rule(equation) == "jax" else None


def _cancels(m: Node, output: Node) -> bool:
    """Follows a random shift of m, as a term of some nodes and as the logarithm of a factor of others."""
    shift = np.random.default_rng(0).integers(1, 2**40, (1, *m.shape)).astype(float)
    terms, factors, none = {m: shift}, dict[Node, np.ndarray](), np.zeros(1)
    for node in cone([output], [m]):
        added, scaled = (any(u in own for u in node.operands) for own in (terms, factors))
        if not (added or scaled):
            continue
        old, u = terms if added else factors, node.operands[0]
        shifts = {own: old.get(own, none) for own in node.operands}
        if added and scaled:
            return False
        if node.op in (*MOVING, "copy") or (added and node.op in ("add", "neg")):
            new, found = old, evaluate([node], shifts)[node]
        elif node.op == ("exp" if added else "log"):
            new, found = factors if added else terms, old[u]
        elif scaled and node.op in ("mul", "add"):
            a, b = np.broadcast_arrays(*(filled(shifts[own], node) for own in node.operands))
            new, found = old, a + b if node.op == "mul" else np.where(a == b, a, np.nan)
        elif scaled and node.op in ("abs", "neg", "pow"):
            new, found = old, shifts[u] * (number(node.operands[1]) if node.op == "pow" else 1)
        elif scaled and node.op == "reduce_sum":
            each, axes = filled(old[u], u), tuple(axis + 1 for axis in node.params["axes"])
            new, found = old, np.where(np.ptp(each, axes) == 0, each.max(axes), np.nan)
        else:
            return False
        if found.any():
            new[node] = found
    return output is not m and output not in terms and output not in factors


def _floats(shape: Sequence[int]) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float64)


def _unsigned(node: Node) -> Node:
    return node.operands[0] if node.op == "neg" else node


def number(node: Node) -> float:
    """NaN unless it is written in the program."""
    return float(node.params["value"]) if node.op == "constant" and not node.shape else np.nan


def _is_norm(node: Node) -> bool:
    if node.op != "pow" or number(node.operands[1]) != 0.5 or (total := node.operands[0]).op != "reduce_sum":
        return False
    return total.operands[0].op == "pow" and number(total.operands[0].operands[1]) == 2


def _subtract(op: Callable[..., Node], a: Node, b: Node) -> Node:
    """a − n/(c + e) is (ac − n)/(c + e) + a/(1 + c/e). So log(1 − sigmoid(f)) is plainly concave."""
    *top, inverse = sorted(b.operands, key=varies) if b.op == "mul" else [b]
    if inverse.op == "pow" and number(inverse.operands[1]) == -1 and inverse.operands[0].op == "add":
        c, e = sorted(inverse.operands[0].operands, key=varies)
        if e.op == "exp" and varies(e) and not any(map(varies, (a, c, *top))):
            rest, flipped = (
                op("sub", op("mul", a, c), top[0] if top else 1),
                op("exp", op("neg", e.operands[0])),
            )
            return op("add", op("mul", rest, inverse), op("div", a, op("add", 1, op("mul", c, flipped))))
    return op("add", a, op("neg", b))


_SPELLINGS: dict[str, Callable[..., Node]] = {
    "sub": _subtract,
    "add_any": lambda op, a, b: op("add", a, b),
    "div": lambda op, a, b: op("mul", a, op("pow", b, -1)),
    "square": lambda op, u: op("pow", u, 2),
    "sqrt": lambda op, u: op("pow", u, 0.5),
    "rsqrt": lambda op, u: op("pow", u, -0.5),
    "hypot": lambda op, *us: op("sqrt", op("add", *map(partial(op, "square"), us))),
    "exp2": lambda op, u: op("exp", op("mul", u, math.log(2))),
    "expm1": lambda op, u: op("sub", op("exp", u), 1),
    "log1p": lambda op, u: op("log", op("sub", 1, op("neg", u))),
    "cosh": lambda op, u: op("div", op("add", op("exp", u), op("exp", op("neg", u))), 2),
    "logistic": lambda op, u: op("pow", op("add", 1, op("exp", op("neg", u))), -1),
    "logaddexp": lambda op, *us: op("log", op("add", *map(partial(op, "exp"), us))),
    "min": lambda op, *us: op("neg", op("max", *map(partial(op, "neg"), us))),
    "clamp": lambda op, low, u, high: op("min", op("max", u, low), high),
    "sign": lambda op, u: op("sub", op("gt", u, 0), op("lt", u, 0)),
    "lt": lambda op, a, b: op("gt", b, a),
    "le": lambda op, a, b: op("ge", b, a),
    "ne": lambda op, a, b: op("not", op("eq", a, b)),
    "not": lambda op, u: op("sub", 1, u),
    "and": lambda op, a, b: op("mul", a, b),
    "or": lambda op, a, b: op("max", a, b),
}
