"""Programs for the GPU's resident kernel, which runs a whole request in one launch. It needs no torch."""

from .instructions import Unsupported
from .layout import LINE, MOST_FLOATS, MOST_ROWS, Layout, layout_of
from .lowering import lower
from .shares import Machine, aligned
from .table import Stored, Table

__all__ = [
    "LINE",
    "MOST_FLOATS",
    "MOST_ROWS",
    "Layout",
    "Machine",
    "Stored",
    "Table",
    "Unsupported",
    "aligned",
    "layout_of",
    "lower",
]
