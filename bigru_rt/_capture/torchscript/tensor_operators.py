"""TorchScript's operators on tensors, as the calls of PyTorch's Python API that the recorder knows."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import transformer
from .python_operators import as_float, as_int, length

# A graph has integers for these.
_CODES: dict[str, Sequence[Any]] = {
    "ScalarType": (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16,
                   torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128,
                   torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
    "Layout": (torch.strided, torch.sparse_coo, torch.sparse_csr),
    "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last,
                     torch.channels_last_3d),
}  # fmt: skip
_KEYWORDS = {"alpha", "dtype"}  # which Python wants by name, wherever the schema has them
_BINDINGS = [getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")]


def code_of(dtype: torch.dtype) -> int:
    return _CODES["ScalarType"].index(dtype)


def _slice(x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    is_open = type(end) is int and end == sys.maxsize
    return x[(*[slice(None)] * (dim % x.dim()), slice(start, None if is_open else end, step))]


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    if accumulate:
        return torch.ops.aten.index_put_(x, indices, values, True)
    x[_key(indices)] = values
    return x


def _to(x: Tensor, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    """Each form ends in `non_blocking` and `copy`, and may begin with a device or with another tensor."""
    flags = [value for value in args if isinstance(value, bool)]
    for value in args:
        if isinstance(value, Tensor):
            device, dtype = value.device, value.dtype
        elif isinstance(value, torch.device):
            device = value
    return x.to(device=device, dtype=dtype, copy=flags[1] if flags else options.get("copy", False))


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int, *_: Any,
) -> Tensor:  # fmt: skip
    rank = weight.dim() - 2
    if transposed:
        function = getattr(F, f"conv_transpose{rank}d")
        return function(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


def _normalised(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Batch norm and instance norm, whose Python forms have the statistics before the weights."""

    def normalise(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
        return function(x, mean, variance, weight, bias, *options[:3])

    return normalise


def _adaptive_max_pool(name: str, x: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """The indices cost nothing unless the model reads them."""
    return getattr(F, name)(x, size), getattr(F, name)(x, size, return_indices=True)[1]


def _upsample(mode: str, x: Tensor, size: Any, *options: Any) -> Tensor:
    corners, *scales = (None, *options) if mode.startswith("nearest") else options
    if size is None:
        return F.interpolate(x, scale_factor=scales[0], mode=mode, align_corners=corners)
    if any(scale is not None for scale in scales):
        raise NotImplementedError("both a size and a scale")
    return F.interpolate(x, size, mode=mode, align_corners=corners)


def _stft(x: Tensor, n_fft: int, hop: Any, width: Any, window: Any, *options: Any) -> Tensor:
    is_centred_form = isinstance(options[1], str)
    return torch.stft(
        x, n_fft, hop, width, window, *(options if is_centred_form else (False, "reflect", *options))
    )


def _elu(x: Tensor, scale: float, input_scale: float, alpha: float = 1, inplace: bool = False) -> Tensor:
    if (scale, input_scale) != (1, 1):
        raise NotImplementedError("a scaled ELU")
    return F.elu(x, alpha, inplace)


def _item(x: Tensor) -> Any:
    return x.item()


# The operators that Python spells in another way. They take the schema's arguments.
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "size": lambda x, *dim: x.size(*dim) if dim else list(x.size()),
    "shape": lambda x: list(x.size()),
    "len": length,
    "dtype": lambda x: code_of(x.dtype),
    "layout": lambda x: _CODES["Layout"].index(x.layout),
    "Bool": bool,
    **dict.fromkeys(("Int", "IntImplicit"), lambda x: as_int(x.item())),
    **dict.fromkeys(("Float", "FloatImplicit"), lambda x: as_float(x.item())),
    "ScalarImplicit": _item,
    "NumToTensor": lambda x: torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None),
    **dict.fromkeys(("alias", "lift_fresh", "resolve_conj", "resolve_neg"), lambda x: x),
    "set_grad_enabled": lambda _: None,
    "numpy_T": lambda x: x.T,
    "matrix_H": lambda x: x.H,
    "slice": _slice,
    "index": lambda x, indices: x[_key(indices)],
    "index_put_": _index_put,
    "index_put": lambda x, *args: _index_put(x.clone(), *args),
    "to": _to,
    "unsafe_chunk": torch.chunk,
    "unsafe_split": torch.split,
    "embedding": lambda weight, indices, *_: F.embedding(indices, weight),
    "convolution": _convolution,
    "_convolution": _convolution,
    "_convolution_mode": lambda *args: _convolution(*args[:6], False, None, args[6]),
    "batch_norm": _normalised(F.batch_norm),
    "instance_norm": _normalised(F.instance_norm),
    "layer_norm": lambda *args: F.layer_norm(*args[:5]),
    "group_norm": lambda *args: F.group_norm(*args[:5]),
    "frobenius_norm": lambda x, dim, keepdim: torch.norm(x, 2, dim, keepdim),
    "tensordot": lambda a, b, mine, theirs: torch.tensordot(a, b, (mine, theirs)),
    "elu": _elu,
    "elu_": functools.partial(_elu, inplace=True),
    "im2col": F.unfold,
    "col2im": F.fold,
    "stft": _stft,
    "_native_multi_head_attention": transformer.attention,
    "_transformer_encoder_layer_fwd": transformer.encoder_layer,
}
for _rank, _smooth in enumerate(("linear", "bilinear", "trilinear"), 1):
    _SPELLINGS |= {
        f"reflection_pad{_rank}d": functools.partial(F.pad, mode="reflect"),
        f"replication_pad{_rank}d": functools.partial(F.pad, mode="replicate"),
        f"adaptive_max_pool{_rank}d": functools.partial(_adaptive_max_pool, f"adaptive_max_pool{_rank}d"),
        f"upsample_nearest{_rank}d": functools.partial(_upsample, "nearest"),
        f"upsample_{_smooth}{_rank}d": functools.partial(_upsample, _smooth),
    }


def _decoded(argument: Any, value: Any) -> Any:
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    kind = "ScalarType" if argument.name == "dtype" else kind  # TorchScript's own forms call it an int
    return _CODES[kind][value] if kind in _CODES and value is not None else value


def _is_default(argument: Any, value: Any) -> bool:
    is_plain = type(value) in (type(None), bool, int, float, str)
    return is_plain and argument.has_default_value() and value == argument.default_value


def _split(schema: Any, inputs: list[Any], keywords: set[str]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = [], {}
    for argument, value in zip(schema.arguments, inputs):
        if not (argument.kwarg_only or argument.name in keywords):
            args.append(_decoded(argument, value))
        elif not _is_default(argument, value):
            kwargs[argument.name] = _decoded(argument, value)
    return args + inputs[len(schema.arguments) :], kwargs


def _python_form(name: str, first: Any) -> Callable[..., Any] | None:
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    for bindings in _BINDINGS:
        if callable(function := getattr(bindings, name, None)):
            return function
    if isinstance(first, (Tensor, torch.device)) and hasattr(type(first), name):
        member = getattr(type(first), name)
        return member if callable(member) else lambda owner: getattr(owner, name)
    return None


def call(schema: Any, inputs: list[Any]) -> Any:
    namespace, _, name = schema.name.partition("::")
    function = _python_form(name, [*inputs, None][0]) if namespace in ("aten", "prim") else None
    args, kwargs = _split(schema, inputs, _KEYWORDS if function else set())
    if function is None:
        if schema.is_mutable and not isinstance(inputs[0], Tensor):  # PyTorch would change a copy
            raise NotImplementedError("the interpreter lacks it")
        function = getattr(getattr(torch.ops, namespace), name)  # which stays a PyTorch call in the plan
    result = function(*args, **kwargs)
    return list(result) if [x.type.kind() for x in schema.returns] == ["ListType"] else result
