"""PyTorch's random draws as functions of a key, so that a plan can be recorded from them and checked.

While `KeyedNoise` is on, each draw is spelled in ordinary operations on one primitive, `uniform_noise`.
The draws have PyTorch's distributions, but not its numbers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from .._plan.ops.noise import noise_levels
from .arguments import name_of, unwatched

_GAMMA_TRIES = 8  # each is accepted with a chance above 0.95
_STEADY_LEVEL = 0.83  # dropout keeps what draws this
TRIAL_KEY = (1.0, 2.0, 3.0, 0.0)  # with which a model is recorded and verified
_ABOUT_THE_RESULT = ("dtype", "device", "layout", "requires_grad", "pin_memory", "memory_format")


def uniform_noise(key: Tensor, size: Sequence[int]) -> Tensor:
    """`ops.uniform` in PyTorch. The recorder sees it as one call."""
    if has_torch_function((key,)):
        return handle_torch_function(uniform_noise, (key,), key, size)
    levels = noise_levels(key.long(), torch.arange(math.prod(size), device=key.device))
    return (levels.float() / 2**24).reshape(tuple(size))


def _size(dims: tuple[Any, ...], size: Any) -> Sequence[int]:
    return size if size is not None else dims[0] if dims and isinstance(dims[0], Sequence) else dims


def _standard_normal(uniform: Callable[[], Tensor]) -> Tensor:
    return (uniform().log() * -2).sqrt() * (uniform() * (2 * math.pi)).cos()


class _Draws:
    """Each public method stands for the PyTorch function of its name."""

    def __init__(self, key: Tensor | None) -> None:
        self._key = key

    def _uniform(self, size: Sequence[int], like: Any = None) -> Tensor:
        if self._key is None:
            values = torch.full(tuple(size), _STEADY_LEVEL)
        else:
            values = uniform_noise(self._key, tuple(size))
            self._key = self._key + torch.tensor([0.0, 0, 0, 1], dtype=torch.float32, device=self._key.device)
        return values.to(torch.get_default_device() if like is None else like.device)

    def _normal(self, size: Sequence[int], like: Any = None) -> Tensor:
        return _standard_normal(lambda: self._uniform(size, like))

    def rand(self, *dims: Any, size: Any = None) -> Tensor:
        return self._uniform(_size(dims, size))

    def randn(self, *dims: Any, size: Any = None) -> Tensor:
        return self._normal(_size(dims, size))

    def rand_like(self, input: Tensor) -> Tensor:
        return self._uniform(input.shape, input).to(input.dtype)

    def randn_like(self, input: Tensor) -> Tensor:
        return self._normal(input.shape, input).to(input.dtype)

    def uniform_(self, x: Tensor, low: float = 0, high: float = 1, **named: float) -> Tensor:
        low, high = named.get("from", low), named.get("to", high)
        return x.copy_(self.rand_like(x) * (high - low) + low)

    def normal_(self, x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
        return x.copy_(self.randn_like(x) * std + mean)

    def log_normal_(self, x: Tensor, mean: float = 1, std: float = 2) -> Tensor:
        return self.normal_(x, mean, std).exp_()

    def exponential_(self, x: Tensor, lambd: float = 1) -> Tensor:
        return x.copy_(self.rand_like(x).log() / -lambd)

    def normal(self, mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Tensor:
        if size is not None:
            return self._normal(size) * std + mean
        return self.randn_like(mean + std) * std + mean

    def bernoulli(self, input: Tensor, p: Any = None) -> Tensor:
        return (self._uniform(input.shape, input) < (input if p is None else p)).to(input.dtype)

    def bernoulli_(self, x: Tensor, p: Any = 0.5) -> Tensor:
        return x.copy_(self.bernoulli(x, p))

    def randint(self, *bounds: Any, low: Any = 0, high: Any = None, size: Any = None) -> Tensor:
        given = [*bounds, *(x for x in (high, size) if x is not None)]
        low, high, size = given if len(given) == 3 else (low, *given)
        if high - low > 2**12:  # 23 random bits would favour some of them
            raise NotImplementedError
        return (self._uniform(size) * (high - low)).floor().clamp(max=high - low - 1).long() + low

    def randperm(self, n: int) -> Tensor:
        return self._uniform((n,)).argsort(stable=True)

    def multinomial(self, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
        """Each class waits an exponential time at its own rate, and the first to arrive is drawn."""
        if not (input.ge(0).all() & input.sum(-1).gt(0).all() & input.isfinite().all()):
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        if replacement:
            input = input.unsqueeze(-2).expand(*input.shape[:-1], num_samples, -1)
        speeds = input / -self.rand_like(input).log()
        return speeds.argmax(-1) if replacement else speeds.topk(num_samples).indices

    def gumbel_softmax(
        self, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
    ) -> Tensor:
        soft = ((logits - (-self.rand_like(logits).log()).log()) / tau).softmax(dim)
        return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) if hard else soft

    def standard_gamma(self, shape: Tensor) -> Tensor:
        """Marsaglia and Tsang's method for `shape + 1`, then scaled down."""
        d, size = (shape + 2 / 3).unsqueeze(-1), (*shape.shape, _GAMMA_TRIES)
        x = self._normal(size, shape)
        v = (1 + x / (9 * d).sqrt()).clamp(min=1e-10) ** 3
        accepted = self._uniform(size, shape).log() < x * x / 2 + d * (1 - v + v.log())
        first = (d * v).gather(-1, accepted.float().argmax(-1, keepdim=True)).squeeze(-1)
        return (first * self.rand_like(shape) ** (1 / shape)).clamp(min=torch.finfo(torch.float32).tiny)

    def sample_dirichlet(self, concentration: Tensor) -> Tensor:
        parts, limits = self.standard_gamma(concentration), torch.finfo(torch.float32)
        return (parts / parts.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)

    def dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
    ) -> Tensor:
        if not (training and train and 0 < p < 1):
            raise NotImplementedError
        result = input * (self.rand_like(input) >= p) / (1 - p)
        return input.copy_(result) if inplace else result


class KeyedNoise(TorchFunctionMode):
    """Without a key every number drawn is the same, so that rows can be compared with each other."""

    def __init__(self, key: Tensor | None) -> None:
        super().__init__()
        self._draws, self.has_drawn = _Draws(key), False
        with unwatched():
            torch.rand(1, device="cpu")  # so that no `manual_seed` can give the state below
            self._generator_state = torch.get_rng_state()

    @property
    def key(self) -> Tensor | None:
        """For the next draw."""
        return self._draws._key

    def _is_seeded_by_model(self) -> bool:
        """Its draws are then PyTorch's own numbers, and stay so."""
        with unwatched():
            return not torch.equal(torch.get_rng_state(), self._generator_state)

    def _initialised(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A layer that is made within a call, to be given weights, does not seed the generator."""
        result = function(*args, **kwargs)
        with unwatched():
            self._generator_state = torch.get_rng_state()
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if getattr(function, "__module__", None) == "torch.nn.init" and not self._is_seeded_by_model():
            return self._initialised(function, args, kwargs)
        draw = None if name.startswith("__") else getattr(self._draws, name.removeprefix("_"), None)
        if draw is not None and kwargs.get("generator") is None and not self._is_seeded_by_model():
            options = {k: v for k, v in kwargs.items() if k not in (*_ABOUT_THE_RESULT, "generator")}
            placement = {k: kwargs[k] for k in ("dtype", "device") if kwargs.get(k) is not None}
            with contextlib.suppress(NotImplementedError):  # PyTorch's own function does it, or refuses
                result = draw(*args, **options)
                self.has_drawn = True
                return result.to(**placement) if placement else result
        return function(*args, **kwargs)


def keyed(key: Tensor | None) -> contextlib.AbstractContextManager[Any]:
    """Without a key, the draws stay PyTorch's own."""
    return contextlib.nullcontext() if key is None else KeyedNoise(key)
