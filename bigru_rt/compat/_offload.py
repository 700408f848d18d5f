"""Keep frozen weights on the CPU, and lend them to the device for the length of a `forward`.

A copy is made when a running `forward` reads the attribute. That also serves a module that reads a
child's weight without calling the child, as tied embeddings and `nn.MultiheadAttention` do.
"""

import itertools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from bigru_rt.compat._nested import leaves


class _Loan(NamedTuple):
    device: torch.device
    copies: dict[torch.Tensor, torch.Tensor]


_current_loan: ContextVar[_Loan | None] = ContextVar("current_loan", default=None)


class _LendingParameters(dict[str, Any]):
    """A module's table of parameters. Attributes index it; `parameters()` and `state_dict()` do not."""

    offloaded: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> Any:
        weight = super().__getitem__(name)
        loan = _current_loan.get()
        if loan is None or weight is None or name not in self.offloaded:
            return weight
        if weight not in loan.copies:
            loan.copies[weight] = weight.to(loan.device)
        return loan.copies[weight]


class _BorrowingForward:
    """Stands in for `forward`. Hooks would not do: Ctrl-C skips the one that would end the loan."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.__wrapped__: Callable[..., Any] = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = _current_loan.set(_Loan(self._device_for((args, kwargs)), {}))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _current_loan.reset(token)
            if isinstance(self._module, nn.RNNBase):
                _drop_cached_copies(self._module)

    def _device_for(self, arguments: Any) -> torch.device:
        inputs = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Tensor)]
        for tensor in itertools.chain(inputs, self._module.parameters(), self._module.buffers()):
            if not tensor.is_cpu:
                return tensor.device
        caller = _current_loan.get()
        return caller.device if caller is not None and not inputs else torch.device("cpu")


def offload_frozen(model: nn.Module) -> int:
    """Move the parameters that need no gradient to the CPU, and return their number of elements."""
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    frozen = {weight for weight in model.parameters() if _is_frozen_on_device(weight)}
    scripted = {
        weight
        for module in model.modules()
        if isinstance(module, torch.jit.ScriptModule)
        for weight in module.parameters()
    }
    if frozen & scripted:
        warnings.warn(
            "the weights of TorchScript modules stay on the device: they could not run from the CPU",
            RuntimeWarning,
            stacklevel=3,
        )
        frozen -= scripted
    if not frozen:
        return 0

    for module in modules:
        if names := {name for name, weight in module._parameters.items() if weight in frozen}:
            table = _LendingParameters(module._parameters)
            table.offloaded = frozenset(names).union(getattr(module._parameters, "offloaded", ()))
            module._parameters = table
        if not isinstance(module.forward, _BorrowingForward):
            module.forward = _BorrowingForward(module)
    count = sum(weight.numel() for weight in frozen)
    moving = frozen | {weight.grad for weight in frozen if weight.grad is not None}
    # This is how Module.to moves weights: ties hold, and recurrent layers update their caches.
    model._apply(lambda tensor: tensor.cpu() if tensor in moving else tensor)
    return count


def _is_frozen_on_device(weight: torch.Tensor) -> bool:
    return not (weight.requires_grad or weight.is_cpu or weight.is_meta)


def _drop_cached_copies(layer: nn.RNNBase) -> None:
    """A recurrent layer keeps a list of the weights that it last used, which would pin the copies."""
    token = _current_loan.set(None)
    try:
        layer._init_flat_weights()
    finally:
        _current_loan.reset(token)
