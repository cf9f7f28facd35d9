"""How a fit spends its memory."""

from typing import Any, NamedTuple

from jax.sharding import Mesh

from ..core import in_callers_precision, working_dtype
from ..core.devices import default_device
from ..core.errors import TooLargeError
from ..core.memory import LEAST_DEVICE_BYTES, available_bytes, show_bytes
from .layout import Layout, exchange

# Of the free memory, what K and its factors may take. The rest is for blocks and for compiling.
_SHARE = 0.8
# A factor of less than this rank is no help. It has this many working copies, as has a matrix of centres.
_LEAST_RANK, _FACTOR_COPIES, _CENTRE_COPIES = 8, 4, 8
# The solver's vectors for each output: what the simplest loss takes, and what to set aside for any.
_FEWEST_VECTORS, _MOST_VECTORS = 80, 256
_WHOLE_VECTORS = 32  # Of the data and the results, which a mesh does not divide.
# A loss that ties c outputs has a c × c curvature in each row, with this many working copies.
_CURVATURE_COPIES = 8
# Beyond a multiple of this, a larger rank is not worth compiling for.
_RANK_STEP = 128


class Size(NamedTuple):
    """What the shapes of a fit's arguments tell."""

    rows: int
    centres: int
    kernels: int
    outputs: int = 1
    data: int = 0  # Bytes that are still to be copied to the device.
    devices: int = 1

    @property
    def per_rank(self) -> float:
        """Numbers on a device for each rank of a factor. The rows of an exact K reach every device whole."""
        whole = self.devices > 1 and not self.centres
        return (_FACTOR_COPIES / self.devices + whole) * (self.rows + self.centres)

    @property
    def least(self) -> int:
        """Bytes for the centres' own matrices, and the smallest factor."""
        n, m = self.rows, self.centres
        numbers = _CENTRE_COPIES * m * m + min(m or n, _LEAST_RANK) * self.per_rank
        return int(working_dtype().itemsize * self.kernels * numbers)

    def besides(self, numbers: int) -> int:
        """Bytes outside the budget, with that many numbers for each row and output."""
        own = min(numbers, _WHOLE_VECTORS + numbers // self.devices)
        return self.data + working_dtype().itemsize * (self.rows + self.centres) * self.outputs * own

    def __str__(self) -> str:
        centres = f" and {self.centres} centres" if self.centres else ""
        return f"A fit on {self.rows} rows{centres}" + f" with {self.outputs} outputs" * (self.outputs > 1)


def default_memory(layout: Layout | None) -> float:
    return _SHARE * _free(layout.mesh if layout else None, LEAST_DEVICE_BYTES)


def choose_budget(size: Size, memory: float | None, mesh: Mesh | None) -> float:
    """`memory`, or by default what the solver's vectors leave. It raises if no plan could fit."""
    with in_callers_precision():  # That is the least that K can have.
        least = size.least
        if memory is not None and memory < least:
            raise _over_budget(size, memory)
    if (need := least + size.besides(_FEWEST_VECTORS)) > (free := _free(mesh)):
        raise TooLargeError(
            f"{size} needs at least {show_bytes(need)}, and {show_bytes(free)} of memory is free. "
            + (
                "Use fewer centres."
                if least > need / 2
                else "Most of that is the solver's vectors, which centers and memory do not shrink. "
                "Use a sample of the rows, or a mesh of more devices."
            )
        )
    if memory is not None:
        return memory
    vectors = _MOST_VECTORS + _CURVATURE_COPIES * (size.outputs - 1)
    free = _free(mesh, LEAST_DEVICE_BYTES)
    return max(min(_SHARE * (free - size.data), free - size.besides(vectors)), least)


def plan_memory(
    n: int, m: int, kernels: int, memory: float | None, layout: Layout | None, wanted: bool = True
) -> tuple[bool, int]:
    """Whether to store K, and the largest rank of a factor, counting its working copies.

    m is the number of centres, or 0. `memory` is for each device. K is stored only if that is `wanted`.
    """
    mesh = layout.mesh if layout else None
    size = Size(n, m, kernels, kernels, devices=layout.mesh.size if layout and layout.division(n + m) else 1)
    memory = choose_budget(size, None, mesh) if memory is None else memory
    if layout and layout.mesh.is_multi_process:
        memory = min(exchange(memory))
    if memory < size.least:
        raise _over_budget(size, memory)
    numbers = memory / (working_dtype().itemsize * kernels) - _CENTRE_COPIES * m * m
    own, per_rank = layout.size if layout else n, size.per_rank
    # To compile a product for a GPU, XLA times candidates on its own copy of the operands, beside ours.
    tuned = _devices(mesh)[0].platform == "gpu"
    stored = own * (m or n) * ((2 if m else 1) + tuned / kernels)
    store = wanted and stored + per_rank * (min(m, _LEAST_RANK) or min(n, 1024)) <= numbers
    rank = int(min((numbers - store * stored) / per_rank, m or 2**30))
    return store, rank if rank >= (m or n) or rank < _RANK_STEP else rank - rank % _RANK_STEP


def _devices(mesh: Mesh | None) -> list[Any]:
    return mesh.local_devices if mesh else [default_device()]


def _free(mesh: Mesh | None, *unknown: float) -> float:
    """On each device. Those of a CPU share the host's memory."""
    devices = _devices(mesh)
    if devices[0].platform == "cpu":
        return available_bytes(devices[0]) / len(devices)
    return min(available_bytes(device, *unknown) for device in devices)


def _over_budget(size: Size, memory: float) -> TooLargeError:
    return TooLargeError(
        f"{size} needs at least {show_bytes(size.least)}, and memory allows {show_bytes(memory)}. "
        f"The unit of memory is bytes; raise it, or use fewer {'centres' if size.centres else 'rows'}."
    )
