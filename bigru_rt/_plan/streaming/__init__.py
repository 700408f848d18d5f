"""Turns a forward pass over a whole signal into a step that takes a few frames and carries its state.

`lengths` finds how sizes follow the signal's length, and `tracks` holds what a step knows of each sequence.
`derivation` applies a rule to each operation, and `frame_plan` puts the step together.
"""

from .decoder import as_decoder
from .derivation import refusals
from .frame_plan import Field, FramePlan, Timing
from .lengths import NotCausal, holds_at, is_about_sizes
from .step import END_UNKNOWN

__all__ = [
    "END_UNKNOWN",
    "Field",
    "FramePlan",
    "NotCausal",
    "Timing",
    "as_decoder",
    "holds_at",
    "is_about_sizes",
    "refusals",
]
