"""All that it takes to compile a model for streams, and to compile it again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..._capture.batch_axes import outputs
from ..._capture.capture import Captured, MakeEngine
from ..._capture.host_calls import tensors_in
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
        values = example if isinstance(example, tuple) else (example,)
        if tensors_in(first_state):  # it may be for all rows, and then the model cannot show where they are
            values = tuple([*x] if getattr(x, "ndim", 0) else x for x in values)
        rows, axes = read_example(values, [whole_signal(model, first_state)], outputs)
        if not rows[0]:
            raise ValueError("example is empty")
        return StreamSource("stream", (model,), rows, Signature(()), axes, len(values[0]), first_state)

    def _captured(self, make: MakeEngine) -> tuple[Captured, UserModel]:
        model = StreamedModel(
            self.functions[0], self.first_state, self.rows, self.batch_axes, self.example_rows
        )
        found, user_model = capture_stream(model, make)
        return replace(found, signature=replace(found.signature, is_stream=True)), user_model
