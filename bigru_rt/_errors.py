"""How the package says that it is not running a model the fast way."""


class FallbackWarning(UserWarning):
    """Part of the work runs on a slower path. The results are the same."""


class StrictError(ValueError):
    """`strict=True` was set, and the compiled backend cannot run all of the model or of a request."""
