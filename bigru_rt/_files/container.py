"""The file that holds a model or a state: safetensors, with a JSON description and a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from .._errors import StrictError

VERSION = 1
_HEADER_BYTES = 8


def raw(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).ravel().view(np.uint8).data


def checksum(kind: str, version: str, description: str, tensors: dict[str, np.ndarray]) -> str:
    names = sorted(tensors)
    layout = [(name, tensors[name].dtype.str, tensors[name].shape) for name in names]
    digest = hashlib.sha256(json.dumps([kind, version, description, layout]).encode())
    for name in names:
        digest.update(raw(tensors[name]))
    return digest.hexdigest()


def pack(kind: str, description: Any, tensors: dict[str, np.ndarray]) -> bytes:
    fields = f"bigru_rt.{kind}", str(VERSION), json.dumps(description, separators=(",", ":"))
    metadata = dict(zip(("format", "version", "description"), fields), sha256=checksum(*fields, tensors))
    return safetensors.numpy.save(tensors, metadata)


def _check_beginning(kind: str, data: bytes, name: str) -> None:
    if data[_HEADER_BYTES : _HEADER_BYTES + 1] not in (b"{", b""):
        raise ValueError(f"{name} is not a bigru_rt {kind} file")


def unpack(kind: str, data: bytes, name: str) -> tuple[Any, dict[str, np.ndarray]]:
    end = _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES], "little")
    _check_beginning(kind, data, name)
    if end > len(data):
        raise ValueError(f"{name} is truncated: it ends after {len(data)} bytes, within its header")
    with malformed(name, "is damaged"):
        header = json.loads(data[_HEADER_BYTES:end])
        metadata = dict(header.pop("__metadata__", None) or {})
        size = end + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if metadata.get("format") != f"bigru_rt.{kind}":
        raise ValueError(f"{name} is not a bigru_rt {kind} file: its format is {metadata.get('format')!r}")
    version = str(metadata.get("version"))
    if version.isdecimal() and len(version) < 10 and int(version) > VERSION:
        raise ValueError(
            f"{name} has format version {version}, newer than {VERSION}; upgrade bigru_rt to open it"
        )
    if version != str(VERSION):
        raise ValueError(f"{name} is damaged: it has the format version {version[:20]!r}")
    if size > len(data):
        raise ValueError(f"{name} is truncated: it has {len(data)} of {size} bytes")
    with malformed(name, "is damaged"):
        tensors = safetensors.numpy.load(data)
        is_whole = (
            checksum(metadata["format"], version, metadata["description"], tensors) == metadata["sha256"]
        )
    if not is_whole or data[_HEADER_BYTES:end].rstrip(b" ")[-1:] != b"}":
        raise ValueError(f"{name} was altered or damaged: its checksum does not match")
    with malformed(name):
        return json.loads(metadata["description"]), tensors


@contextlib.contextmanager
def malformed(name: str, problem: str = "is malformed") -> Iterator[None]:
    """Whatever goes wrong while a file's contents are taken at their word is the file's fault."""
    try:
        yield
    except (ImportError, MemoryError, StrictError, Warning):  # these are about this machine
        raise
    except Exception as error:
        raise ValueError(f"{name} {problem}: {type(error).__name__}: {error}") from error


def read(kind: str, path: str | os.PathLike[str]) -> bytes:
    with open(os.fspath(path), "rb") as file:
        _check_beginning(kind, file.peek(_HEADER_BYTES + 1), os.fspath(path))  # a foreign file may be huge
        return file.read()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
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
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)
