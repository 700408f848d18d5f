import itertools
import json

import pytest

pytest.importorskip("tensorboard")
pytest.importorskip("matplotlib")

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from bigru_rt.report import training_report


class Log:
    """An event file written record by record, on a clock that ticks once a record."""

    def __init__(self, path, clock):
        self.path, self.clock = path, clock
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = path.open("wb", buffering=0)
        self.event(file_version="brain.Event:2")

    @property
    def size(self):
        return self.file.tell()

    def event(self, **fields):
        RecordWriter(self.file).write(Event(wall_time=next(self.clock), **fields).SerializeToString())
        return self

    def scalar(self, tag, step, value):
        return self.event(step=step, summary=Summary(value=[Summary.Value(tag=tag, simple_value=value)]))

    def curve(self, tag, values):
        """Log a list at steps 0, 1, 2..., or a dict of values by step."""
        for step, value in values.items() if isinstance(values, dict) else enumerate(values):
            self.scalar(tag, step, value)
        return self

    def config(self, tag, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=2)
        return self.event(summary=text_pb(f"{tag}/text_summary", text))

    def purge(self, step):
        return self.event(step=step, session_log=SessionLog(status=SessionLog.START))


@pytest.fixture
def log(tmp_path):
    """Open a new event file in a sub-folder of ``tmp_path``."""
    clock = itertools.count(1_700_000_000)
    logs = []

    def open_log(folder=""):
        logs.append(Log(tmp_path / folder / f"events.out.tfevents.{next(clock)}.host", clock))
        return logs[-1]

    yield open_log
    for opened in logs:
        opened.file.close()


@pytest.fixture
def report(tmp_path):
    """The report's data for ``tmp_path``, after a trip through strict JSON."""
    return lambda **tags: json.loads(json.dumps(training_report(tmp_path, **tags).data, allow_nan=False))
