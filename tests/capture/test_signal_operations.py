"""Ranks, resampling, spectra, complex numbers, masks and distributions, saved and at other lengths."""

import pytest
import torch
from capture.reference import assert_close, lively
from torch import distributions, nn
from torch.nn import functional as F

import bigru_rt

C = 6
torch.manual_seed(0)
WINDOW, BOUNDS, TABLE = torch.hann_window(12), torch.linspace(-1, 1, 5), torch.randn(5, 4)
LAYERS = [
    nn.ConvTranspose1d(C, 4, 5, 3, 2, output_padding=1),
    nn.ConvTranspose1d(C, C, 2, 4, output_padding=3, groups=C, bias=False),
    nn.ConvTranspose2d(2, 4, (3, 2), (2, 3), (1, 0), groups=2, dilation=(2, 1)),
    nn.Conv3d(2, 4, (3, 2, 1), (2, 1, 1), (1, 0, 0), groups=2),
]
WIDEN, SPARSE, WIDEN_2D, VIDEO = (lively(layer) for layer in LAYERS)


def flat(*parts):
    """So that one compilation checks several results."""
    real = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.float() for x in parts)
    return torch.cat([x.flatten(1) for x in real], 1)


def image(x):
    return x.unflatten(2, (2, 3)).transpose(1, 2)


def pairs(x):
    return torch.view_as_complex(x.unflatten(2, (3, 2)))


def ids(x):
    return (x[..., 0].abs() * 3).long().clamp(max=4)


def enhanced(x):
    signal = F.pad(x.flatten(1), (0, 12))
    spectrum = torch.stft(signal, 16, 4, 12, WINDOW, return_complex=True)
    masked = torch.polar(spectrum.abs() ** 0.5, spectrum.angle()) * spectrum.real.sigmoid()
    whole = torch.istft(masked, 16, 4, 12, WINDOW, length=signal.size(1))
    return flat(whole, torch.istft(spectrum, 16, 4, window=torch.hamming_window(16), normalized=True))


def complex_writes(x):
    y = x.clone()
    z = pairs(y)
    z[..., 1] = z[..., 0] * 1j
    z[:, :, 2:].mul_(2 - 1j)
    z.imag[:, :, 0] += 1
    return y


def selected(x):
    chosen = x[x[..., 0] > 0]
    y = x.clone()
    y[y < 0] = y[y < 0].cumsum(0)
    rows, places = torch.where(x[..., 1] > 0)
    summary = (
        chosen.sum(0) + x.masked_select(x > 1).sum() + places.sum() + (x > 1).nonzero().sum() + len(rows)
    )
    return flat(y, summary[None], x[:, :, BOUNDS.repeat(2)[:C] > 0], x.masked_scatter(x > 0, x.flip(1)))


def distributed(x):
    choice, normal = distributions.Categorical(logits=x), distributions.Normal(x, x.exp())
    beta, coin = distributions.Beta(x.exp(), 2.0), distributions.Bernoulli(logits=x)
    return flat(
        *(
            choice.probs,
            choice.entropy(),
            choice.log_prob(ids(x)),
            choice.mode,
            normal.entropy(),
            normal.cdf(x / 2),
        ),
        distributions.Independent(normal, 1).log_prob(x.sin()),
        distributions.kl_divergence(normal, distributions.Normal(0.0, 1.0)),
        *(beta.log_prob(x.sigmoid()), coin.log_prob((x > 0).float()), coin.entropy()),
    )


def linear_algebra(x):
    square = x.unflatten(2, (2, 3))[..., [0, 1, 0], :] * torch.eye(3).flip(0) + 4 * torch.eye(3).roll(1, 0)
    spread, right = square @ square.mT + torch.eye(3), x.unflatten(2, (3, 2))
    normal = distributions.MultivariateNormal(x[..., :3], spread)
    return flat(
        *(square.inverse(), square.det(), spread.logdet(), torch.linalg.cholesky(spread, upper=True)),
        *(torch.linalg.solve(square, right), torch.linalg.solve(square, x[..., 3:])),
        torch.linalg.solve_triangular(spread, right.mT, upper=True, left=False),
        *(normal.log_prob(x[..., 3:]), normal.entropy(), torch.linalg.cross(x[..., :3], x[..., 3:])),
    )


def losses(x):
    y, chances = x.cos(), x.softmax(-1)
    totals = F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum"), F.kl_div(x, chances, reduction="batchmean")
    return flat(
        *(F.huber_loss(x, y, "none", 0.5), F.smooth_l1_loss(x, y, reduction="none", beta=2)),
        F.binary_cross_entropy(chances, y.abs(), y, reduction="none"),
        F.kl_div(x, y, reduction="none", log_target=True),
        torch.stack(totals)[None],
    )


def rarer(x):
    row, places = x[0], ids(x)[0]
    return flat(
        *(x.quantile(0.3, 2), x.quantile(torch.tensor([0, 0.45, 1]), 1, True).transpose(0, 1)),
        *(
            x.sinc(),
            (x.abs() + 1).acosh(),
            x.log().fmax(x / 2),
            x.fmin(x.sqrt()),
            torch.special.entr(x.relu()),
        ),
        *(F.local_response_norm(x.mT, 3, 0.5), x.rot90(3, (1, 2)), torch.dstack([x, x[..., 0]])),
        *(F.affine_grid(x[:, 0].view(1, 2, 3), (1, 1, 3, x.size(1)), aligned) for aligned in (False, True)),
        *(F.max_pool3d(image(x)[:, None], (2, 1, 2)), F.adaptive_avg_pool3d(image(x)[:, None], (1, None, 2))),
        *(x.repeat_interleave(places + 1, 1), (row @ row.T).fill_diagonal_(3)[None], reversed(row)[None]),
        nn.utils.rnn.pad_sequence([row[:2], row, row[1:]], True, -1)[None],
        row[0].index_put((places,), row[:, 1], accumulate=True)[None],
        torch.column_stack([row, places, row.inner(row[0])])[None] + (row.T @ row).trace() + x.dist(x.sin()),
        torch.conv_tbc(x.transpose(0, 1), TABLE[:4, :3].reshape(2, C, 1).contiguous(), BOUNDS[:1], 1).permute(
            1, 0, 2
        ),
    )


FUNCTIONS = {
    "linear algebra": linear_algebra,
    "losses": losses,
    "rarer": rarer,
    "topk": lambda x: flat(*x.topk(3), *x.topk(1, 1, largest=False), *x.kthvalue(2), *x.median(1)),
    "sort": lambda x: flat(*x.sort(1), x.argsort(descending=True), torch.bucketize(x, BOUNDS, right=True)),
    "running": lambda x: flat(*x.cummax(1), *x.cummin(-1), x.cumprod(1), x.logcumsumexp(1), x.prod(-1)),
    "transposed convolutions": lambda x: flat(WIDEN(x.mT), SPARSE(x.mT), WIDEN_2D(image(x))),
    "conv3d": lambda x: VIDEO(image(x)[..., None].expand(-1, -1, -1, -1, 2)),
    "unfold": lambda x: flat(F.unfold(image(x), (2, 3), (2, 1), 1, (2, 1)), x.unfold(2, 3, 2)),
    "fold": lambda x: F.fold(
        F.unfold(image(x), 3, padding=1, stride=2), (x.size(1), 3), 3, padding=1, stride=2
    ),
    "nearest": lambda x: flat(
        *(F.interpolate(x.mT, scale_factor=factor) for factor in (2, 3, 1.05, 2.3)),
        F.interpolate(x.mT, size=7, mode="nearest-exact"),
        F.interpolate(x.mT, size=4 * x.size(1)),
    ),
    "linear": lambda x: flat(
        F.interpolate(x.mT, scale_factor=1.1, mode="linear"),
        F.interpolate(image(x), (5, 4), mode="bilinear", align_corners=True),
        F.interpolate(image(x), scale_factor=(1.5, 2), mode="bicubic", recompute_scale_factor=True),
        F.interpolate(x, 4, mode="area"),
    ),
    "shuffles": lambda x: flat(
        F.pixel_unshuffle(F.pixel_shuffle(image(x).repeat(1, 2, 1, 1), 2) * 2, 2), F.channel_shuffle(x.mT, 2)
    ),
    "grid_sample": lambda x: flat(
        F.grid_sample(image(x), x.unflatten(2, (3, 2)), align_corners=False),
        F.grid_sample(image(x), x.unflatten(2, (3, 2)), "nearest", "border", align_corners=True),
    ),
    "fft": lambda x: flat(
        torch.fft.rfft(x, dim=1),
        torch.fft.irfft(pairs(x), 7, norm="ortho"),
        torch.fft.irfft(torch.fft.rfft(x, 2 * x.size(1), 1), dim=1),
        torch.fft.fftshift(torch.fft.ifft(pairs(x), dim=1), 1),
        torch.fft.irfft2(torch.fft.rfft2(x, norm="forward")),
    ),
    "stft": enhanced,
    "complex": lambda x: flat(
        *(
            z := pairs(x),
            z * z.conj().flip(2) + 1,
            x[..., :3] / z - 2j,
            z.exp().sum(1),
            z.sgn(),
            z**2,
            z.log(),
        ),
        torch.cat([z.transpose(1, 2)[:, 1:], x.mT], 1),
        z @ torch.complex(TABLE[:3], TABLE[2:]),
        torch.einsum("btf,btg->bfg", F.pad(z, (1, 0)), z),
    ),
    "complex writes": complex_writes,
    "masks": selected,
    "one for each row": lambda x: x[x[..., 0] == x[..., 0].amax(1, keepdim=True)],
    "greedy ctc": lambda x: F.pad(y := ids(x)[0].unique_consecutive(), (0, x.size(1) - len(y)))[None],
    "distributions": distributed,
    "special functions": lambda x: flat(
        *(
            x.atan(),
            x.tanh().asin(),
            x.tanh().acos(),
            x.sinh(),
            x.cosh(),
            x.asinh(),
            (x / 9).atanh(),
            x.frac(),
        ),
        *(x.atan2(x.cos()), x.logaddexp(-x), x.sigmoid().logit(), x.relu().xlogy(x.abs()), x.exp().lgamma()),
        *(F.softshrink(x), F.hardshrink(x), x.isclose(x.round(), atol=0.2), x.hypot(x + 1), (x / 9).tan()),
    ),
    "assorted": lambda x: flat(
        *(x.diff(dim=1), (x.mT @ x).diagonal(1, 1, 2), torch.diag_embed(x), *x.tensor_split(4, 2)),
        *(*torch.var_mean(x, 2), *x.aminmax(dim=1), x.log().nansum(1), torch.cdist(x, x + 1)),
        *(F.embedding_bag(ids(x), TABLE, padding_idx=0), F.cross_entropy(x.mT, ids(x), reduction="none")),
        torch.isin(ids(x), torch.tensor([0, 3])),
        torch.meshgrid(x[0, :, 0], BOUNDS, indexing="ij")[0][None],
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_runs_natively_from_a_file(name, tmp_path):
    torch.manual_seed(1)
    function = FUNCTIONS[name]
    forward = bigru_rt.compile_forward(function, example=(torch.randn(1, 9, C),), strict=True, device="cpu")
    forward.save(tmp_path / "model")
    rows = [torch.randn(length, C) for length in (1, 4, 18, 37)]
    for backend in ("auto", "torch"):
        for row, got in zip(rows, bigru_rt.load(tmp_path / "model", device="cpu", backend=backend)(rows)):
            assert_close(got, function(row[None].clone())[0])
    with bigru_rt.Batcher(forward) as batcher:
        for row, future in [(row, batcher.submit(row[None])) for row in rows]:
            torch.testing.assert_close(future.result(), forward(row[None]), rtol=0, atol=0, equal_nan=True)


def test_a_call_on_constants_needs_no_rule():
    def windowed(x):
        return x * torch.kaiser_window(C) + torch.linalg.inv(TABLE[:4]).sum()

    forward, x = (
        bigru_rt.compile_forward(windowed, example=(torch.ones(1, 3, C),), strict=True),
        torch.randn(2, 5, C),
    )
    assert_close(forward(x), windowed(x))


def test_ties_go_to_the_lowest_index():
    forward = bigru_rt.compile_forward(
        lambda x: x.relu().topk(4).indices, example=(torch.randn(1, 9, C),), strict=True
    )
    assert forward(torch.tensor([[[-1.0, -2, 3, -4, 3, -6]]])).tolist() == [[[2, 4, 0, 1]]]
