"""Private copies of a user's model, and a quick way to tell that a model has changed."""

from .sandbox import ModelCopy, ModelSandbox, inference
from .snapshot import Snapshot
from .survey import Survey

__all__ = ["ModelCopy", "ModelSandbox", "Snapshot", "Survey", "inference"]
