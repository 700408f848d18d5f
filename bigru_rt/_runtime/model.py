"""A compiled model: its plan, the engine that runs it, and how it reads what it is given."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backends.interface import Batch
from .._backends.native import NativeEngine
from .._fallback import FallbackEngine, Options
from .._files import container, fingerprint
from .._files.model_file import SavedModel
from .._plan.graph import Plan
from .._plan.ops.noise import noise_keys
from .._plan.optimise import optimise
from .._plan.streaming import FramePlan, NotCausal
from .._signature import Signature
from .._text import Context, Tokenizer, missing_tokenizer, texts_in
from .arrays import as_array
from .inputs import InputReader
from .limits import Limits, check_limit
from .settings import draw_seed, settings_parser

if TYPE_CHECKING:
    from .._fallback.replay import Replay
    from .source import ModelSource


class CompiledModel:
    def __init__(
        self,
        signature: Signature,
        unoptimised_plan: Plan | None,
        options: Options,
        notes: Sequence[str] = (),
        fallback_reasons: Sequence[str] = (),
        replay: Replay | None = None,
        source: ModelSource | None = None,
        branches: Sequence[Plan] = (),
    ) -> None:
        self.signature, self.unoptimised_plan, self.notes = signature, unoptimised_plan, list(notes)
        self.source = source
        self.plan = unoptimised_plan and optimise(unoptimised_plan)
        self.engine = FallbackEngine(signature, self.plan, options, replay, fallback_reasons, branches)
        self.limits = Limits()
        self.tokenizer: Tokenizer | None = None
        self.source_tokenizer: Tokenizer | None = None
        self.reader = InputReader(signature.inputs)
        self.reader.takes_ids &= not signature.draws_noise
        self.parse_settings = settings_parser(options.backend)
        self._fingerprints: dict[int, str] = {}

    @property
    def options(self) -> Options:
        return self.engine.options

    @cached_property
    def frame_plan(self) -> FramePlan:
        """A forward pass in its streaming form. Raises NotCausal if it has none."""
        if self.plan is None:
            raise NotCausal("it runs in its own code")
        if self.signature.draws_noise:
            raise NotCausal("it draws random numbers")
        return FramePlan(self.plan)

    @staticmethod
    def from_saved(saved: SavedModel, options: Options, name: str) -> CompiledModel:
        with container.malformed(name, "cannot be loaded"):
            model = CompiledModel(saved.signature, saved.plan, options, saved.notes, branches=saved.branches)
        placement = model.engine.placement
        if (
            model.plan
            and placement
            and isinstance(placement.engine, NativeEngine)
            and not saved.signature.is_stream
        ):
            placement.engine.take_over_weights(saved.plan, model.plan, *saved.branches)
        model.tokenizer, model.source_tokenizer = saved.tokenizer, saved.source_tokenizer
        return model

    def saved(self) -> SavedModel:
        if reason := self.why_unsavable():
            raise ValueError(f"the model cannot be saved, because a file holds no code: {reason}")
        assert self.unoptimised_plan is not None
        return SavedModel(
            self.signature,
            self.unoptimised_plan,
            self.options.precision,
            self.notes,
            branches=self.engine.branches,
        )

    def why_unsavable(self) -> str | None:
        if self.unoptimised_plan is None:
            return next(iter(self.engine.reasons), "the model runs in its own code")
        labels = dict.fromkeys(node["label"] for node in self.unoptimised_plan.nodes if node.op == "host")
        return f"it needs PyTorch for {', '.join(labels)}" if labels else None

    def fingerprint(self, version: int) -> str:
        """Of the weights, for a state file. It is the same for a model and its file, wherever they run."""
        if version not in self._fingerprints:
            if self.unoptimised_plan is not None and not self.why_unsavable():
                self._fingerprints[version] = fingerprint.of_plan(self.unoptimised_plan, version)
            else:
                assert self.engine.replay is not None
                weights = [as_array(weight, "a weight") for weight in self.engine.replay.weights(version)]
                self._fingerprints[version] = fingerprint.of_weights(weights, version)
        return self._fingerprints[version]

    def tokenizer_for(self, what: str, source: bool = False) -> Tokenizer:
        tokenizer = (self.source_tokenizer if source else None) or self.tokenizer
        if tokenizer is None:
            raise missing_tokenizer(what)
        return tokenizer

    def read(self, values: Sequence[Any]) -> tuple[Batch, Any]:
        """The inputs, checked, and the device for results: None for NumPy."""
        if (self.tokenizer or self.source_tokenizer) and len(values) == len(self.signature.inputs):
            values = [
                self.encoded(x, spec.name, source=True) for x, spec in zip(values, self.signature.inputs)
            ]
        batch, device = self.reader.read(values, self.limits)
        if batch.misfit and self.engine.refusal:
            raise ValueError(batch.misfit)
        return batch, device

    def seeded(self, batch: Batch, seed: Any, numbers: np.ndarray | None = None) -> Batch:
        """With each row's key, if the model draws. `numbers` are the rows' places in a larger batch."""
        needs_keys = self.signature.draws_noise and (self.plan is not None or seed is not None)
        if needs_keys or seed is not None:
            records, streams_count_up, _ = self.parse_settings({"seed": seed}, len(batch), True, draw_seed)
        if needs_keys:
            places = np.arange(len(batch)) if numbers is None else numbers
            streams = (places * streams_count_up).astype(np.uint64)
            batch.columns = [
                *batch.columns[: len(self.signature.inputs)],
                noise_keys(records["seed"], streams),
            ]
        return batch

    def encoded(self, value: Any, name: str, source: bool = False, after: Sequence[Context] = ()) -> Any:
        """Token ids for a text or a list of texts; anything else as it is. `after` has one context a row."""
        texts = texts_in(value)
        if texts is None:
            return value
        tokenizer, most = self.tokenizer_for(f"text as {name}", source), self.limits.max_length
        check_limit(self.limits, "max_rows", len(texts), f"the number of rows of {name}")
        if source:
            return [np.array(tokenizer.encode_input(text, most, name), np.int64) for text in texts]
        return [np.array(ids, np.int64) for ids in tokenizer.encode_rows(after, texts, most, name)]
