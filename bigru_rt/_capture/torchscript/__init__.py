"""TorchScript hides its operations from the recorder, so the recorded copy runs its graphs in Python."""

from .calls import signature_of
from .copying import InterpretingCopier

__all__ = ["InterpretingCopier", "signature_of"]
