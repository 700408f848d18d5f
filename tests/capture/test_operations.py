"""Each PyTorch function that has a rule, at lengths other than the recorded one."""

import math

import numpy as np
import pytest
import torch
from capture.reference import assert_close, lively
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bigru_rt

C = 6
torch.manual_seed(0)
W, VECTOR, TABLE = torch.randn(C, 10), torch.randn(C), torch.randn(2000, C)


def ids(x):
    return (x[..., 0].abs() * 3).long().clamp(max=4)


def masked_by_assignment(x):
    y = x.clone()
    y[ids(x) == 0] = -2.0
    y[:, :, 1][x[:, :, 2] > 0] = 7
    return y


def written_through_views(x):
    y = torch.zeros(x.size(0), x.size(1) + 2, C)
    y[:, 1:-1] = x
    y.transpose(1, 2)[:, 2].mul_(3)
    y[..., 0::2] += 1
    y.view(x.size(0), -1)[:, -1] = 5
    return y


def written_after_viewing(x):
    y = x * 1
    early = y[:, :, :2]
    y.relu_()
    torch.add(y, 1, out=y)
    return early


def relabelled_in_place(x):
    y = x + 1
    y.unsqueeze_(1).transpose_(2, 3)
    y.data = y.data * 2
    return y.squeeze_(1)


def indexed_writes(x):
    y = torch.zeros(x.size(0), 5)
    y[torch.arange(x.size(0)), ids(x)[:, -1]] = 3.0
    y[:, [0, 4]] += 1
    return y.index_fill(1, torch.tensor([2]), -1.0)


def reduced_by_scatter(x, *kinds):
    index, base = ids(x)[..., None].expand_as(x), x[:, :1].repeat(1, 7, 1)
    results = [
        base.scatter_reduce(1, index, x, kind, include_self=own) for kind in kinds for own in (False, True)
    ]
    return torch.cat(results, 1)


def packed(x):
    lengths = (x[..., 0] > -9).sum(1) // 2 + (x.size(1) == x.size(1))
    padded, back = pad_packed_sequence(pack_padded_sequence(x, lengths, True, False), True, -1.0, x.size(1))
    return padded * back[:, None, None]


def sinusoids(x):
    table = torch.zeros(x.size(1), C)
    angles = torch.arange(0, x.size(1), dtype=torch.float)[:, None] * torch.tensor([1, 0.1, 0.01])
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return x + table


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x) * 2 / (x.abs() + 1) - 3 / (2 + x**2) + torch.add(x, x, alpha=2) + 2**x,
    "powers": lambda x: x.abs().pow(1.7) + x.abs().sqrt() + (x * x + 1).rsqrt() + x.pow(3) + x.square(),
    "logarithms": lambda x: x.abs().log1p() + x.exp().log() + x.expm1() + x.exp().log2() + x.exp().log10(),
    "rounding": lambda x: x.floor() + x.ceil() + x.round() + x.trunc() + x.sign() + x.long(),
    "integers": lambda x: (
        (ids(x) * 7 - 9) // 2 + (ids(x) - 2) % 3 + torch.div(ids(x) - 3, 2, rounding_mode="trunc")
    ),
    "logic": lambda x: ((x > 0) & ~(x >= 1) | (x < -1)) ^ torch.logical_not(x <= 0.5),
    "where": lambda x: torch.where(x > 0, x, 0.5) + x.where(x < 1, -x) + x.masked_fill(x < 0, 3),
    "clamps": lambda x: x.clamp(-0.5, 0.5) + x.clamp(min=0) + torch.max(x, -x) + torch.minimum(x, x * 2),
    "not finite": lambda x: torch.nan_to_num(x.log(), 1.0) + x.log().isnan() + x.relu().log().isinf() * 0,
    "mixes": lambda x: torch.lerp(x, x * 2, 0.3) + torch.addcmul(x, x, x, value=2),
    "reshapes": lambda x: x.reshape(x.size(0), -1, 2, 3).permute(0, 2, 1, 3).flatten(2).unflatten(2, (-1, 3)),
    "merged length": lambda x: x.transpose(1, 2).contiguous().view(-1, x.size(1)).view(len(x), C, -1),
    "repeats": lambda x: x.repeat(1, 2, 2).repeat_interleave(2, 1)[:, None].expand(-1, 3, -1, -1),
    "slices": lambda x: torch.cat([x[:, :1], x[:, 1:], x[:, ::2], x[:, -2:], x[:, :3], x[:, 2:-1]], 1),
    "shift": lambda x: torch.cat([x[:, 1:], x.new_zeros(x.size(0), 1, C)], 1) + F.pad(x, (0, 0, 1, -1)),
    "splits": lambda x: (
        torch.stack(x.chunk(3, -1)).sum(0) + x.split([2, 4], 2)[0] + x.unbind(2)[1][..., None]
    ),
    "flips": lambda x: x.flip(1) + x.flip([1, 2]) + x.roll(1, 1) + torch.roll(x, -2, 2),
    "pads": lambda x: (
        F.pad(F.pad(x.mT, (2, 1), "replicate"), (2, 1), "reflect") + F.pad(x.mT, (4, 2), value=1)
    ),
    "windows": lambda x: F.pad(x, (0, 0, 1, 1)).unfold(1, 3, 2).sum(-1),
    "triangles": lambda x: (
        (x @ x.mT).tril() + torch.ones(x.size(1), x.size(1)).triu(1) + torch.eye(x.size(1))
    ),
    "sums": lambda x: x.sum(1) + x.mean(1) + x.sum((1, 2))[:, None] + x.mean(-1, keepdim=True).sum(1),
    "extremes": lambda x: x.max(1).values + x.min(1)[0] + x.amax(1) + x.argmax(1) + x.min(1).indices,
    "spread": lambda x: x.var(2) + x.std(-1, unbiased=False) + x.logsumexp(2) + x.cumsum(1).sum(2),
    "norms": lambda x: F.normalize(x, dim=1) + x.norm(dim=2, keepdim=True) + x.norm(1, 1, True),
    "cosine": lambda x: F.cosine_similarity(x, x[:, :1], dim=-1) + torch.linalg.norm(x, dim=-1),
    "any and all": lambda x: (x > 1).any(1) | (x > -2).all(1),
    "softmax": lambda x: x.softmax(1) + F.log_softmax(x, dim=2) + torch.softmax(x.mT, -1).mT,
    "products": lambda x: (x @ W).sum(-1) + x @ VECTOR + torch.bmm(x, x.mT).mean(-1) + (W.T @ x.mT)[:, 0],
    "addmm": lambda x: torch.addmm(W[0], x[:, 0], W) + torch.tensordot(x, W, 1)[:, -1],
    "weighted sum": lambda x: (x * x[..., :1].softmax(1)).sum(1) + (x * VECTOR).sum(-1)[:, :1],
    "einsum": lambda x: (
        torch.einsum("btc,cd,bsd->bts", x, W[:, :C], x) + torch.einsum("...c,c", x, VECTOR)[..., None]
    ),
    "own weights": lambda x: F.linear(x[0], x[0] * 2)[None],
    "one-hot": lambda x: F.one_hot(ids(x), 5).float() @ W[:5],
    "gather": lambda x: (
        x.gather(2, ids(x)[..., None].expand(-1, -1, 2)) + x.gather(1, x.argmax(1)[:, None])[..., :2]
    ),
    "last by length": lambda x: x[torch.arange(x.size(0)), (x[..., 0] > 0).sum(1) - 1],
    "index lists": lambda x: (
        x[:, :, [5, 0, -2]] + x.index_select(2, torch.tensor([1, 1, 3])) + TABLE[ids(x)][..., :3]
    ),
    "scatter": lambda x: (
        torch.zeros(len(x), 5).scatter_add(1, ids(x), x[..., 1]).scatter(1, ids(x)[:, :1], 9.0)
    ),
    "scattered sums and means": lambda x: reduced_by_scatter(x, "sum", "mean"),
    "scattered extremes": lambda x: reduced_by_scatter(x, "amax", "amin"),
    "scattered means of integers": lambda x: reduced_by_scatter((x * 9).long(), "mean"),
    "reduced by index": lambda x: x[..., :3].index_reduce(2, torch.tensor([0, 2, 0, 0, 2, 2]), x, "amax"),
    "pools with indices": lambda x: torch.cat(F.max_pool1d(x.round().mT, 3, 2, 1, return_indices=True), 1),
    "pools an image with indices": lambda x: torch.cat(
        F.max_pool2d(x.round().log()[:, None], (2, 3), (1, 2), 1, ceil_mode=True, return_indices=True)[1:]
    ),
    "pools everything with indices": lambda x: torch.cat(nn.AdaptiveMaxPool1d(1, True)(x.round().mT), 1),
    "unpools": lambda x: F.max_unpool1d(
        *F.max_pool1d(x.mT, 2, 2, 1, return_indices=True), 2, 2, 1, x.mT.shape
    ),
    "unpools an image": lambda x: F.max_unpool2d(
        *nn.MaxPool2d((1, 2), return_indices=True)(x[:, None]), (1, 2)
    ),
    "pools by a norm": lambda x: F.lp_pool1d(x, 2, 3, 2) + F.lp_pool1d(x.abs(), 1.5, 4, ceil_mode=True),
    "trapezia": lambda x: (
        torch.trapezoid(x, dim=1, dx=0.3)
        + torch.trapezoid(x, x.cumsum(1), dim=-2)
        + F.pad(torch.cumulative_trapezoid(x, VECTOR), (1, 0)).mean(1)
    ),
    "kronecker": lambda x: torch.kron(x, W[:2, :3]),
    "named splits": lambda x: torch.dsplit(x, 2)[1] + torch.hsplit(x[:, 0], [1, 4])[1][:, None],
    "positions": lambda x: x + TABLE[: x.size(1)] + F.embedding(torch.arange(x.shape[1]), TABLE),
    "scaled by length": lambda x: x / math.sqrt(x.size(1)) + x / x.size(1) + x * x.size(1) ** -0.5,
    "len": lambda x: x / len(x[0]) + torch.ones(len(x[0]), 1) + x.new_full((1,), x.numel() // len(x)),
    "plain int of a length": lambda x: x + torch.arange(int(x.size(1)))[:, None] / float(x.size(1)),
    "numpy of a length": lambda x: x / np.sqrt(x.size(1)) + torch.from_numpy(np.arange(x.size(1)))[:, None],
    "ceil of a length": lambda x: x[:, : math.ceil(x.size(1) / 2)],
    "old constructors": lambda x: torch.autograd.Variable(x * 2) + torch.FloatTensor(x.size(1), C).fill_(2),
    "length as a tensor": lambda x: x * torch.LongTensor([x.size(1)]) + torch.tensor([x.size(1), 1]).sum(),
    "trimmed by value": lambda x: x[:, : (x[..., 0] > -9).sum(1).max().item()],
    "linspace": lambda x: x * torch.linspace(0, 1, x.size(1))[:, None],
    "dot-product attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked attention": lambda x: F.scaled_dot_product_attention(x, x, x, (x[..., 0] > 0)[:, None]),
    **{
        f.__name__: f
        for f in (
            masked_by_assignment,
            written_through_views,
            written_after_viewing,
            relabelled_in_place,
            indexed_writes,
            packed,
            sinusoids,
        )
    },
}


class OverTime(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class AsImage(nn.Sequential):
    def forward(self, x):
        return super().forward(x[:, None])


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        hidden = torch.arange(x.size(1)).expand(len(x), -1) > 3
        mixed, weights = super().forward(x, x, x, key_padding_mask=hidden)
        return mixed + weights.sum(-1, keepdim=True)


ACTIVATIONS = [
    nn.ReLU(True),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.SiLU(),
    nn.Mish(),
    nn.ELU(0.7),
    nn.SELU(),
    nn.CELU(2),
    nn.LeakyReLU(0.2, True),
    nn.Softplus(2),
    nn.Softsign(),
    nn.Hardtanh(0, 20, True),
    nn.ReLU6(),
    nn.Hardswish(),
    nn.Hardsigmoid(),
    nn.LogSigmoid(),
    nn.Tanhshrink(),
    nn.GLU(),
    nn.Threshold(0.1, 2),
    nn.PReLU(),
    nn.Softmax(-1),
    nn.AlphaDropout(),
]
LAYERS = {
    **{repr(layer): layer for layer in ACTIVATIONS},
    "conv": OverTime(nn.Conv1d(C, 7, 3, padding=1), nn.BatchNorm1d(7), nn.ReLU(), nn.BatchNorm1d(7)),
    "strided conv": OverTime(nn.Conv1d(C, 7, 5, 3, 4, 2), nn.PReLU(7), nn.Conv1d(7, 3, 1, bias=False)),
    "same conv": OverTime(
        nn.Conv1d(C, 4, 4, padding="same"), nn.Conv1d(4, 4, 3, 1, 1, padding_mode="replicate")
    ),
    "grouped conv": OverTime(nn.Conv1d(C, C, 3, 1, 1, groups=C), nn.Conv1d(C, 4, 3, 1, 1, groups=2)),
    "weight norm": OverTime(nn.utils.parametrizations.weight_norm(nn.Conv1d(C, 4, 3, padding=1))),
    "max pool": OverTime(nn.MaxPool1d(2, 1, 1), nn.MaxPool1d(3, 2, 1), nn.MaxPool1d(2, ceil_mode=True)),
    "mean pool": OverTime(
        nn.AvgPool1d(3, 1, 1), nn.AvgPool1d(3, 2, 1, True), nn.AvgPool1d(3, 2, 1, False, False)
    ),
    "adaptive pool": OverTime(nn.AdaptiveAvgPool1d(3), nn.AdaptiveMaxPool1d(2)),
    "norms": nn.Sequential(nn.LayerNorm(C), nn.RMSNorm(C), OverTime(nn.GroupNorm(2, C))),
    "image": AsImage(
        nn.Conv2d(1, 4, 3, (2, 1), 1), nn.BatchNorm2d(4), nn.MaxPool2d((1, 2)), nn.InstanceNorm2d(4)
    ),
    "text cnn": AsImage(nn.Conv2d(1, 5, (3, C), padding=(2, 0)), nn.AdaptiveMaxPool2d(1), nn.Flatten()),
    "multi-head attention": SelfAttention(C, 2, batch_first=True),
    "transformer": nn.TransformerEncoder(nn.TransformerEncoderLayer(C, 2, 8, batch_first=True), 2),
}


@pytest.mark.parametrize("name", [*FUNCTIONS, *LAYERS])
def test_runs_natively_at_any_length(name):
    torch.manual_seed(1)
    function = FUNCTIONS.get(name) or lively(LAYERS[name], gain=1)
    forward = bigru_rt.compile_forward(function, example=(torch.randn(2, 9, C),), strict=True, device="cpu")
    rows = [torch.randn(length, C) for length in (1, 4, 18, 51)]
    for row, got in zip(rows, forward(rows)):
        assert_close(got, function(row[None].clone())[0])


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: torch.fft.ihfft(x, dim=1).abs(), r"torch.fft.ihfft at test_operations.py:\d+"),
        (lambda x: x.nanmedian(2).values + x.nanquantile(0.3, 2), "nanmedian"),
        (lambda x: F.interpolate(x[:, None], scale_factor=2, mode="bilinear", antialias=True), "interpolate"),
        (lambda x: (x * 1).erfc_() + 1, "erfc_"),
        (lambda x: ids(x) & 1, "and"),
    ],
)
def test_an_unknown_operation_is_named_and_left_to_pytorch(function, named, backend):
    with pytest.warns(bigru_rt.FallbackWarning, match=named):
        forward = bigru_rt.compile_forward(function, example=(torch.randn(2, 9, C),), backend=backend)
    assert "(in PyTorch)" in forward.explain()
    rows = [torch.randn(length, C) for length in (1, 4, 33)]
    for row, got in zip(rows, forward(rows)):
        assert_close(got, function(row[None])[0])


@pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda tokens: TABLE[(tokens * 1_000_003 + 17) % 1999],
        lambda tokens: TABLE[tokens % 1999],
        lambda tokens: TABLE[tokens.to(torch.uint8).long()],
    ],
)
def test_integers_that_float32_cannot_hold_are_still_exact(function):
    forward = bigru_rt.compile_forward(function, example=(torch.tensor([[1, 2, 3]]),))
    tokens = torch.tensor([[1, 2, 3], [300, 2**24 + 1, 2**31 + 5]])
    assert torch.equal(forward(tokens), function(tokens))


def test_a_narrow_integer_wraps_when_its_sign_changes():
    def model(i):
        return i.to(torch.int8).abs(), -i.to(torch.int8), -i.to(torch.uint8)

    forward = bigru_rt.compile_forward(model, example=(torch.tensor([[1, 2, 3]]),))
    given = torch.tensor([[128, -128, 127, 0, 5]])
    torch.testing.assert_close(forward(given), model(given))
