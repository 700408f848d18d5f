"""Serving many clients from one engine."""

from .batcher import Batcher

__all__ = ["Batcher"]
