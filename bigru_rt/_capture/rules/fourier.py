"""Fourier transforms, whole and short-time."""

from __future__ import annotations

import functools
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim, real
from ..trace import Unsupported
from . import shapes
from .complex_numbers import COMPLEX_RULES, Complex, complex_rule, conjugate, multiply
from .reductions import reduce
from .registry import RULES, apply, axes_of, call, listed, rule, trace
from .resampling import overlap_add

_SMALLEST_ENVELOPE = 1e-11  # below it, `torch.istft` raises


def _resized(x: Node, size: Dim) -> Node:
    """Cut or padded with zeros, along the last axis."""
    kept = trace().minimum(x.shape[-1], size)
    return build.pad(build.narrow(x, -1, 0, kept), -1, 0, size - kept, ops.const(0))


def _transformed(z: Complex, inverse: bool, half: bool, norm: str | None) -> Complex:
    """Along the last axis. The inverse is the same transform with the parts swapped, before and after."""
    *leading, points = z.real.shape
    z = z.map(lambda part: build.squeeze(part, keep_last=1))
    pairs = ops.fft(z.imag, z.real, half) if inverse else ops.fft(z.real, z.imag, half)
    bins = Complex.from_pairs(build.reshape(pairs, (*leading, *pairs.shape[-2:])))
    bins = Complex(bins.imag, bins.real) if inverse else bins
    if norm == "ortho":
        return multiply(bins, ops.size(real("pow", points, -0.5)))
    return multiply(bins, ops.size(real("div", 1, points))) if inverse != (norm == "forward") else bins


def _fft(inverse: bool, half: bool, x: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Complex:
    def prepared(part: Node) -> Node:
        part = build.move(part, dim, -1)
        return part if n is None else _resized(part, trace().dim(n))

    z = x.map(prepared) if isinstance(x, Complex) else Complex.of(prepared(x))
    bins = _transformed(z, inverse, half, norm)
    return bins.map(lambda part: build.move(part, -1, dim))


@complex_rule("fft_irfft")
def irfft(x: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Node:
    z = Complex.of(x).map(lambda part: build.move(part, dim, -1))
    points = 2 * (z.real.shape[-1] - 1) if n is None else trace().dim(n)
    trace().assume_at_least(points, 1, "a transform of no points")
    z, count = z.map(lambda part: _resized(part, points // 2 + 1)), (points - 1) // 2
    mirror = conjugate(z.map(lambda part: build.narrow(part, -1, count, count, -1)))
    whole = Complex(
        *(
            _resized(build.concat(halves, -1), points)
            for halves in ([z.real, mirror.real], [z.imag, mirror.imag])
        )
    )
    return build.move(_transformed(whole, True, False, norm).real, -1, dim)


rule("fft_irfft")(irfft)
_ONE_AXIS: dict[str, Any] = {
    "fft": functools.partial(_fft, False, False),
    "ifft": functools.partial(_fft, True, False),
    "rfft": functools.partial(_fft, False, True),
    "irfft": irfft,
}


def _several_axes(
    kind: str, default: Any, x: Any, s: Any = None, dim: Any = None, norm: str | None = None
) -> Any:
    rank = Complex.of(x).real.rank
    axes = listed([dim]) if dim is not None else default or range(-len(s) if s else -rank, 0)
    *others, last = zip(s or [None] * len(axes), axes)
    steps = [(kind.replace("r", ""), *each) for each in others]
    for name, n, axis in [*steps, (kind, *last)] if kind == "irfft" else [(kind, *last), *steps]:
        x = _ONE_AXIS[name](x, None if n == -1 else n, axis, norm)
    return x


for _kind, _transform in _ONE_AXIS.items():
    complex_rule(f"fft_{_kind}")(_transform)
    complex_rule(f"fft_{_kind}2")(functools.partial(_several_axes, _kind, (-2, -1)))
    complex_rule(f"fft_{_kind}n")(functools.partial(_several_axes, _kind, None))


def _shifted(sign: int, x: Any, dim: Any = None) -> Any:
    if isinstance(x, Complex):
        return x.map(lambda part: _shifted(sign, part, dim))
    axes = axes_of(x, dim)
    return shapes.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


for _name, _sign in (("fft_fftshift", 1), ("fft_ifftshift", -1)):
    rule(_name)(complex_rule(_name)(functools.partial(_shifted, _sign)))


def _window(window: Node | None, points: int, length: int | None) -> Node:
    """Centred in a frame."""
    window = window or build.full((length or points,), 1)
    before = (points - window.shape[0]) // 2
    return build.pad(window, 0, before, points - window.shape[0] - before, ops.const(0))


@complex_rule("stft")
def stft(
    input: Any, n_fft: Any, hop_length: Any = None, win_length: Any = None, window: Node | None = None,
    center: bool = True, pad_mode: str = "reflect", normalized: bool = False, onesided: bool | None = None,
    return_complex: bool | None = None, align_to_window: bool | None = None,
) -> Complex | Node:  # fmt: skip
    if align_to_window:
        raise Unsupported("frames aligned to the window")
    points = trace().static(n_fft)

    def frames(signal: Node) -> Node:
        if center:
            trace().assume_at_least(
                signal.shape[-1],
                (points // 2 + 1) * (pad_mode == "reflect"),
                "a signal shorter than its padding",
            )
            signal = shapes.pad(signal, [points // 2] * 2, pad_mode)
        windows = shapes.unfold(signal, -1, points, hop_length or points // 4)
        return apply("mul", windows, _window(window, points, win_length))

    is_complex = isinstance(input, Complex)
    z = input.map(frames) if is_complex else Complex.of(frames(input))
    bins = _transformed(
        z, False, not is_complex if onesided is None else onesided, "ortho" if normalized else None
    )
    bins = bins.map(shapes.transpose)
    return bins if call.get().result.is_complex() else bins.pairs()


RULES["stft"] = COMPLEX_RULES["stft"]


@complex_rule("istft")
def istft(
    input: Complex, n_fft: Any, hop_length: Any = None, win_length: Any = None, window: Node | None = None,
    center: bool = True, normalized: bool = False, onesided: bool | None = None, length: Any = None,
    return_complex: bool = False,
) -> Node:  # fmt: skip
    if return_complex:
        raise Unsupported("a complex signal")
    points = trace().static(n_fft)
    hop, window = trace().static(hop_length or points // 4), _window(window, points, win_length)
    frames = irfft(input.map(shapes.transpose), points, -1, "ortho" if normalized else None)
    signal = overlap_add(apply("mul", frames, window), hop)
    envelope = overlap_add(build.expand(apply("mul", window, window), frames.shape[-2:]), hop)
    start, whole = points // 2 if center else 0, signal.shape[-1]
    wanted = whole - 2 * start if length is None else trace().dim(length)
    kept = trace().minimum(wanted, whole - start)
    signal, envelope = (build.narrow(x, -1, start, kept) for x in (signal, envelope))
    trace().guard(apply("le", _SMALLEST_ENVELOPE, reduce("min", envelope)), "windows that leave a gap")
    return _resized(apply("div", signal, envelope), wanted)
