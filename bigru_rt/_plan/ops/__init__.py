"""Every operation of a plan: a constructor that checks its operands, with its entry in `definitions`.

Nothing broadcasts by itself: a `view` does that. `...` stands for any leading axes, the same in every
operand. Any axis may be a run-time size, and may then be 0, unless it is said to be fixed.
A row is faulted, and nothing is read, where a size is negative or a view or reshape does not fit.
"""

# ruff: noqa: F401
from .arithmetic import (
    ACCUMULATIONS,
    ARITY,
    BINARY,
    REDUCTIONS,
    UNARY,
    cumsum,
    cumulative,
    elementwise,
    fft,
    layer_norm,
    matmul,
    reduce,
    softmax,
    topk,
)
from .convolution import MOST_POOLED, convolution
from .layers import ACTIVATIONS, attention, linear
from .layout import BROADCAST, concat, gather, reshape, scatter, view
from .loops import Loop, carried, element, loop, position, result
from .nodes import MAX_RANK, PlanError, concrete, conditions, construct, rebuild, require
from .noise import uniform
from .recurrent import GATES, one_position, recurrent_sequence, recurrent_step
from .sources import GuardError, HostCall, bind, const, given, guard, host, iota, size, slot, token
