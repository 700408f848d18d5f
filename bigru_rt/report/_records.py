"""Split an event file into events, stepping over damage.

TensorBoard's own loader stops at the first bad record without saying where, so the framing is read
here: a length (8 bytes), its checksum (4), the event, and its checksum (4).
"""

import mmap
import re
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
# The last non-zero byte of a length, which leaves at least four zero bytes after it.
_END_OF_LENGTH = re.compile(rb"[^\0]\0{4}")
_MEDIA_BYTES = 1024
_MEDIA_PLUGINS = {"images", "audio", "histograms", "mesh"}
_LISTED_FAULTS = 5


def read_events(path: Path, warn: Callable[[str], None]) -> Iterator[Event]:
    """Yield each intact event. ``warn`` hears the byte offset of what is not."""
    if path.stat().st_size == 0:
        warn("the file is empty (it ends at byte offset 0)")
        return
    faults = 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset = 0
        while offset < len(data):
            event, end = _record_at(data, offset)
            if event is not None:
                yield event
                offset = end
                continue
            resume = _next_record(data, offset + 1)
            if resume == len(data) and end > len(data):
                warn(f"cut off at byte offset {offset}; the records before it were read")
            elif (faults := faults + 1) <= _LISTED_FAULTS:
                warn(f"damaged at byte offset {offset}; skipped {resume - offset} bytes and read the rest")
            offset = resume
    if faults > _LISTED_FAULTS:
        warn(f"damaged in {faults - _LISTED_FAULTS} more places")


def _record_at(data: mmap.mmap, offset: int) -> tuple[Event | None, int]:
    """The event, if it is intact, and where the record ends as far as its header can be trusted."""
    start = offset + _HEADER.size
    if start > len(data):
        return None, start
    length, checksum = _HEADER.unpack_from(data, offset)
    if checksum != _length_checksum(length):
        return None, start
    end = start + length + _FOOTER.size
    if end > len(data):
        return None, end
    payload = data[start : start + length]
    try:
        event = Event.FromString(payload)
    except (DecodeError, UnicodeDecodeError):
        return None, end
    # The checksum is pure Python: on pictures that nobody reads it would take nearly all the time.
    if length > _MEDIA_BYTES and _is_media(event):
        return event, end
    intact = masked_crc32c(payload) == _FOOTER.unpack_from(data, start + length)[0]
    return (event if intact else None), end


def _next_record(data: mmap.mmap, start: int) -> int:
    """The offset of the first intact record from ``start`` on, or the end of the file."""
    while match := _END_OF_LENGTH.search(data, start):
        last = match.start()
        for offset in range(max(last - 3, start), last + 1):
            if _record_at(data, offset)[0] is not None:
                return offset
        start = last + 1
    return len(data)


@lru_cache(maxsize=4096)
def _length_checksum(length: int) -> int:
    return masked_crc32c(length.to_bytes(8, "little"))


def _is_media(event: Event) -> bool:
    if not event.summary.value:
        return event.WhichOneof("what") in ("graph_def", "meta_graph_def")
    return all(
        value.WhichOneof("value") in ("image", "audio", "histo")
        or value.metadata.plugin_data.plugin_name in _MEDIA_PLUGINS
        for value in event.summary.value
    )
