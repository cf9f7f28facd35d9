"""What every layer shares. The names that most files need are gathered here."""

from .aliases import Batch, Index, Key, Numbers, PyTree, Scalar, T, Tensor
from .arithmetic import TINY, dot, norm, safe_divide, safe_sqrt, select, sums
from .arrays import (
    as_table,
    by_row,
    count_rows,
    epsilon,
    in_precision,
    is_placed,
    is_wide,
    row_spec,
    show_shapes,
    take_rows,
    to_device,
    with_leaves,
    working_dtype,
)
from .compiling import jit, jit_briefly, jit_pass, rehearsal
from .dtypes import callers_dtype, in_callers_precision, in_float64, in_precision_of, on_host, retyped
from .module import Module, show
from .tracing import (
    choose,
    eagerly,
    fetch,
    frozen,
    if_concrete,
    is_eager,
    is_traced,
    namespace,
    poisoned,
    require_concrete,
    surely,
    when,
    while_loop,
)
