"""Where a model comes from: a built-in shape, the user's factory or a saved file."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._job import UsageError, brief


class Shape(NamedTuple):
    about: str
    kind: str  # a class of `_models`
    sizes: tuple[int, ...]
    rows: int
    length: int
    new_tokens: int
    sampling: Mapping[str, Any] = {}


_CHAT = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "presence_penalty": 0.3, "frequency_penalty": 0.3}
_SMALL, _LARGE = (4000, 128, 256), (32000, 256, 512)
SHAPES = {
    "g2p": Shape("GRU encoder and decoder, 74 tokens", "Transducer", (29, 74, 256), 1, 8, 8),
    "small": Shape("attention decoder, 4,000 tokens", "AttentionDecoder", _SMALL, 1, 32, 32, _CHAT),
    "large": Shape("attention decoder, 32,000 tokens", "AttentionDecoder", _LARGE, 1, 64, 32, _CHAT),
    "batch": Shape("small, with 32 rows", "AttentionDecoder", _SMALL, 32, 32, 32, _CHAT),
    "chars": Shape(
        "3 GRU layers, 64 rows", "StackedLanguageModel", (96, 128, 512, 3), 64, 2, 32, {"temperature": 1.0}
    ),
    "embed": Shape("2 BiGRU layers, no decoding", "SentenceEncoder", (16000, 128, 256, 2), 1, 48, 0),
    "lstm": Shape("BiLSTM encoder, LSTM decoder with attention", "LstmDecoder", _SMALL, 1, 32, 32, _CHAT),
    "tagger": Shape("BiLSTM, 17 labels a word", "SequenceLabeller", (20000, 100, 256, 17), 1, 32, 0),
    "ocr": Shape("4 convolutions and 2 BiGRU layers", "TextLineRecogniser", (32, 128, 80), 1, 256, 0),
    "corpus": Shape("embed, with 64 rows", "SentenceEncoder", (16000, 128, 256, 2), 64, 48, 0),
    "sensor": Shape("a tiny GRU over a long signal", "EventDetector", (6, 32), 1, 4000, 0),
    "recommend": Shape(
        "GRU, the best 20 of 100,000 items", "NextItemRanker", (100_000, 64, 128, 20), 1, 12, 0
    ),
}


class StreamShape(NamedTuple):
    about: str
    sizes: tuple[str, int, int, int]  # of `_models.LiveDenoiser`
    streams: int = 1


STREAM_SHAPES = {
    "tiny": StreamShape("a GRU of 32 units on 16 bands", ("GRU", 16, 32, 1)),
    "denoise": StreamShape("2 GRU layers of 256 units on 64 bands", ("GRU", 64, 256, 2)),
    "voice": StreamShape("an LSTM of 128 units on 64 bands", ("LSTM", 64, 128, 1)),
    "calls": StreamShape("denoise, with 256 streams", ("GRU", 64, 256, 2), 256),
}
_DECODER_KEYS = {"start", "step", "example"}
_OPTIONAL_DECODER_KEYS = {"bos_id", "eos_id", "pad_id", "scores", "prompt"}


def is_saved(name: str) -> bool:
    return name not in (*SHAPES, *STREAM_SHAPES) and os.path.isfile(name)


def require_known(name: str) -> None:
    if is_saved(name) and name.endswith(".py"):
        raise UsageError(f"name the function in {name} that returns the model, as {name}:FUNCTION")
    if name not in (*SHAPES, *STREAM_SHAPES) and not is_saved(name) and ":" not in name:
        raise UsageError(
            f"{name!r} is not a built-in shape ({', '.join(SHAPES)}, all), a saved model file, "
            "MODULE:FUNCTION or FILE.py:FUNCTION"
        )


def _namespace(place: str) -> Mapping[str, Any]:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UsageError(f"there is no file {place}")
    folder = os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    except Exception as error:
        raise UsageError(f"cannot import {place}: {brief(error)}") from error


def _from_factory(name: str) -> dict[str, Any]:
    import torch

    place, _, function = name.rpartition(":")
    torch.manual_seed(0)  # a factory may be called again, and must then give the same weights
    factory = _namespace(place).get(function)
    if not callable(factory):
        raise UsageError(f"{place} has no function {function!r}")
    try:
        pieces = factory()
    except Exception as error:
        raise UsageError(f"{name} raised {brief(error)}") from error
    keys = set(pieces) if isinstance(pieces, Mapping) else set()
    if keys - {"state"} != {"forward", "example"} and keys - _OPTIONAL_DECODER_KEYS != _DECODER_KEYS:
        found = f"the keys {', '.join(map(str, pieces))}" if keys else f"a {type(pieces).__name__}"
        raise UsageError(
            f"{name} must return a dict with forward and example, or with start, step and example "
            f"(and any of {', '.join(sorted(_OPTIONAL_DECODER_KEYS))}), but it returned {found}"
        )
    example = pieces["example"]
    return {**pieces, "example": example if isinstance(example, tuple) else (example,)}


def pieces_of(name: str) -> dict[str, Any]:
    """The PyTorch functions and example of a built-in shape or a factory."""
    if name not in SHAPES:
        return _from_factory(name)
    from ._models import build

    return build(SHAPES[name].kind, SHAPES[name].sizes, SHAPES[name].length)
