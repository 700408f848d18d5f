"""Notices PyTorch operations that compiled code runs without going through Python."""

from __future__ import annotations

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from .aliases import Aliases, unsupported
from .arguments import unwatched
from .host_calls import tensors_in
from .trace import Trace, Unsupported, user_line


class HiddenCalls(TorchDispatchMode):
    """Without it, their results would be taken for constants. The recorder turns it off for what it sees."""

    def __init__(self, trace: Trace, aliases: Aliases) -> None:
        super().__init__()
        self._trace, self._aliases = trace, aliases

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would spend seconds on importing it

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aliases = self._aliases
        with unwatched():
            result = function(*args, **(kwargs or {}))
            known = (x for x in tensors_in([args, kwargs]) if aliases.knows(x))
            if all(self._trace.is_constant(aliases.read(x)) for x in known):
                return result
            reason = f"{function} is run by TorchScript or other compiled code at {user_line()}"
            outputs = tensors_in(result)
            if not outputs or function._schema.is_mutable:
                raise Unsupported(reason)
            for tensor in outputs:
                if not aliases.knows(tensor):
                    aliases.define(tensor, unsupported(reason, tuple(tensor.shape)))
            return result
