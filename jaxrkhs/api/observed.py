"""A fit with `observe`, `terms` or `constraints`, as one problem on all the numbers that they observe."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..core import fetch, frozen, if_concrete, is_traced, require_concrete, surely, to_device
from ..core.batches import require_aligned
from ..core.checks import as_count, as_numeric, as_parameter, first_bad_row, make_rng
from ..core.padding import rearrange, take
from ..kernels import prepare_like
from ..objectives.coupled import Coupled
from ..objectives.recording import record_loss
from ..objectives.term import DataTerm, ScalarTerm
from ..objectives.terms import Bounds, Terms
from ..operators.observed.design import ObservedDesign
from ..problem import Problem
from ..problem.whitening import constant_column
from .basis import Unpenalised
from .centres import uniform_rows
from .sites import Block, Observations, read_block
from .terms import Constraint, Term


def as_list(given: Any, kind: type, name: str) -> list[Any]:
    items = (
        [] if given is None else [given] if isinstance(given, kind) or not np.iterable(given) else list(given)
    )
    for i, item in enumerate(items):
        if not isinstance(item, kind):
            raise TypeError(
                f"{name}[{i}] is of type {type(item).__name__}. Pass a list of rk.{kind.__name__}."
            )
    return items


@contextmanager
def _within(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        if not name or type(error) not in (TypeError, ValueError, IndexError):
            raise
        raise type(error)(f"In {name}, {error}") from error


def pose_observed(
    kernels: list[Any],
    listed: bool,
    outputs: int | None,
    terms: list[Term],
    constraints: Sequence[Constraint],
    parts: Unpenalised,
    centers: Any,
    key: Any,
) -> Problem:
    """The first of the `terms` is that of X and y."""
    blocks, losses = list[Block](), list[DataTerm]()
    for i, term in enumerate(terms):
        with _within(name := f"terms[{i - 1}]" * (i > 0)):
            if not surely(fetch(scale := as_parameter(term.scale, "scale", sign="nonnegative"))[1] == 0):
                blocks.append(
                    read_block(name or "the fit", kernels, term.X, term.observe, outputs, terms[0].X)
                )
                losses.append(_record(term, blocks[-1], scale))
    for i, constraint in enumerate(constraints):
        with _within(name := f"constraints[{i}]"):
            blocks.append(read_block(name, kernels, constraint.X, constraint.observe, outputs, terms[0].X))
            losses.append(_bounds(constraint, blocks[-1]))
    seen = Observations.of(blocks)
    bound, sites = zip(*map(seen.sites, kernels), strict=True)
    design = ObservedDesign(
        bound, sites, np.int32(seen.weights.size), listed, weights=seen.weights, outputs=outputs
    )
    design = design if centers is None else _with_centres(design, centers, key, blocks[0], terms[0])

    basis = parts.observed(seen)
    flat, ends = basis.flat(), np.cumsum([0, *map(math.prod, seen.weights.shapes)])
    parts_of_basis = [flat[own] for own in map(slice, ends[:-1], ends[1:])]

    def is_moved(block: Block, rows: np.ndarray) -> bool:
        """Whether an unpenalised constant can move the block's predictions."""
        if is_traced(rows):
            return bool(basis.mask[0].any()) and 0 in block.weights
        each = rows.reshape(block.rows, -1)
        return bool(rows[:, : outputs or 1].any()) or constant_column(each) is not None

    levels = tuple(map(is_moved, blocks, parts_of_basis))
    # One loss of one number needs no pieces, if a constant adds the same to every row or nothing to any.
    level = if_concrete(constant_column)(flat)
    alone = len(losses) == 1 and isinstance(losses[0], ScalarTerm) and (level is not None or not levels[0])
    loss = losses[0] if alone else Terms(tuple(losses), levels)
    columns, frame = basis.columns(loss.share, outputs, level if alone else None, alone)
    return Problem(design, loss, columns, (), frame).on(design)


def _record(term: Term, block: Block, scale: Any) -> DataTerm:
    if len(shape := block.shape) > 1:
        raise ValueError(
            f"observe returned shape {shape}. It must return a number or a vector; use .ravel()."
        )
    shape = () if shape == (1,) and isinstance(term.loss, Coupled) else shape
    require_aligned(X=term.X, y=term.y, weights=term.weights)
    own = record_loss(term.loss, term.y, term.weights, block.rows, shape[0] if shape else None)
    return own.with_share(rearrange(lambda xp, a, b: a * b, scale, own.share))


def _bounds(constraint: Constraint, block: Block) -> Bounds:
    if constraint.low is None and constraint.high is None:
        raise ValueError("low and high are both None, so nothing is constrained. Pass at least one.")
    require_aligned(X=constraint.X, low=constraint.low, high=constraint.high)
    n, q = block.rows, math.prod(block.shape)

    def bound(name: str, default: float) -> Any:
        given = getattr(constraint, name)
        xp, values = fetch(as_numeric(default if given is None else given, name))
        if (shape := np.shape(values)) not in (
            (),
            (n,),
            (n, 1),
            (n, *block.shape),
            (1, *block.shape),
            block.shape,
        ):
            raise ValueError(
                f"{name} has shape {shape}, but X has {n} rows that each observe shape {block.shape}. Pass a "
                "number, or one for each row."
            )
        rows = n if shape[:1] == (n,) and (shape != block.shape or len(shape) == 1) else 1
        values = xp.broadcast_to(xp.reshape(values, (rows, -1)).astype(float), (n, q))
        if (row := first_bad_row(frozen((values != values) | (values == -default)))) is not None:
            raise ValueError(
                f"{name} has {frozen(values)[row].min()} in row {row}. For no bound there, use {default}."
            )
        return values

    low, high = bound("low", -np.inf), bound("high", np.inf)
    if (row := first_bad_row(crossed := frozen(low > high))) is not None:
        a, b = (float(frozen(own)[row][np.argmax(crossed[row])]) for own in (low, high))
        raise ValueError(f"low is above high in row {row}: {a:.6g} > {b:.6g}. No f can meet that; swap them.")
    return Bounds(to_device(low), to_device(high), to_device(np.full(n, 1 / n)))


def _with_centres(design: ObservedDesign, centers: Any, key: Any, block: Block, term: Term) -> ObservedDesign:
    """A number of centres is drawn from the points at which the rows of X read f."""
    order = min(block.sites)
    if drawn := np.isscalar(centers) or getattr(centers, "shape", None) == ():
        require_concrete(
            "A random choice of centres", centers, key, remedy="Pass the points themselves as centers."
        )
        count, each = as_count(np.asarray(centers).item(), "centers"), block.weights[order].shape[2]
        weights = (
            None
            if term.weights is None or is_traced(term.weights)
            else np.repeat(np.ravel(term.weights), each)
        )
        index = uniform_rows(block.rows * each, count, weights, make_rng(key))
        found = tuple(take(own.points[order], index) for own in design.points)
    else:
        found = tuple(
            prepare_like(k, centers, own.points[order], "centers", "the points of f")
            for k, own in zip(design.kernels, design.points, strict=True)
        )
    return dataclasses.replace(design, centers=found, drawn=drawn)
