"""The points of a fit, put where it will use them: on one device, on a mesh, or left on disk."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ..core import (
    Batch,
    Key,
    PyTree,
    count_rows,
    fetch,
    is_eager,
    is_placed,
    require_concrete,
    to_device,
    working_dtype,
)
from ..core.batches import batch_length, join_batches, take_batch
from ..core.checks import as_count, make_rng
from ..core.devices import unplaced
from ..core.memory import apparent_rows, copy_bytes, require_room
from ..kernels import KernelLike, as_kernel, prepare, prepare_like
from ..kernels.inputs.tables import in_order_of
from ..kernels.points import Source
from ..objectives.penalties import radii, tabulate
from ..objectives.term import row_values
from ..operators.budget import Size, choose_budget
from ..operators.design import Design
from ..operators.layout import Layout, exchange, flatten_mesh, together, working_mesh
from ..operators.ondisk import is_on_disk, open_points
from ..operators.slabs import Placed, count_points
from ..problem import Problem
from ..solvers.stopping import Settings
from .centres import uniform_rows

# Even to evaluate the objective takes this many vectors: y, the weights, α, Kα, the losses and copies.
_VECTORS = 8
_PROBES = 0, 0.013, -1.7, 290  # Predictions at which different losses will differ.


def budget_for(
    kernel: object, X: Batch, outputs: object, centers: Batch, mesh: Mesh | None, memory: float | None
) -> float:
    """The memory for K and its factors. From shapes alone, it refuses a fit that is too large.

    Faulty arguments count as small here, and meet their own errors later.
    """
    count = lambda given: max(int(given), 0) if isinstance(given, int | np.integer) else 0
    mesh, n = None if mesh is None else flatten_mesh(mesh), apparent_rows(X)
    if several := mesh is not None and mesh.is_multi_process:
        n = sum(exchange(n))
    kernels = max(len(kernel), 1) if isinstance(kernel, list | tuple) else 1
    m = min(count(centers), n) or apparent_rows(centers)
    size = Size(n, m, kernels, count(outputs) or kernels, _incoming(X, centers), mesh.size if mesh else 1)
    choose = lambda: choose_budget(size, memory, mesh)
    return together(choose) if several else choose()


def _incoming(X: Batch, centers: Batch) -> int:
    return 0 if centers is not None and isinstance(X, np.memmap) else copy_bytes(X)


def make_design(
    kernels: list[Any], X: Batch, rest: PyTree, centers: Batch, mesh: Any, key: Key, listed: bool
) -> tuple[Design, PyTree]:
    """`rest` is y and the weights. They come back with the rows of every process."""
    need = _incoming(X, centers) + _VECTORS * (n := apparent_rows(X)) * working_dtype().itemsize
    require_room(f"X and the vectors on its {n} rows need", "Use a sample of the rows.", device=need)
    mesh, counts = None if mesh is None else working_mesh(mesh, (kernels, X, rest, centers)), None
    if mesh is not None:
        kernels, X, rest, centers = _release((kernels, X, rest, centers))
    if mesh is not None and mesh.is_multi_process:
        counts = exchange(together(lambda: _count_own_rows(X, *rest)))
        rest = all_rows(mesh, *rest)
        # A row of the exact K needs every point, and an encoding's length depends on the whole batch.
        if centers is None or any(as_kernel(kernel)._encodes() for kernel in kernels):
            X, counts = join_batches(exchange(X)), None
    if centers is None:
        bound, points = zip(*(prepare(kernel, X) for kernel in kernels), strict=True)
        layout = mesh and Layout.even(mesh, [(count_rows(points[0]), mesh.size)])
        return Design(bound, points, np.int32(count_rows(points[0])), listed, None, layout), rest

    if drawn := np.isscalar(centers) or getattr(centers, "shape", None) == ():
        remedy = "The number of centres and the key that draws them cannot be traced. Choose the points "
        remedy += "yourself, as in centers=X[jax.random.choice(key, n, (m,), replace=False)]."
        require_concrete("A random choice of centres", centers, key, remedy=remedy)
        centers = _sample(X, as_count(np.asarray(centers).item(), "centers"), counts, rest[1], key)
    if counts:
        owners = [device.process_index for device in mesh.devices.flat]
        layout = Layout.even(mesh, [(count, owners.count(i)) for i, count in enumerate(counts)])
        parts = together(lambda: [_restrict(kernel, X, centers, layout) for kernel in kernels])
    else:
        layout = mesh and Layout.even(mesh, [(batch_length(X, "X"), mesh.size)])
        parts = [_restrict(kernel, X, centers, None) for kernel in kernels]
    bound, points, spans = zip(*parts, strict=True)
    count = np.int32(count_points(points[0], layout))
    return Design(bound, points, count, listed, spans, layout, drawn), rest


def all_rows(mesh: Mesh | None, *batches: Batch) -> tuple[Batch, ...]:
    """Each batch with the rows of every process, in their order."""
    if mesh is None or not mesh.is_multi_process:
        return batches
    return tuple(join_batches(exchange(batch)) for batch in _release(batches))


def _sample(X: Batch, m: int, counts: list[int] | None, weights: Batch, key: Key) -> Any:
    rows = uniform_rows(sum(counts) if counts else batch_length(X, "X"), m, weights, make_rng(key))
    if not counts:
        return take_batch(X, rows)
    rows -= sum(counts[: jax.process_index()])
    return join_batches(exchange(take_batch(X, rows[(rows >= 0) & (rows < counts[jax.process_index()])])))


def _restrict(kernel: KernelLike, X: Batch, centers: Batch, layout: Layout | None) -> tuple[Any, Any, Any]:
    """The kernel, the points and the centres. With a `layout`, X holds this process's rows only."""
    kernel, span = prepare(kernel, in_order_of(centers, X), "centers")
    if hasattr(X, "columns") and span.source.columns is None and not isinstance(span.values, dict):
        span = span._replace(source=dataclasses.replace(span.source, columns=tuple(X.columns)))
    if is_on_disk(kernel, X):
        return kernel, open_points(kernel, X, span), span
    points = prepare_like(kernel, X, span, "X", "centers")
    if layout is None:
        return kernel, points, span
    return kernel, Placed(jax.tree.map(layout.place, points._replace(source=Source()))), span


def _count_own_rows(X: Batch, y: Batch, weights: Batch) -> int:
    if not is_eager(X, y, weights):
        raise TypeError("A fit over several processes cannot trace X, y or weights, or run under jit.")
    if y is None:
        raise TypeError("A fit over several processes needs one loss(y, f). Put what varies by row into y.")
    n = batch_length(X, "X")
    for name, batch in (("y", y), ("weights", weights)):
        if batch is not None and batch_length(batch, name) != n:
            raise ValueError(
                f"X has {n} rows in process {jax.process_index()}, but {name} has "
                f"{batch_length(batch, name)}. Give each process its own rows of both."
            )
    return n


def _release(tree: PyTree) -> PyTree:
    """The tree with no array tied to particular devices."""
    return jax.tree.map(lambda leaf: unplaced(leaf) if is_placed(leaf) else leaf, tree)


def bring_home(design: Design, result: PyTree) -> PyTree:
    """The result off the mesh, so that each process can use it by itself."""
    return _release(result) if design.layout else result


def require_agreement(problem: Problem, settings: Settings, *others: PyTree) -> None:
    """Raise unless every process has the same numbers. If not, their parts would add up to nonsense."""
    design, loss, basis, Qs, *_ = problem
    if design.is_shared:
        draw = make_rng(settings.key).random()
        options = settings.optimiser is None, settings.tol, settings.max_steps, draw
        losses = [fetch(row_values(loss, to_device(np.full(loss.shape, f))))[1] for f in _PROBES]
        tables = [tabulate(Q, radii()) for Q in Qs]
        shared = design.kernels, design.centers, loss, basis, losses, tables, options, others
        leaves = jax.tree.leaves(shared)
        digest = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).digest()
        if len(set(exchange(digest))) > 1:
            raise ValueError(
                "The processes were given different arguments. Only X, y and weights may differ; pass the "
                "same kernel, loss, penalty, centers, key and other options to all."
            )
