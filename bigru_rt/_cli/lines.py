"""Numbered lines of text from bytes, whatever their encoding and line ends, as soon as they arrive."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

_READ_BYTES = 2**18
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_END_OF_FILE = "\x1a"  # DOS tools write one

# Undecodable bytes become a lone surrogate, as in `sys.argv`, so that the lines before them still count.
codecs.register_error("bigru_rt.mark", lambda error: ("\udcff", error.end))


class Line(NamedTuple):
    place: str  # for messages: "words.txt, line 3"
    text: str


class Block(NamedTuple):
    """What one read gave. The next read may have to wait, so these lines are answered first."""

    lines: list[Line]
    size: int  # in bytes


def _encoding_of(head: bytes, named: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if named:
        return named
    # Without a mark, UTF-16 shows in the zero byte of each space, digit, line end and Latin letter.
    even, odd = head[::2].count(0), head[1::2].count(0)
    wide_ends = max(head.count(b"\n\0"), head.count(b"\0\n"))
    is_wide = 2 * wide_ends > head.count(b"\n") or 4 * max(even, odd) >= len(head) > 0
    return "utf-8" if not is_wide else "utf-16-le" if odd > even else "utf-16-be"


def _head(stream: Any) -> bytes:
    """Enough to tell the encoding, without waiting for more than one line."""
    head = b""
    while len(head) < 4 and b"\n" not in head and (more := stream.read1(_READ_BYTES)):
        head += more
    return head


def read_blocks(stream: Any, name: str, encoding: str | None = None) -> Iterator[Block]:
    """Blank lines are counted, and left out."""
    data = _head(stream)
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(_encoding_of(data, encoding))("bigru_rt.mark"), translate=True
    )
    unfinished: list[str] = []
    count = 0
    while True:
        *texts, rest = (decoder.decode(data, final=not data) + "\n" * (not data)).split("\n")
        if texts:
            texts[0] = "".join([*unfinished, texts[0]])
            unfinished.clear()
        unfinished.append(rest)
        # Files that were joined with `cat` have a mark in the middle.
        cleaned = enumerate((text.lstrip("\ufeff").rstrip(_END_OF_FILE) for text in texts), count + 1)
        yield Block([Line(f"{name}, line {k}", text) for k, text in cleaned if text.strip()], len(data))
        count += len(texts)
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
