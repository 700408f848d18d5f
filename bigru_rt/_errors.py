"""How the package says that it is not running a model the fast way."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


class FallbackWarning(UserWarning):
    """Part of the work runs on a slower path. The results are the same."""


class StrictError(ValueError):
    """`strict=True` was set, and the compiled backend cannot run all of the model or of a request."""


def warn(message: str, category: type[Warning] = FallbackWarning) -> None:
    """At the user's own line."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"bigru_rt: {message}", category, stacklevel=level)
