"""Cuts text into tokens that go on from other tokens.

Encoded alone, text would begin like a new one: with a space of its own, or as a new word.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from .context import Context
from .library import Library
from .spellings import REPLACEMENT

Vocabulary = Callable[[], Mapping[bytes, int]]  # the tokens by what they add within a text


def _longest_matches(text: str, vocabulary: Vocabulary) -> list[int]:
    rest, tokens = text.encode(), []
    while rest:
        by_spelling = vocabulary()
        end = next((end for end in range(len(rest), 0, -1) if rest[:end] in by_spelling), None)
        if end is None:
            raise ValueError(f"no tokens spell {text!r}")
        tokens.append(by_spelling[rest[:end]])
        rest = rest[end:]
    return tokens


def _after_lead(library: Library, lead: str, text: str, vocabulary: Vocabulary) -> list[int]:
    before, whole = library.encode(lead), library.encode(lead + text)
    if whole[: len(before)] == before:
        return whole[len(before) :]
    # A token spans the joint. Its share of the text is spelled apart, since the lead is already fed.
    said = library.decode(before, skip_special=False)
    for end in range(1, min(len(whole), 2 * len(before) + 4) + 1):
        read = library.decode(whole[:end], skip_special=False)
        if read.startswith(said) and not read.endswith(REPLACEMENT):
            return _longest_matches(read[len(said) :], vocabulary) + whole[end:]
    raise ValueError("the text changes how its lead reads")


def encode_after(library: Library, context: Context, text: str, vocabulary: Vocabulary) -> list[int]:
    lead = library.decode(list(context.tokens), skip_special=False)
    if not lead:
        return library.encode(text)
    if context.ends_in_space and not lead[-1].isspace():
        lead += " "
    # Where no token can join the two, as with whole words, the text begins with a new word.
    with contextlib.suppress(ValueError):
        return _after_lead(library, lead, text, vocabulary)
    return library.encode(text)
