"""The file that holds a model or a state: safetensors, with a JSON description and a checksum.

The layout is written and read here, because the safetensors package copies every tensor, and aborts the
process when there is no memory for that.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import os
import secrets
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._errors import StrictError
from .._plan.ops import require

VERSION = 2
_HEADER_BYTES = 8
_DTYPES = {"BOOL": "?", "U8": "u1", "I32": "<i4", "I64": "<i8", "F32": "<f4", "F64": "<f8"}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


class Contents(NamedTuple):
    description: Any
    tensors: dict[str, np.ndarray]
    version: int


def raw(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).ravel().view(np.uint8).data


def checksum(kind: str, version: str, description: str, tensors: dict[str, np.ndarray]) -> str:
    names = sorted(tensors)
    layout = [(name, tensors[name].dtype.str, tensors[name].shape) for name in names]
    digest = hashlib.sha256(json.dumps([kind, version, description, layout]).encode())
    for name in names:
        digest.update(raw(tensors[name]))
    return digest.hexdigest()


def _parts(kind: str, description: Any, tensors: dict[str, np.ndarray]) -> list[bytes | memoryview]:
    """The header, and then each tensor's own memory."""
    fields = f"bigru_rt.{kind}", str(VERSION), json.dumps(description, separators=(",", ":"))
    metadata = dict(zip(("format", "version", "description"), fields), sha256=checksum(*fields, tensors))
    header: dict[str, Any] = {"__metadata__": metadata}
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0  # so that each is aligned
    for name in names:
        tensor, begin, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_BYTES)
    return [len(text).to_bytes(_HEADER_BYTES, "little"), text, *(raw(tensors[name]) for name in names)]


def pack(kind: str, description: Any, tensors: dict[str, np.ndarray]) -> bytes:
    return b"".join(_parts(kind, description, tensors))


def _read_header(kind: str, file: BinaryIO, size: int, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata, and each tensor's entry."""
    beginning = file.read(_HEADER_BYTES + 1)
    if beginning[_HEADER_BYTES:] not in (b"{", b""):
        raise ValueError(f"{name} is not a bigru_rt {kind} file")
    length = int.from_bytes(beginning[:_HEADER_BYTES], "little")
    if _HEADER_BYTES + length > size:
        raise ValueError(f"{name} is truncated: it ends after {size} bytes, within its header")
    with malformed(name, "is damaged"):
        text = beginning[_HEADER_BYTES:] + file.read(max(length - 1, 0))
        require(text.rstrip(b" ").endswith(b"}"), "its header does not end in a brace")
        header = json.loads(text)
        metadata = dict(header.pop("__metadata__", None) or {})
    if metadata.get("format") != f"bigru_rt.{kind}":
        raise ValueError(f"{name} is not a bigru_rt {kind} file: its format is {metadata.get('format')!r}")
    version = str(metadata.get("version"))
    if version.isdecimal() and len(version) < 10 and int(version) > VERSION:
        raise ValueError(
            f"{name} has format version {version}, newer than {VERSION}; upgrade bigru_rt to open it"
        )
    if version not in map(str, range(1, VERSION + 1)):
        raise ValueError(f"{name} is damaged: it has the format version {version[:20]!r}")
    return metadata, header


def _read_tensors(file: BinaryIO, entries: dict[str, Any], size: int) -> dict[str, np.ndarray]:
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, begin = np.dtype(_DTYPES[entry["dtype"]]), end
        end += math.prod(entry["shape"]) * dtype.itemsize
        require(entry["data_offsets"] == [begin, end], f"{name} is not where its header says")
        tensors[name] = np.empty(entry["shape"], dtype)
        file.readinto(raw(tensors[name]))  # type: ignore[attr-defined]
    require(end == size, "it goes on after its last tensor")
    return tensors


def _read(kind: str, file: BinaryIO, name: str) -> Contents:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    metadata, entries = _read_header(kind, file, size, name)
    with malformed(name, "is damaged"):
        needed = file.tell() + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    if needed > size:
        raise ValueError(f"{name} is truncated: it has {size} of {needed} bytes")
    with malformed(name, "is damaged"):
        tensors = _read_tensors(file, entries, size - file.tell())
        fields = metadata["format"], metadata["version"], metadata["description"]
        is_whole = checksum(*fields, tensors) == metadata["sha256"]
    if not is_whole:
        raise ValueError(f"{name} was altered or damaged: its checksum does not match")
    with malformed(name):
        return Contents(json.loads(metadata["description"]), tensors, int(metadata["version"]))


def unpack(kind: str, data: bytes, name: str) -> Contents:
    return _read(kind, io.BytesIO(data), name)


def load(path: str | os.PathLike[str], kind: str) -> Contents:
    with open(os.fspath(path), "rb") as file:
        return _read(kind, file if file.seekable() else io.BytesIO(file.read()), os.fspath(path))


@contextlib.contextmanager
def malformed(name: str, problem: str = "is malformed") -> Iterator[None]:
    """Whatever goes wrong while a file's contents are taken at their word is the file's fault."""
    try:
        yield
    except (ImportError, MemoryError, StrictError, Warning):  # these are about this machine
        raise
    except Exception as error:
        raise ValueError(f"{name} {problem}: {type(error).__name__}: {error}") from error


def save(path: str | os.PathLike[str], kind: str, description: Any, tensors: dict[str, np.ndarray]) -> None:
    """Atomically."""
    parts = _parts(kind, description, tensors)
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save {os.fspath(path)}: there is no folder {folder}")
    mode = os.stat(target).st_mode if os.path.exists(target) else None
    if mode is not None and not stat.S_ISREG(mode):
        error = IsADirectoryError if stat.S_ISDIR(mode) else OSError
        raise error(f"cannot save {os.fspath(path)}: it exists, and is not a regular file")
    scratch = os.path.join(folder, f".bigru-{secrets.token_hex(8)}.tmp")
    try:
        with open(scratch, "xb") as file:
            if mode is not None:
                os.chmod(scratch, mode & 0o777)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)
