"""Trained models that come with the package. NOTICE, in this folder, credits their data."""

from pathlib import Path
from typing import Any

from .. import Runtime, load

__all__ = ["pronouncer"]


def pronouncer(*, device: Any = "cpu", **options: Any) -> Runtime:
    """English words in, ARPAbet phonemes out. The options are those of `bigru_rt.load`.

    The default device is the CPU, since looking for a GPU can take longer than thousands of words.
    """
    return load(Path(__file__).with_name("pronouncer.bigru"), device=device, **options)
