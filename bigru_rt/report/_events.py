"""Take the scalars and the configuration out of one event file."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray

from ._config import HPARAMS_TAG, SECTION_OF_TAG, parse_config
from ._records import read_events
from ._series import Point, Session


@dataclass
class EventFile:
    path: Path
    first_event: float = math.inf
    last_event: float = 0.0
    modified: float = 0.0
    sessions: list[Session] = field(default_factory=lambda: [Session()])
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by tag
    warnings: list[str] = field(default_factory=list)


def read_file(path: Path) -> EventFile:
    file = EventFile(path)
    plugins: dict[str, str] = {}
    try:
        file.modified = path.stat().st_mtime
        for event in read_events(path, file.warnings.append):
            _take_event(file, event, plugins)
    except OSError as error:
        file.warnings.append(f"cannot be read ({error.strerror})")
    return file


def _take_event(file: EventFile, event: Event, plugins: dict[str, str]) -> None:
    if math.isfinite(event.wall_time):
        file.first_event = min(file.first_event, event.wall_time)
        file.last_event = max(file.last_event, event.wall_time)
    if event.session_log.status == SessionLog.START:
        file.sessions.append(Session(purge_step=event.step))
    for value in event.summary.value:
        # Writers may name the plugin on a tag's first value only.
        plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
        try:
            if (number := _scalar(value, plugin)) is not None:
                file.sessions[-1].points.append((value.tag, Point(event.step, number, event.wall_time)))
            elif value.tag == HPARAMS_TAG:
                file.configs[HPARAMS_TAG] = _hyperparameters(value)
            elif (tag := value.tag.removesuffix("/text_summary").lower()) in SECTION_OF_TAG:
                for text in value.tensor.string_val[:1]:
                    file.configs[tag] = parse_config(tag, text.decode(errors="replace"))
        except (ValueError, TypeError, KeyError, DecodeError) as error:
            if (warning := f"left out '{value.tag}': {error}") not in file.warnings:
                file.warnings.append(warning)


def _scalar(value: Summary.Value, plugin: str) -> float | None:
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return value.simple_value
    if kind != "tensor" or plugin not in ("scalars", "") or value.tensor.dtype == types_pb2.DT_STRING:
        return None
    if any(dimension.size != 1 for dimension in value.tensor.tensor_shape.dim):
        return None
    return float(make_ndarray(value.tensor).item())


def _hyperparameters(value: Summary.Value) -> dict[str, Any]:
    logged = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info.hparams
    settings = {}
    for name, entry in sorted(logged.items()):
        kind = entry.WhichOneof("kind")
        setting = getattr(entry, kind) if kind in ("number_value", "string_value", "bool_value") else None
        # The format has no integers.
        settings[name] = int(setting) if isinstance(setting, float) and setting.is_integer() else setting
    return settings
