"""Report on a training run from its TensorBoard logs. Needs the ``report`` extra."""

from ._report import TrainingReport, training_report

__all__ = ["TrainingReport", "training_report"]
