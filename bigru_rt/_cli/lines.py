"""Numbered lines of text from bytes, whatever their line ends, as soon as they arrive."""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

_READ_BYTES = 2**18
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_END_OF_FILE = "\x1a"  # DOS tools write one

# Undecodable bytes become a lone surrogate, as in `sys.argv`, so that the lines before them still count.
codecs.register_error("bigru_rt.mark", lambda error: ("\udcff", error.end))


class Line(NamedTuple):
    place: str  # for messages: "words.txt, line 3"
    text: str
    position: float  # how much of the source has been read with it
    may_wait: bool  # whether the next line may be slow to come, so that this one must be answered first


def _encoding_of(head: bytes, named: str | None) -> str:
    """Only Unicode is recognised: a wrong guess at a code page would change the text silently."""
    # It goes by a byte-order mark or an ASCII character's zero bytes. In any script a line's end is one.
    start, line_end = head.ljust(4), head[head.find(b"\n") // 2 * 2 :][:2]
    first, second = json.detect_encoding(start), json.detect_encoding(line_end)
    return first if first in _MARKED else named or (first if second == "utf-8" else second)


def read_lines(stream: Any, name: str, encoding: str | None = None) -> Iterator[Line]:
    data = b""
    while len(data) < 4 and b"\n" not in data and (more := stream.read1(_READ_BYTES)):
        data += more
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(_encoding_of(data, encoding))("bigru_rt.mark"), translate=True
    )
    unfinished: list[str] = []
    count = position = 0
    while True:
        *texts, rest = (decoder.decode(data, final=not data) + "\n" * (not data)).split("\n")
        if texts:
            texts[0] = "".join([*unfinished, texts[0]])
            unfinished.clear()
        unfinished.append(rest)
        # Files that were joined with `cat` have a mark in the middle.
        texts = [text.lstrip("\ufeff").rstrip(_END_OF_FILE) for text in texts]
        for k, text in enumerate(texts, 1):
            read = position + len(data) * k / len(texts)
            yield Line(f"{name}, line {count + k}", text, read, may_wait=k == len(texts))
        count, position = count + len(texts), position + len(data)
        if not data:
            return
        data = stream.read1(_READ_BYTES)


def require_text(text: str) -> None:
    if "\0" in text:
        raise ValueError("it holds a zero byte, so it is not text; if it is, name its --encoding")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it cannot be decoded; name its encoding, as in --encoding cp1252") from None
