"""The copy of a model that is recorded."""

from __future__ import annotations

import builtins
import sys
import types
from typing import Any

from torch import nn

from .. import bytecode
from ..sandbox.survey import PrivateModule
from ..torchscript import InterpretingCopier
from . import words
from .calls import followed


class FollowingGlobals(dict[str, Any]):
    """Gives the code a followed form of each function that it is about to call.

    Only callees are replaced, so `isinstance(n, int)` and `x.type(torch.FloatTensor)` see the real ones.
    """

    def __getitem__(self, name: str) -> Any:
        value = self.get(name, vars(builtins).get(name, self))
        if value is self:
            raise KeyError(name)
        caller = sys._getframe(1)
        attributes = bytecode.callees(caller.f_code).get(caller.f_lasti)
        if attributes is None:
            return followed(len) if value is len else value
        callee = value
        for attribute in attributes:
            if not isinstance(callee, (types.ModuleType, PrivateModule)):
                return value
            callee = getattr(callee, attribute)
        replacement = followed(callee)
        if replacement is callee:
            return value
        for attribute in reversed(attributes):
            replacement = types.SimpleNamespace(**{attribute: replacement})
        return replacement


class FollowingCopier(InterpretingCopier):
    def finish(self, instance: Any) -> None:
        if isinstance(instance, nn.RNNBase):
            # Its check reads a packed batch's size as a plain number. The rule checks the same sizes.
            vars(instance)["check_forward_args"] = lambda *_: None

    def new_globals(self) -> dict[str, Any]:
        return FollowingGlobals()

    def copy(self, value: Any) -> Any:
        return self.table(value) if type(value) is str else super().copy(value)

    def container(self, value: Any) -> Any:
        return words.as_table(value) or super().container(value)

    def table(self, value: Any) -> Any:
        return words.as_table(value) or value
