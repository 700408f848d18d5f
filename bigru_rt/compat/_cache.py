"""One compiled form of each model, made again when the model has changed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._api.core import Core, warn
from .._api.engines import Options, on_cpu
from .._backends import native
from .._capture.capture import Captured, Precedent, capture
from .._capture.own_loop import NoStepFound
from .._capture.probes import Row
from .._capture.subjects import Subject
from .._nests import leaves
from .._plan import ops
from .._plan.causal import NotCausal, as_decoder
from .._signature import Signature

_PLAIN = (int, float, str, bool, type(None))
_MOST_FORMS = 8  # for one model; each holds a copy of its weights


def _bytes_of(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.detach().numpy()
    except (TypeError, RuntimeError):  # on a GPU, or of a dtype that NumPy lacks
        return tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()


def _identity(model: nn.Module) -> Hashable:
    """Reads every weight, because an edit through `weight.data` leaves no other trace."""
    tensors: list[Tensor] = []
    facts: list[Any] = []
    for module in model.modules():
        own = vars(module)
        found = [*module._parameters.values(), *module._buffers.values(), *own.values()]
        for name, value in own.items():  # settings may be in a list, a dict or a config object
            if name[0] != "_" and type(value) not in _PLAIN:
                found += [leaf for _, leaf in leaves(value, "", objects=True, depth=3)]
        tensors += [value for value in found if isinstance(value, Tensor)]
        facts += [id(module), *module._forward_hooks, *module._forward_pre_hooks, id(own.get("forward"))]
        facts += [value for value in found if type(value) in _PLAIN and value == value]
    arrays = [_bytes_of(tensor) for tensor in tensors]
    if native.unavailable_reason():
        contents: Hashable = tuple(hash(array.tobytes()) for array in arrays)
    else:
        contents = native.fingerprint(arrays, native.default_threads())
    return contents, *facts, *((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


@dataclass
class Form:
    """Holds nothing of the model's, so that it can be freed. Without a core, callers call the model."""

    identity: Hashable
    core: Core | None
    precedent: Precedent | None
    told: set[str]

    @cached_property
    def decoder(self) -> Core | None:
        """A forward pass over token ids as a decoder, where that is provably the same function."""
        if self.core is None or self.core.plain is None:
            return None
        try:
            plan = as_decoder(self.core.plain)
        except NotCausal:
            return None
        (vocabulary,) = ops.concrete(plan.steps[0].scores.shape, ())
        return Core(Signature((), vocabulary=vocabulary), plan, self.core.options)

    def tell(self, reason: str) -> None:
        if reason not in self.told:
            self.told.add(reason)
            warn(f"falling back: {reason}. The results are the same, but slower")


_forms: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Form]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def _captured(
    subject: Subject, row: Row, signature: Signature, options: Options, old: Form | None
) -> Captured:
    return capture(
        subject, [row], signature, lambda plan: on_cpu(plan, options).engine, old.precedent if old else None
    )


def compiled(
    model: nn.Module,
    key: Hashable,
    example: Callable[[], Row],
    subject: Callable[[Row], Subject],
    signature: Signature | None = None,
    objection: Callable[[Core, Row], str | None] = lambda core, row: None,
) -> Form:
    """The model's form for the use that `key` names. `objection` may turn down a plan that verified."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    identity = _identity(model)
    with _lock:
        forms = _forms.setdefault(model, {})
        old = forms.get(key)
        if old is not None and old.identity == identity:
            return old
        if old is not None and old.core is None:  # other weights will not make it recordable
            forms[key] = replace(old, identity=identity)
            return forms[key]
        device = next(model.parameters(), torch.empty(0)).device
        options, row = Options(str(device) if device.type == "cuda" else "cpu"), example()
        form = Form(identity, None, None, old.told if old else set())
        try:
            found = _captured(subject(row), row, signature or Signature(()), options, old)
            reasons = list(found.shortfalls)
            if found.plan is not None:
                core = Core(found.signature, found.plan, options, found.notes)
                if reason := objection(core, row):
                    reasons.append(reason)
                else:
                    form.core, form.precedent = core, found.precedent
        except NoStepFound:
            reasons = ["no decoding step was found in the generator"]
        except ValueError as error:
            cause = error.__cause__ or error  # these callers gave no `example`
            raise ValueError(f"the model fails on this input: {type(cause).__name__}: {cause}") from cause
        if len(forms) >= _MOST_FORMS and old is None:
            del forms[next(iter(forms))]
        forms[key] = form
    if reasons:
        form.tell("; ".join(reasons))
    return form
