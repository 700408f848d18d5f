"""Says that the package is falling back, at the user's own line."""

from __future__ import annotations

import os
import sys
import warnings

from .._errors import FallbackWarning

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str) -> None:
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"bigru_rt: {message}", FallbackWarning, stacklevel=level)
