"""Save an untrained denoiser for live_stream.c: a causal convolution, GRUs and a gain for each band."""

import argparse

import torch
from torch import Tensor, nn

import bigru_rt


class Denoiser(nn.Module):
    def __init__(self, bands: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(bands, hidden, 3)
        self.gru = nn.GRU(hidden, hidden, layers, batch_first=True)
        self.gains = nn.Linear(hidden, bands)

    def forward(self, frames: Tensor) -> Tensor:
        local = self.conv(nn.functional.pad(frames.mT, (2, 0))).tanh().mT
        return self.gains(self.gru(local)[0]).sigmoid()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the model file to write")
    parser.add_argument("--bands", type=int, default=16)
    parser.add_argument("--hidden", type=int, default=32)
    parser.add_argument("--layers", type=int, default=1)
    args = parser.parse_args()
    model = Denoiser(args.bands, args.hidden, args.layers)
    bigru_rt.compile_stream(model, example=(torch.randn(1, 9, args.bands),), strict=True).save(args.path)


if __name__ == "__main__":
    main()
