"""All that it takes to compile a model for streams, and to compile it again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..._capture.batch_axes import outputs
from ..._capture.capture import Captured, MakeEngine
from ..._capture.streams import StreamedModel, capture_stream, whole_signal
from ..._capture.user_model import UserModel
from ..._signature import Signature
from ..example import read_example
from ..source import ModelSource


@dataclass(frozen=True)
class StreamSource(ModelSource):
    first_state: tuple[Any, ...] = ()  # empty unless the model takes its state as an argument

    @staticmethod
    def of_model(model: Callable[..., Any], first_state: tuple[Any, ...], example: Any) -> StreamSource:
        rows, axes = read_example(example, [whole_signal(model, first_state)], outputs)
        if not rows[0]:
            raise ValueError("example is empty")
        count = len(example[0] if isinstance(example, tuple) else example)
        return StreamSource("stream", (model,), rows, Signature(()), axes, count, first_state)

    def _captured(self, make: MakeEngine) -> tuple[Captured, UserModel]:
        model = StreamedModel(
            self.functions[0], self.first_state, self.rows, self.batch_axes, self.example_rows
        )
        found, user_model = capture_stream(model, make)
        return replace(found, signature=replace(found.signature, is_stream=True)), user_model
